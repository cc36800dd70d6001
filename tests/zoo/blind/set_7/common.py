"""The entry type, and helpers that the families share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.autograd.function import once_differentiable


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    why: str
    make: Callable

    def build(self):
        """Return a fresh (fn, reference, args, kwargs)."""
        torch.manual_seed(0)
        return self.make()


def faulty(why):
    return lambda make: Entry(make.__name__, True, why, make)


def sound(why):
    return lambda make: Entry(make.__name__, False, why, make)


def first_order(backward):
    """Declare a backward that raises if it is differentiated again."""
    return staticmethod(once_differentiable(backward))


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).requires_grad_()


def up(x):
    """Cast to the accumulator type: float32, or float64 for float64 inputs."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def ups(*tensors):
    return [up(x) for x in tensors]


def tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def rows(x):
    return x.reshape(-1, x.shape[-1])


def require(condition, message):
    if not condition:
        raise ValueError(message)
