"""The entry type, and the two ways to make one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

SEED = 13
FAULTY, SOUND = True, False


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    description: str
    make: Callable[[], tuple] = field(repr=False, compare=False)

    def build(self):
        """Return a fresh `(candidate, reference, args, kwargs)`, the same on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(SEED)
            return self.make()


def module(name, faulty, candidate_class, reference_class, example, description):
    """Make an entry from two module classes and a function that returns the example's arguments."""

    def make():
        candidate, reference = candidate_class(), reference_class()
        candidate.load_state_dict(reference.state_dict())
        return candidate, reference, example(), {}

    return Entry(name, faulty, description, make)


def optimizer(name, faulty, candidate, reference, example, description):
    """Make an entry from two step functions and a function that returns `(args, kwargs)`."""
    return Entry(name, faulty, description, lambda: (candidate, reference, *example()))


def activations(*shape):
    return torch.randn(*shape, requires_grad=True)


def tokens():
    """The commonest example: a batch of two sequences of six vectors of width 16."""
    return (activations(2, 6, 16),)
