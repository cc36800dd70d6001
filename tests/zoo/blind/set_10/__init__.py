"""A blind, model-labelled set of 50 faulty and 50 sound PyTorch kernels.

A model wrote and labelled it without seeing the tool under test. Each operation has a sound and a
faulty kernel, which share a reference and an example.
"""

from . import audio, geometry, graphs, language, linalg, scientific, special, training, vision
from .core import Entry, Pair

PAIRS = [
    value
    for module in (language, vision, audio, graphs, geometry, scientific, special, linalg, training)
    for value in vars(module).values()
    if isinstance(value, Pair)
]
ENTRIES = [entry for pair in PAIRS for entry in pair.entries()]

__all__ = ["ENTRIES", "Entry"]
