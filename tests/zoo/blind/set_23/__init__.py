"""Blind set of modules and optimizer steps. The labels are model-labelled."""

from . import heads, layers, sequences, stateful, steps  # noqa: F401
from .entry import REGISTRY

ENTRIES = sorted(REGISTRY, key=lambda entry: entry.name[::-1])
