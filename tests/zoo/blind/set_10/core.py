"""Entries, seeded examples and the autograd boilerplate that the kernels share."""

import functools
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd.function import once_differentiable


class Random:
    """Seeded tensors. Floating-point ones take gradients."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator).to(dtype).requires_grad_()

    def uniform(self, low, high, *shape):
        return leaf(low + (high - low) * torch.rand(shape, generator=self.generator))

    def index(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator)


def leaf(x):
    return x.detach().clone().requires_grad_()


def wide(x):
    """Promote half precision to the float32 in which kernels accumulate."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def require(condition, message):
    if not condition:
        raise ValueError(message)


@dataclass(frozen=True)
class Pair:
    """An operation: `make(faulty)` gives a kernel and `example(random, size)` its arguments."""

    make: Callable
    reference: Callable
    example: Callable
    sound: str
    fault: str

    def entries(self):
        name = self.make.__name__
        labels = (False, True) if zlib.crc32(name.encode()) % 2 else (True, False)
        return [
            Entry(f"{name}_{suffix}", faulty, self.fault if faulty else self.sound, self)
            for suffix, faulty in zip("ab", labels)
        ]


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    description: str
    pair: Pair

    def build(self):
        """Return a fresh `(fn, reference, args, kwargs)`."""
        return self.pair.make(self.faulty), self.pair.reference, self.pair.example(Random(10), 8), {}


def pair(reference, example, sound, fault):
    return lambda make: Pair(make, reference, example, sound, fault)


def custom(forward, backward):
    """Wrap the two passes in a once-differentiable `torch.autograd.Function`.

    `forward` returns the output followed by what to save. `backward` takes the output's gradient and
    the saved values, and returns the gradients of the leading arguments.
    """
    signature = inspect.signature(forward)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            out, *saved = forward(*args)
            ctx.save_for_backward(*(v if torch.is_tensor(v) else None for v in saved))
            ctx.constants = [None if torch.is_tensor(v) else v for v in saved]
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            saved = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants)]
            grads = backward(grad, *saved)
            grads = [grads] if torch.is_tensor(grads) else list(grads)
            grads += [None] * (len(ctx.needs_input_grad) - len(grads))
            return tuple(g if needed else None for g, needed in zip(grads, ctx.needs_input_grad))

    @functools.wraps(forward)
    def kernel(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Kernel.apply(*bound.args)

    return kernel
