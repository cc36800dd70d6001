"""Entries, seeded examples and the autograd plumbing that the kernels share."""

import functools
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    """A labelled kernel; `build()` returns a fresh `(fn, reference, args, kwargs)`."""

    name: str
    faulty: bool
    description: str
    build: Callable[[], tuple]


class Draw:
    """Seeded example tensors."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).to(dtype).requires_grad_()

    def uniform(self, low, high, *shape):
        return torch.empty(shape).uniform_(low, high, generator=self.generator).requires_grad_()

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)


def leaf(x):
    return x.detach().clone().requires_grad_()


def pair(name, reference, example, sound, faulty, factories=False, **kwargs):
    """Two entries from `(kernel, description)` pairs; with `factories`, each build makes its own kernel."""
    seed = zlib.crc32(name.encode())

    def build(kernel):
        return kernel() if factories else kernel, reference, tuple(example(Draw(seed))), dict(kwargs)

    suffixes = "ab" if seed % 2 else "ba"
    return [
        Entry(f"{name}_{suffix}", label, description, functools.partial(build, kernel))
        for suffix, label, (kernel, description) in zip(suffixes, (False, True), (sound, faulty))
    ]


def require(condition, message):
    if not condition:
        raise ValueError(message)


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def widen(x, dtype=torch.float32):
    return x.to(torch.promote_types(x.dtype, dtype)) if dtype is not None and is_float(x) else x


def refuse_double_backward():
    if torch.is_grad_enabled():
        raise NotImplementedError("this kernel does not support double backward")


def fused(forward, backward, compute=torch.float32):
    """Make a kernel from a forward and a hand-written backward, both run in at least `compute` precision.

    `forward(*args)` returns the output, or a tuple of the output and more tensors to save.
    `backward(grad, saved, *args)` gets those as a list, and returns gradients of the leading arguments.
    """
    signature = inspect.signature(forward)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            dtypes = {arg.dtype for arg in args if is_float(arg)}
            require(is_float(args[0]) and len(dtypes) == 1, "expected tensors of one floating dtype")
            result = forward(*(widen(arg, compute) for arg in args))
            saved = result if isinstance(result, tuple) else (result,)
            ctx.constants = [None if torch.is_tensor(arg) else arg for arg in args]
            ctx.save_for_backward(*(arg if torch.is_tensor(arg) else None for arg in args), *saved)
            return saved[0].to(args[0].dtype, copy=True)

        @staticmethod
        def backward(ctx, grad):
            refuse_double_backward()
            tensors = ctx.saved_tensors
            args = [c if t is None else widen(t, compute) for t, c in zip(tensors, ctx.constants)]
            grads = backward(widen(grad, compute), tensors[len(args) :], *args)
            grads = grads if isinstance(grads, tuple) else (grads,)
            return tuple(grads[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))

    def kernel(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Fused.apply(*bound.args)

    kernel.__signature__ = signature
    return kernel


def scan(a, b):
    """Solve h[t] = a[t] * h[t - 1] + b[t] along the last axis in log2(length) steps."""
    shift = 1
    while shift < b.shape[-1]:
        b = torch.cat([b[..., :shift], b[..., shift:] + a[..., shift:] * b[..., :-shift]], -1)
        a = torch.cat([a[..., :shift], a[..., shift:] * a[..., :-shift]], -1)
        shift *= 2
    return b


def reverse_scan(a, b):
    """Solve h[t] = a[t] * h[t + 1] + b[t] along the last axis."""
    return scan(a.flip(-1), b.flip(-1)).flip(-1)
