"""Faulty and sound kernels and modules for scoring a gradient checker. Model-written and model-labelled."""

from . import attention, graph, layers, numerics, selection, signals, transformer

ENTRIES = [
    entry
    for field in (transformer, layers, selection, attention, graph, signals, numerics)
    for entry in field.ENTRIES
]

__all__ = ["ENTRIES"]
