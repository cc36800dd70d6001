"""A blind, model-labelled set of 50 faulty and 50 sound PyTorch kernels.

A model wrote and labelled the kernels without seeing the tool that they test. Each operation has a plain
reference, one small example, a sound kernel and a faulty kernel.
"""

from . import (
    audio,
    geometry,
    graphs,
    language,
    linalg,
    losses,
    pointwise,
    recurrent,
    reductions,
    scientific,
    special,
    vision,
)
from .common import Entry

FAMILIES = (
    audio,
    geometry,
    graphs,
    language,
    linalg,
    losses,
    pointwise,
    recurrent,
    reductions,
    scientific,
    special,
    vision,
)
ENTRIES = [entry for family in FAMILIES for entry in family.ENTRIES]

__all__ = ["ENTRIES", "Entry"]
