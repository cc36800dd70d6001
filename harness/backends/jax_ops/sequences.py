"""Ops on variable-length sequences, through JAX's segment reductions. The lengths are static."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, ops

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, require
from harness.backends.jax_ops._conventions import concrete
from harness.helpers.sequences import unpadded_lengths
from harness.model.dtypes import Array
from harness.model.ragged import Ragged, innermost_lengths


def _segments(x: Ragged) -> tuple[Array, Array, Array]:
    """Each sequence's length, and for each row its sequence and its place there."""
    lengths = np.array(innermost_lengths(x), np.int64)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return lengths, owners, np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]


def sequence_pool(x: Ragged, *, pool_type: str, pad_value: float = 0.0) -> Tensor | Ragged:
    lengths, owners, places = _segments(x)
    counts = lengths.reshape(-1, *[1] * (x.data.ndim - 1))

    def total(rows: Tensor, chosen: Any = slice(None)) -> Tensor:
        return ops.segment_sum(rows[chosen], owners[chosen], len(lengths), indices_are_sorted=True)

    pools: Bindings = {
        "sum": total,
        "mean": in_float32(lambda rows: total(rows) / np.maximum(counts, 1)),
        "max": lambda rows: ops.segment_max(rows, owners, len(lengths), indices_are_sorted=True),
        "first": lambda rows: total(rows, places == 0),
        "last": lambda rows: total(rows, places == lengths[owners] - 1),
    }
    pooled = jnp.where(counts > 0, pools[pool_type](x.data), pad_value)
    outer_levels = x.recursive_sequence_lengths()[:-1]
    return Ragged(pooled, outer_levels) if outer_levels else pooled


def sequence_softmax(x: Ragged) -> Ragged:
    lengths, owners, _ = _segments(x)

    def softmax(rows: Tensor) -> Tensor:
        e = jnp.exp(rows - ops.segment_max(lax.stop_gradient(rows), owners, len(lengths))[owners])
        return e / ops.segment_sum(e, owners, len(lengths))[owners]

    return x.with_data(in_float32(softmax)(x.data))


def sequence_reverse(x: Ragged) -> Ragged:
    lengths, owners, places = _segments(x)
    return x.with_data(x.data[(lengths.cumsum() - 1)[owners] - places])


def sequence_pad(x: Ragged, *, pad_value: float = 0.0, maxlen: int | None = None) -> tuple[Tensor, Array]:
    lengths, owners, places = _segments(x)
    longest = lengths.max(initial=0)
    width = longest if maxlen is None else maxlen
    require(width >= longest, f"maxlen is {maxlen}, but a sequence has {longest} rows")
    blank = jnp.full((len(lengths), width, *x.data.shape[1:]), pad_value, x.data.dtype)
    return blank.at[owners, places].set(x.data), lengths


@concrete("lengths")
def sequence_unpad(x: Tensor, lengths: Array) -> Ragged:
    counts = unpadded_lengths(x.shape, lengths.tolist())
    return Ragged(x[np.arange(x.shape[1]) < lengths[:, None]], [counts])


OPS: Bindings = {
    "sequence_pad": sequence_pad,
    "sequence_pool": sequence_pool,
    "sequence_reverse": sequence_reverse,
    "sequence_softmax": sequence_softmax,
    "sequence_unpad": sequence_unpad,
}
