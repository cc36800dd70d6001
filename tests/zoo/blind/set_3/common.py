"""The entry type, and helpers that several fields use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Entry:
    """A labelled implementation. `make` takes an optional size `n`, whose default gives the example."""

    name: str
    faulty: bool
    why: str
    make: Callable

    def build(self):
        """Return a fresh `(fn, reference, args, kwargs)` and leave the global random state as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self.make()


def labels(entries):
    """Return the decorators `(sound, faulty)`, which append to `entries`."""

    def label(faulty):
        def add(make):
            entries.append(Entry(make.__name__, faulty, make.__doc__, make))
            return make

        return add

    return label(False), label(True)


def leaf(x, dtype=torch.float32):
    return x.to(dtype).requires_grad_()


def randn(*shape, dtype=torch.float32, scale=1.0):
    return leaf(torch.randn(shape) * scale, dtype)


def wide(x):
    """Promote half precision to float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def require(condition, message):
    if not condition:
        raise ValueError(message)


def twins(fused, plain, *args, dtype=torch.float32):
    """Construct two modules with the same state."""
    fn, reference = fused(*args).to(dtype), plain(*args).to(dtype)
    reference.load_state_dict(fn.state_dict())
    return fn, reference
