"""A blind test set of optimised PyTorch modules and optimizer steps, half of them faulty.

A model wrote and labelled this set without seeing the tool under test.

`entry.build()` returns `(candidate, reference, args, kwargs)`: two implementations and one small example.
A faulty candidate has one mistake, which the example need not show. A sound candidate agrees with its
reference up to rounding, or raises a clear error on a use that it does not support.
"""

from . import (
    attention,
    feedforward,
    layers,
    losses,
    norms,
    optimizers_adam,
    optimizers_other,
    rotary,
    sequence,
)
from .entry import Entry

_TOPICS = (attention, feedforward, layers, losses, norms, rotary, sequence, optimizers_adam, optimizers_other)
ENTRIES = tuple(entry for topic in _TOPICS for entry in topic.ENTRIES)

__all__ = ["ENTRIES", "Entry"]
