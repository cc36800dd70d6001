"""Differentiable torch functions of a Ragged. Each works on its innermost sequences."""

from typing import TYPE_CHECKING, Any

from harness.helpers.tensors import accumulable, as_tensor
from harness.model.ragged import Ragged, innermost_lengths

if TYPE_CHECKING:
    from torch import Tensor

POOL_TYPES = ("sum", "mean", "max", "first", "last")


class _Segments:
    """Which sequence each row belongs to, as tensors on the data's device."""

    def __init__(self, x: Ragged) -> None:
        import torch

        lengths = innermost_lengths(x)
        self.data = as_tensor(x.data)
        self.longest = max(lengths, default=0)
        self.lengths = torch.tensor(lengths, dtype=torch.int64, device=self.data.device)
        self.starts = self.lengths.cumsum(0) - self.lengths
        self.rows = torch.arange(len(self.data), device=self.data.device)
        self.owners = torch.repeat_interleave(self.lengths, output_size=len(self.data))

    def along_rows(self, vector: "Tensor") -> "Tensor":
        """`vector`, shaped to broadcast against the data's first axis."""
        return vector.reshape(len(vector), *[1] * (self.data.ndim - 1))

    def sum(self, values: "Tensor") -> "Tensor":
        return values.new_zeros(len(self.lengths), *values.shape[1:]).index_add(0, self.owners, values)

    def extreme(self, values: "Tensor", reduce: str, empty: int = 0) -> "Tensor":
        """Each sequence's "amax" or "amin", with no gradient."""
        result = values.new_full((len(self.lengths), *values.shape[1:]), empty)
        owners = self.along_rows(self.owners).expand_as(values)
        return result.scatter_reduce(0, owners, values.detach(), reduce, include_self=False)


def sequence_pool(x: Ragged, pool_type: str, pad_value: float = 0.0) -> Any:
    """One row for each sequence: its "sum", "mean", "max", "first" or "last", or `pad_value` if it is empty.

    The result is a tensor, or a Ragged with the outer levels if `x` has any.
    """
    import torch

    if pool_type not in POOL_TYPES:
        raise ValueError(f"pool_type must be one of {', '.join(POOL_TYPES)}, not {pool_type!r}")
    segments = _Segments(x)
    data, lengths = segments.data, segments.along_rows(segments.lengths)
    if pool_type in ("sum", "mean"):
        pooled = segments.sum(accumulable(data))
        if pool_type == "mean":
            pooled = pooled / lengths.clamp(min=1)
        if data.is_floating_point():
            pooled = pooled.to(data.dtype)
    else:
        # One spare row gives empty sequences something to point at.
        rows = torch.cat([data, data.new_zeros(1, *data.shape[1:])])
        if pool_type == "max":
            is_peak = (data == segments.extreme(data, "amax")[segments.owners]) | data.isnan()
            candidates = torch.where(is_peak, segments.along_rows(segments.rows), len(data))
            pooled = rows.gather(0, segments.extreme(candidates, "amin", empty=len(data)))
        else:
            chosen = segments.starts if pool_type == "first" else segments.starts + segments.lengths - 1
            pooled = rows[chosen]
    pooled = pooled.masked_fill(lengths == 0, pad_value)
    outer_levels = x.recursive_sequence_lengths()[:-1]
    return Ragged(pooled, outer_levels) if outer_levels else pooled


def sequence_softmax(x: Ragged) -> Ragged:
    """The softmax over each sequence's rows, column by column."""
    segments = _Segments(x)
    if not segments.data.is_floating_point():
        raise TypeError(f"sequence_softmax needs floating data, not {segments.data.dtype}")
    data = accumulable(segments.data)
    e = (data - segments.extreme(data, "amax")[segments.owners]).exp()
    return x.with_data((e / segments.sum(e)[segments.owners]).to(segments.data.dtype))


def sequence_reverse(x: Ragged) -> Ragged:
    """Each sequence with its rows in reverse order."""
    segments = _Segments(x)
    first_plus_last = 2 * segments.starts + segments.lengths - 1
    return x.with_data(segments.data[first_plus_last[segments.owners] - segments.rows])


def sequence_pad(x: Ragged, pad_value: float = 0.0, maxlen: int | None = None) -> tuple["Tensor", "Tensor"]:
    """`(padded, lengths)`, where `padded` has shape `[sequences, maxlen or the longest, *row shape]`."""
    segments = _Segments(x)
    width = segments.longest if maxlen is None else maxlen
    if width < segments.longest:
        raise ValueError(f"maxlen is {maxlen}, but the longest sequence has {segments.longest} rows")
    data, owners = segments.data, segments.owners
    blank = data.new_full((len(segments.lengths), width, *data.shape[1:]), pad_value)
    return blank.index_put((owners, segments.rows - segments.starts[owners]), data), segments.lengths


def sequence_unpad(x: Any, lengths: Any) -> Ragged:
    """The inverse of `sequence_pad`: the first `lengths[i]` rows of each `x[i]`."""
    import torch

    padded = as_tensor(x)
    counts = unpadded_lengths(tuple(padded.shape), as_tensor(lengths).tolist())
    limits = torch.tensor(counts, dtype=torch.int64, device=padded.device)
    return Ragged(padded[torch.arange(padded.shape[1], device=padded.device) < limits[:, None]], [counts])


def unpadded_lengths(shape: tuple[int, ...], lengths: Any) -> list[int]:
    """`lengths`, once they are seen to fit a padded batch of `shape`."""
    [counts] = Ragged(None, [lengths]).recursive_sequence_lengths()
    if len(shape) < 2 or len(counts) != shape[0] or not all(0 <= count <= shape[1] for count in counts):
        raise ValueError(f"lengths {counts} do not fit a padded batch of shape {shape}")
    return counts
