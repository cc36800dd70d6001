"""Blind set 6: 50 faulty and 50 sound kernels, each with a reference and one example."""

from . import (
    activations,
    attention,
    convolution,
    geometry,
    indexing,
    linalg,
    losses,
    moe,
    norms,
    positional,
    quantisation,
    scans,
    signal,
)

_FAMILIES = (
    attention, norms, losses, activations, positional, scans, moe,
    indexing, convolution, quantisation, linalg, geometry, signal,
)  # fmt: skip
ENTRIES = [entry for family in _FAMILIES for entry in family.ENTRIES]
