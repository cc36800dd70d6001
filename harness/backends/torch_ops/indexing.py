"""The indexing and sequence ops that PyTorch lacks, which the helpers build from its primitives."""

from collections.abc import Callable
from typing import Any

import torch

from harness.helpers import arrangements, padding, sequences, slices


def as_strided(x: torch.Tensor, **view: Any) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format).as_strided(**view)


OPS: dict[str, Callable[..., Any]] = {
    "as_strided": as_strided,
    "index": lambda x, indices: x[tuple(slice(None) if at is None else at for at in indices)],
    "batch_permute": arrangements.batch_permute,
    "pad_sequences": padding.pad_sequences,
    "sequence_pad": sequences.sequence_pad,
    "sequence_pool": sequences.sequence_pool,
    "sequence_reverse": sequences.sequence_reverse,
    "sequence_softmax": sequences.sequence_softmax,
    "sequence_unpad": sequences.sequence_unpad,
    "set_value": slices.set_value,
}
