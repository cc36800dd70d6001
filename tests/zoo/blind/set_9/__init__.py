"""A blind, model-labelled set of faulty and sound modules and optimizer steps.

A model wrote and labelled the entries without reading or running the tool that they test.
A faulty candidate differs from its reference in some ordinary use, usually not on the example given.
A sound candidate agrees with its reference up to rounding, or raises for what it does not support.
"""

from . import adapters, attention, feedforward, models, norms, optimizers, quantised, recurrent
from .entry import Entry

ENTRIES: list[Entry] = [
    entry
    for family in (adapters, attention, feedforward, models, norms, optimizers, quantised, recurrent)
    for entry in family.ENTRIES
]

__all__ = ["ENTRIES", "Entry"]
