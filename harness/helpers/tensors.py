"""What the torch helpers share. Torch is imported on first use, so that references can import them."""

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch


def as_tensor(data: Any, dtype: "torch.dtype | None" = None) -> "torch.Tensor":
    """A tensor as it is, graph included; an array or a list as a new one."""
    import torch

    if isinstance(data, (np.ndarray, np.generic)):  # torch.compile cannot trace a union of these
        # The copy has no negative strides, which torch refuses.
        array = np.array(data, order="C")
        is_bfloat16 = array.dtype.name == "bfloat16"
        data = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else array
    return torch.as_tensor(data, dtype=dtype)


def accumulable(x: "torch.Tensor") -> "torch.Tensor":
    """Half precision as float32, so that no sum over `x`, or in its gradient, is kept in half."""
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def take_rows(x: "torch.Tensor", rows: Any) -> "torch.Tensor":
    """`x[rows]`, for rows that may repeat many times."""
    return accumulable(x)[as_tensor(rows).to(x.device).long()].to(x.dtype)


def join_sequences(sequences: Sequence[Any]) -> "torch.Tensor":
    """Tensors, arrays or lists, end to end."""
    import torch

    tensors = [as_tensor(sequence) for sequence in sequences]
    # An empty list has no dtype, device or row shape of its own.
    typed = [tensor for tensor, given in zip(tensors, sequences) if len(tensor) or hasattr(given, "dtype")]
    if not typed:
        return torch.zeros(0, dtype=torch.int64)
    deciding = [tensor for tensor in typed if len(tensor)] or typed
    row_shapes = sorted({tuple(tensor.shape[1:]) for tensor in deciding})
    if len(row_shapes) > 1:
        raise ValueError(f"the sequences have rows of different shapes: {row_shapes[0]} and {row_shapes[1]}")
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in deciding))
    device = next((tensor.device for tensor in deciding if tensor.device.type != "cpu"), deciding[0].device)
    return torch.cat([part.to(device, dtype).reshape(len(part), *row_shapes[0]) for part in typed])


def lengths_of(sequences: Sequence[Any]) -> list[int]:
    lengths = []
    for position, sequence in enumerate(sequences):
        if not (isinstance(sequence, list | tuple | range) or getattr(sequence, "ndim", 0) > 0):
            raise TypeError(f"item {position} is not a sequence of numbers: {sequence!r:.60}")
        lengths.append(len(sequence))
    return lengths
