"""The entry type, and the helpers that declare entries."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    """A candidate, its reference, one example and the label."""

    name: str
    faulty: bool
    description: str
    make: Callable[[], tuple]

    def build(self):
        """Return a fresh `(candidate, reference, args, kwargs)`, leaving the global generator alone."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.make()


def activations(*shapes, dtype=torch.float32):
    """Return an example maker that draws one normal tensor, which takes a gradient, for each shape."""
    return lambda: (tuple(torch.randn(shape).to(dtype).requires_grad_() for shape in shapes), {})


def modules(reference, example, *, faulty, sound, dtype=torch.float32):
    """Declare two entries of one reference class, each from `(name, candidate class, description)`."""

    def declare(is_faulty, name, candidate, description):
        def make():
            plain, optimised = reference().to(dtype), candidate().to(dtype)
            optimised.load_state_dict(plain.state_dict())
            return optimised, plain, *example()

        return Entry(name, is_faulty, description, make)

    return [declare(True, *faulty), declare(False, *sound)]


def steps(reference, example, *, faulty, sound):
    """Declare two entries of one reference step, each from `(name, candidate step, description)`."""

    def declare(is_faulty, name, candidate, description):
        return Entry(name, is_faulty, description, lambda: (candidate, reference, *example()))

    return [declare(True, *faulty), declare(False, *sound)]
