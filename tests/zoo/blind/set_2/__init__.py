"""Faulty and sound kernels for scoring a gradient checker. Model-written and model-labelled."""

from . import attention, convolutions, elementwise, embeddings, losses, matmuls, norms, scans
from .entry import Entry

FIELDS = (attention, norms, losses, matmuls, scans, convolutions, embeddings, elementwise)
ENTRIES = [entry for field in FIELDS for entry in field.ENTRIES]

__all__ = ["ENTRIES", "Entry"]
