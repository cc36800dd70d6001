"""A blind test set of 100 PyTorch kernels, 50 faulty and 50 sound, for scoring a gradient checker.

A model wrote and labelled this set without seeing the tool under test.

A faulty candidate gives a wrong output or gradient on some valid input, often not on its example. A sound one
agrees with its reference up to rounding, or raises a clear error on an input that it does not support.
"""

from . import activations, attention, indexing, losses, normalization, scientific, sequences, vision
from .entry import Entry

ENTRIES = tuple(
    value
    for module in (activations, attention, indexing, losses, normalization, scientific, sequences, vision)
    for value in vars(module).values()
    if isinstance(value, Entry)
)

__all__ = ["ENTRIES", "Entry"]
