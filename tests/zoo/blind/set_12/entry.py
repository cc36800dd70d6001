"""The entry type, and the decorators that label a function as an entry."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    description: str
    make: Callable = field(repr=False)

    def build(self):
        """Return (candidate, reference, args, kwargs), leaving the caller's random state alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(12)
            return self.make()


def faulty(description):
    return lambda make: Entry(make.__name__, True, description, make)


def sound(description):
    return lambda make: Entry(make.__name__, False, description, make)
