"""Faulty and sound kernels and modules for scoring a gradient checker. Model-written and model-labelled."""

from . import buffers, hooks, layers, losses, optimizers, outputs, precision, randomness, selections
from .common import Entry

ENTRIES = [
    value
    for module in (buffers, layers, optimizers, outputs, losses, hooks, randomness, precision, selections)
    for value in vars(module).values()
    if isinstance(value, Entry)
]

__all__ = ["ENTRIES", "Entry"]
