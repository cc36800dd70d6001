"""The entry type and the helpers that the families share. Labels are model-labelled."""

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


class Kernel(torch.autograd.Function):
    """A Function whose backward, like a GPU kernel's, cannot itself be differentiated."""

    def __init_subclass__(cls):
        if "forward" in vars(cls):
            cls.forward = staticmethod(cls.forward)
        if "backward" in vars(cls):
            cls.backward = staticmethod(once_differentiable(cls.backward))


def leaf(*shape, dtype=torch.float32, scale=1.0, shift=0.0):
    return (torch.randn(shape) * scale + shift).to(dtype).requires_grad_()


def up(x):
    """Load into the accumulator type: float32, or float64 for float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def tiles(n, block):
    return [slice(start, min(start + block, n)) for start in range(0, n, block)]


def rows(x):
    return x.reshape(-1, x.shape[-1])


def rowsum(x):
    return x.sum(-1, keepdim=True)


def rowmean(x):
    return x.mean(-1, keepdim=True)


def require(condition, message):
    if not condition:
        raise ValueError(message)
