"""Making a Ragged from data and nested lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.helpers.tensors import as_tensor, join_sequences, lengths_of
from harness.model.ragged import Ragged, checked_levels, innermost_lengths


def create_lod_tensor(data: Any, recursive_seq_lens: Sequence[Sequence[int]], place: Any) -> Ragged:
    """A Ragged whose data is a tensor on the device `place`.

    `data` is an array, a tensor, a Ragged, or a list of the innermost sequences, which gains a trailing axis.
    """
    import torch

    if isinstance(data, Ragged):
        data = data.data
    if not isinstance(data, list | np.ndarray | torch.Tensor):
        raise TypeError(
            f"data must be an array, a tensor, a Ragged or a list of sequences, not {type(data).__name__}"
        )
    levels = _levels(recursive_seq_lens)
    if isinstance(data, list):
        if lengths_of(data) != levels[-1]:
            raise ValueError(f"the sequences have lengths {lengths_of(data)}, not {levels[-1]}")
        data = join_sequences(data).unsqueeze(-1)
    result = Ragged(as_tensor(data).to(place), levels)
    innermost_lengths(result)
    return result


def create_random_int_lodtensor(
    recursive_seq_lens: Sequence[Sequence[int]], base_shape: Sequence[int], place: Any, low: int, high: int
) -> Ragged:
    """A Ragged of int64 rows of `base_shape`, drawn from `low` to `high` inclusive by torch's generator."""
    import torch

    if low > high:
        raise ValueError(f"low is {low}, above high, {high}")
    levels = _levels(recursive_seq_lens)
    data = torch.randint(low, high + 1, (sum(levels[-1]), *base_shape), dtype=torch.int64)
    return create_lod_tensor(data, levels, place)


def _levels(recursive_seq_lens: Sequence[Sequence[int]]) -> list[list[int]]:
    return checked_levels(Ragged(None, recursive_seq_lens).recursive_sequence_lengths())
