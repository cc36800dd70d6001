"""The entry type and small helpers. Labels in this set are model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    why: str
    make: Callable

    def build(self):
        """Return a fresh `(fn, reference, args, kwargs)`."""
        torch.manual_seed(0)
        return self.make()


def sound(name, case, why, **options):
    return Entry(name, False, why, partial(case, None, **options))


def faulty(name, case, bug, why, **options):
    return Entry(name, True, why, partial(case, bug, **options))


def kernel(name, forward, backward):
    """Return the `apply` of an autograd Function that is differentiable once."""
    backward = torch.autograd.function.once_differentiable(backward)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods).apply


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def up(x):
    """Cast to the accumulator type: float32, or float64 for float64 input."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def tiles(n, block):
    return [slice(i, min(i + block, n)) for i in range(0, n, block)]


def rows(x):
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def packed(x):
    """Read `x` as a kernel that ignores strides would, if its memory is dense."""
    return x.clone(memory_format=torch.preserve_format).as_strided((x.numel(),), (1,)).view(x.shape)
