"""Fifty faulty and fifty sound PyTorch kernels, each with a reference. The labels are model-labelled."""

from . import labels_networks, labels_numerics

ENTRIES = sorted(labels_networks.ENTRIES + labels_numerics.ENTRIES, key=lambda entry: entry.name)

__all__ = ["ENTRIES"]
