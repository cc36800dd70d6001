"""A blind, model-labelled set of 50 faulty and 50 sound kernels."""

from . import (
    activations,
    attention,
    convolutions,
    embeddings,
    geometry,
    linalg,
    losses,
    moe,
    norms,
    positional,
    quantisation,
    scans,
)
from .common import Entry

_FAMILIES = (
    activations,
    attention,
    convolutions,
    embeddings,
    geometry,
    linalg,
    losses,
    moe,
    norms,
    positional,
    quantisation,
    scans,
)
ENTRIES = sorted(
    (value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Entry)),
    key=lambda entry: entry.name,
)

__all__ = ["ENTRIES", "Entry"]
