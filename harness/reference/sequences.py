"""Ops on variable-length sequences. Each works on a Ragged's innermost level."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.helpers.sequences import POOL_TYPES, unpadded_lengths
from harness.model.dtypes import FLOATS, INTEGERS, Array
from harness.model.op import op
from harness.model.ragged import Ragged, innermost_lengths
from harness.reference._indexing import put_back, segment_argmax, summed_at, take_or_zero
from harness.reference._moving import moves

Padded = tuple[Array, Array]


class _Segments:
    """Which sequence each row belongs to, and its place there."""

    def __init__(self, x: Ragged) -> None:
        self.lengths = np.array(innermost_lengths(x), np.int64)
        self.starts = self.lengths.cumsum() - self.lengths
        self.owners = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.places = np.arange(len(x.data)) - self.starts[self.owners]
        self.data = x.data
        self.counts = self.lengths.reshape(-1, *[1] * (x.data.ndim - 1))
        self.pooled_shape = (len(self.lengths), *x.data.shape[1:])

    def sum(self, rows: Array) -> Array:
        return summed_at(self.pooled_shape, self.owners, rows)

    def winners(self, pool_type: str) -> Array:
        """The row that "max", "first" or "last" takes, by sequence and column; one past the end if none."""
        if pool_type == "max":
            return segment_argmax(self.data, self.owners, len(self.lengths))
        starts = self.starts.reshape(self.counts.shape)
        rows = starts if pool_type == "first" else starts + self.counts - 1
        return np.broadcast_to(np.where(self.counts, rows, len(self.data)), self.pooled_shape)

    def reversed(self, rows: Array) -> Array:
        return rows[(self.starts + self.lengths - 1)[self.owners] - self.places]


@op
def sequence_pool(x: Ragged, *, pool_type: str, pad_value: float = 0.0) -> Array | Ragged:
    if pool_type not in POOL_TYPES:
        raise ValueError(f"pool_type must be one of {', '.join(POOL_TYPES)}, not {pool_type!r}")
    segments = _Segments(x)
    if pool_type == "sum":
        pooled = segments.sum(x.data)
    elif pool_type == "mean":
        pooled = segments.sum(x.data) / np.maximum(segments.counts, 1)
    else:
        pooled = take_or_zero(x.data, segments.winners(pool_type))
    pooled = np.where(segments.counts, pooled, pad_value)
    outer_levels = x.recursive_sequence_lengths()[:-1]
    return Ragged(pooled, outer_levels) if outer_levels else pooled


@sequence_pool.vjp
def _(g: Any, y: Any, x: Ragged, *, pool_type: str, pad_value: float) -> Array:
    segments, g = _Segments(x), g.data if isinstance(g, Ragged) else g
    if pool_type == "sum":
        return g[segments.owners]
    if pool_type == "mean":
        return g[segments.owners] / segments.counts[segments.owners]
    return put_back(g, segments.winners(pool_type), len(x.data))


@op
def sequence_softmax(x: Ragged) -> Ragged:
    segments = _Segments(x)
    e = np.exp(x.data - take_or_zero(x.data, segments.winners("max"))[segments.owners])
    return x.with_data(e / segments.sum(e)[segments.owners])


@sequence_softmax.vjp
def _(g: Ragged, y: Ragged, x: Ragged) -> Array:
    segments = _Segments(x)
    return y.data * (g.data - segments.sum(g.data * y.data)[segments.owners])


@moves("x", dtypes=FLOATS + INTEGERS)
def sequence_reverse(x: Ragged) -> Ragged:
    return x.with_data(_Segments(x).reversed(x.data))


@moves("x", fill="pad_value", dtypes=FLOATS + INTEGERS)
def sequence_pad(x: Ragged, *, pad_value: float = 0.0, maxlen: int | None = None) -> Padded:
    segments = _Segments(x)
    longest = segments.lengths.max(initial=0)
    width = longest if maxlen is None else maxlen
    if width < longest:
        raise ValueError(f"maxlen is {maxlen}, but the longest sequence has {longest} rows")
    padded = np.full_like(x.data, pad_value, shape=(len(segments.lengths), width, *x.data.shape[1:]))
    padded[segments.owners, segments.places] = x.data
    return padded, segments.lengths


@moves("x", dtypes=FLOATS + INTEGERS)
def sequence_unpad(x: Array, lengths: Array) -> Ragged:
    counts = unpadded_lengths(x.shape, lengths.tolist())
    return Ragged(x[np.arange(x.shape[1]) < lengths[:, None]], [counts])


@moves("batch", dtypes=FLOATS + INTEGERS)
def pad_sequences(batch: Sequence[Array]) -> Padded:
    ordered = [batch[position] for position in _longest_first(batch)]
    data = np.concatenate(ordered)
    data = data if data.dtype.kind == "f" else data.astype(np.int64)
    return sequence_pad(Ragged(data, [[len(sequence) for sequence in ordered]]))


def _longest_first(batch: Sequence[Array]) -> Array:
    return np.argsort([-len(sequence) for sequence in batch], kind="stable")
