"""A blind set of 50 faulty and 50 sound kernels, each with a reference and one example."""

from . import (
    activations,
    attention,
    convolutions,
    embeddings,
    experts,
    geometry,
    linalg,
    losses,
    norms,
    positions,
    quantisation,
    scans,
    signals,
)
from .common import Entry

_FAMILIES = (
    activations, attention, convolutions, embeddings, experts, geometry, linalg,
    losses, norms, positions, quantisation, scans, signals,
)
ENTRIES = [value for family in _FAMILIES for value in vars(family).values() if isinstance(value, Entry)]

__all__ = ["ENTRIES", "Entry"]
