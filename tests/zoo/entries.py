"""What an entry is, and short ways to write one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import harness

ENTRIES = []


@dataclass
class Entry:
    name: str
    # A kind of fault, or "sound".
    kind: str
    fn: Callable
    reference: Callable
    inputs: Callable
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)
    # The diagnoses that would be true.
    causes: tuple = ()
    # Whether the function's own values give the fault away, or prove it sound.
    alone: bool = True

    def example(self, dtype=None, seed=0):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            inputs = self.inputs()
        floating = (torch.is_tensor(each) and each.is_floating_point() for each in inputs)
        return [each.to(dtype or self.dtype) if cast else each for each, cast in zip(inputs, floating)]

    def check(self, dtype=None, seed=0, alone=False, **options):
        reference = None if alone else self.reference
        return harness.check(
            self.fn, *self.example(dtype, seed), reference=reference, seed=seed, **self.options | options
        )

    def __repr__(self):
        return self.name


def randn(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes or [(6, 32)]]


X, XY, XW = randn(), randn((6, 32), (6, 32)), randn((6, 32), (32,))


def add(kind, name, fn, reference, inputs=X, causes="", **more):
    ENTRIES.append(Entry(name, kind, fn, reference, inputs, causes=tuple(causes.split()), **more))


def custom(forward, backward, jvp=None):
    """A function with `backward(*cotangents, *inputs)` for its own backward."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            # Not save_for_backward, whose version counters a raw kernel would not trip.
            ctx.inputs = inputs
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *cotangents):
            found = backward(*cotangents, *ctx.inputs)
            found = found if isinstance(found, tuple) else (found,)
            return *found, *[None] * (len(ctx.inputs) - len(found))

    if jvp:
        Custom.jvp = staticmethod(lambda ctx, *tangents: jvp(*tangents, *ctx.inputs))
    return Custom.apply


def wide(x):
    """In float32 at least, as a sound half-precision kernel computes."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def softmax(x):
    return x.softmax(-1)


def softmax_backward(g, x):
    y = wide(x).softmax(-1)
    return (y * (g - (g * y).sum(-1, keepdim=True))).to(x.dtype)


def rms_norm(x, w, eps=1e-6):
    return (wide(x) * torch.rsqrt(wide(x).square().mean(-1, keepdim=True) + eps) * w).to(x.dtype)


def vjp_of(fn):
    """The backward that autograd gives `fn`."""

    def backward(g, *inputs):
        with torch.enable_grad():
            inputs = [
                each.detach().requires_grad_() if torch.is_tensor(each) and each.is_floating_point() else each
                for each in inputs
            ]
            leaves = [each for each in inputs if getattr(each, "requires_grad", False)]
            return torch.autograd.grad(fn(*inputs), leaves, g)

    return backward
