"""Whole modules and optimizer steps, faulty and sound. Model-written and model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import harness


@dataclass(frozen=True)
class Entry:
    # It gives the function, its reference and the inputs.
    make: Callable
    # The variant that finds its fault. None if it is sound.
    variant: str | None = None
    # Whether the verdict is the same with no reference.
    alone: bool = True

    def __repr__(self):
        return self.make.__name__

    def build(self, seed=0):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return self.make()

    def check(self, alone=False, seed=0, **options):
        fn, reference, *inputs = self.build(seed)
        return harness.check(fn, *inputs, reference=None if alone else reference, seed=seed, **options)


def sound(make=None, alone=True):
    return Entry(make, None, alone) if make else lambda make: Entry(make, None, alone)


def found_by(variant, alone=True):
    return lambda make: Entry(make, variant, alone)


def entries_in(module):
    return [value for value in vars(module).values() if isinstance(value, Entry)]


def rows(*shape):
    return torch.randn(shape or (5, 6))
