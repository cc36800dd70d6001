"""A blind, model-labelled set of 40 faulty and 40 sound modules and optimizer steps.

A model wrote and labelled the entries without seeing the tool that they test.
"""

from . import adapters, attention, models, norms, optimizers, sequences
from .entry import Entry

ENTRIES: list[Entry] = [
    entry for topic in (attention, norms, adapters, sequences, models, optimizers) for entry in topic.ENTRIES
]

__all__ = ["ENTRIES", "Entry"]
