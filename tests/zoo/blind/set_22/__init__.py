"""A model-labelled blind set of 50 faulty and 50 sound kernels."""

from . import attention, geometry, layers, losses, sequences, vision  # noqa: F401
from .common import REGISTRY

ENTRIES = sorted(REGISTRY, key=lambda entry: entry.name[::-1])
