"""The entry type, and helpers for writing entries."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    why: str
    make: Callable

    def build(self):
        """Return a fresh (fn, reference, args, kwargs), leaving the caller's random state alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.make()


def faulty(why):
    return lambda make: Entry(make.__name__, True, why, make)


def sound(why):
    return lambda make: Entry(make.__name__, False, why, make)


def leaf(*shape, dtype=torch.float32):
    """Return a standard normal tensor that requires a gradient."""
    return torch.randn(shape).to(dtype).requires_grad_()


def modules(module, reference, *args, **kwargs):
    """Give the module its reference's parameters and buffers, and pair both with the example."""
    module.load_state_dict(reference.state_dict())
    return module, reference, args, kwargs


def widen(x):
    """Cast half precision to float32; leave float32 and float64 alone."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rows(x):
    """Merge all leading dimensions into one."""
    return x.reshape(-1, x.shape[-1])
