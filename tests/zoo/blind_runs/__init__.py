"""A blind, model-labelled set of pairs of training runs, 32 sound and 32 faulty.

A model wrote and labelled the pairs without seeing the tool that they test. Called from the same seed,
both runs of a pair start from the same weights and see the same data and dropout masks.
"""

from . import adapters, contrastive, convnets, experts, generative, language, loops, optimizers, recurrent
from .common import Entry

ENTRIES: list[Entry] = [
    *language.ENTRIES,
    *convnets.ENTRIES,
    *recurrent.ENTRIES,
    *experts.ENTRIES,
    *generative.ENTRIES,
    *contrastive.ENTRIES,
    *adapters.ENTRIES,
    *optimizers.ENTRIES,
    *loops.ENTRIES,
]

__all__ = ["ENTRIES", "Entry"]
