"""The indexing and sequence ops that PyTorch lacks, which the helpers build from its primitives."""

from collections.abc import Callable
from typing import Any

from harness.helpers import arrangements, padding, sequences, slices

OPS: dict[str, Callable[..., Any]] = {
    "batch_permute": arrangements.batch_permute,
    "pad_sequences": padding.pad_sequences,
    "sequence_pad": sequences.sequence_pad,
    "sequence_pool": sequences.sequence_pool,
    "sequence_reverse": sequences.sequence_reverse,
    "sequence_softmax": sequences.sequence_softmax,
    "sequence_unpad": sequences.sequence_unpad,
    "set_value": slices.set_value,
}
