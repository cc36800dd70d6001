"""Splitting a whole tensor among the ranks, and joining their shares.

It is all done in NumPy, out of sight of the dispatch modes that watch a function under test.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import Partial, Placement, Shard

from harness.backends.torch_arrays import to_tensor
from harness.judge.bounds import magnitudes
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, dtype_of, round_to, widen
from harness.model.errors import UsageError
from harness.model.layouts import copy_with_layout, is_plain, storage_of, view_into


class Share(NamedTuple):
    """One rank's tensor. Our pickler keeps the array's strides."""

    array: Array
    on_gpu: bool
    requires_grad: bool = False
    # Of an input. Autograd lets a function write only into what is not a leaf.
    leaf: bool = True
    # Of a result. A DTensor knows its own placement, and is sent whole.
    whole: bool = False

    def tensor(self) -> torch.Tensor:
        """With memory of its own."""
        array = copy_with_layout(self.array)
        return to_tensor(array, "cuda" if self.on_gpu else "cpu").requires_grad_(self.requires_grad)


def describe(placement: Placement) -> str:
    if isinstance(placement, Shard):
        return f"Shard({placement.dim})"
    return f'Partial("{placement.reduce_op}")' if isinstance(placement, Partial) else "Replicate()"


def is_average(placement: Placement) -> bool:
    return isinstance(placement, Partial) and placement.reduce_op == "avg"


def require_fit(name: str, shape: Sequence[int], placement: Placement, size: int, uneven: bool) -> None:
    if not isinstance(placement, Shard):
        return
    if not -len(shape) <= placement.dim < len(shape):
        why = "it has no such axis"
    elif shape[placement.dim] % size and not uneven:
        why = f"{size} ranks cannot share {shape[placement.dim]} evenly. "
        why += "If the function takes uneven shards, pass uneven=True"
    else:
        return
    raise UsageError(f"{describe(placement)} does not fit {name}, of shape {tuple(shape)}: {why}")


def chunk_sizes(length: int, size: int) -> list[int]:
    """As DTensor has them: the last shards are short, or empty."""
    chunk = -(-length // size)
    return [max(0, min(chunk, length - rank * chunk)) for rank in range(size)]


def cut(array: Array, axis: int, lengths: Sequence[int]) -> list[Array]:
    before, starts = (slice(None),) * (axis % array.ndim), accumulate(lengths[:-1], initial=0)
    return [array[(*before, slice(*ends))] for ends in pairwise([*starts, None])]


def split(array: Array, placement: Placement, size: int) -> list[Array]:
    if isinstance(placement, Shard):
        return _shards(array, placement.dim, chunk_sizes(array.shape[placement.dim], size))
    if isinstance(placement, Partial) and size > 1:
        return _laid_out_as(array, _terms(storage_of(array)[0], size, is_average(placement)))
    return [array] * size


def split_cotangent(array: Array, placement: Placement, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """For an output whose shares had these `shapes`."""
    if isinstance(placement, Shard):
        return _shards(array, placement.dim, [shape[placement.dim] for shape in shapes])
    if is_average(placement):
        part = round_to(widen(storage_of(array)[0]) / len(shapes), dtype_of(array))
        return _laid_out_as(array, [part] * len(shapes))
    return [array] * len(shapes)


def _laid_out_as(array: Array, storages: Sequence[Array]) -> list[Array]:
    """Each of `storages` stands in for the array's own flat buffer, gaps and all."""
    _, strides, offset = storage_of(array)
    return [view_into(storage, array.shape, strides, offset) for storage in storages]


def _shards(array: Array, axis: int, lengths: Sequence[int]) -> list[Array]:
    """Each is laid out as the whole is: dense, dense with its axes in another order, or a view with gaps."""
    shards = cut(array, axis, lengths)
    if is_plain(array) and array.ndim == np.squeeze(array).ndim:
        return [shard.copy() for shard in shards]
    order = np.argsort(np.negative(array.strides), kind="stable")
    if storage_of(array)[2] or not array.transpose(order).flags.c_contiguous:
        return shards
    ordered = (shard.transpose(order) for shard in shards)
    return [shard.flatten().reshape(shard.shape).transpose(np.argsort(order)) for shard in ordered]


def _terms(array: Array, size: int, average: bool) -> list[Array]:
    """Unequal terms of both signs, whose sum or mean is exactly the array."""
    dtype, whole = dtype_of(array), widen(array)
    generator = np.random.default_rng(0)
    owner = generator.integers(size, size=array.shape)
    moved = np.zeros_like(whole)
    if dtype.inexact:
        # Within a factor of two of the value, so that the difference is exact.
        factors = generator.uniform(1.0 if average else 0.5, 1.25, array.shape)
        with np.errstate(invalid="ignore"):
            moved = widen(round_to(whole * factors, dtype)) - whole
        moved = np.where(np.isfinite(moved), moved, 0)
    terms = []
    for rank in range(size):
        base = whole if average else np.where(owner == rank, whole, 0)
        term = base + np.where(owner == rank, moved, 0) - np.where((owner + 1) % size == rank, moved, 0)
        terms.append(round_to(term, dtype))
    return terms


def join(name: str, parts: Sequence[Array], placement: Placement, replica: int) -> Array:
    """The whole tensor. Of replicas it is that of the rank `replica`."""
    if isinstance(placement, Shard):
        for part in parts:
            require_fit(f"a rank's share of {name}", part.shape, placement, 1, uneven=True)
    if len({(part.dtype, _common_shape(part, placement)) for part in parts}) > 1:
        forms = [f"{part.dtype} of shape {part.shape}" for part in parts]
        found = ", ".join(f"{form} on rank {rank}" for rank, form in enumerate(forms))
        raise SharesDiffer(f"{describe(placement)} does not fit {name}, which is {found}")
    if isinstance(placement, Shard):
        return np.concatenate(parts, placement.dim)
    if isinstance(placement, Partial):
        total = np.sum([widen(part) for part in parts], axis=0)
        return round_to(total / len(parts) if is_average(placement) else total, dtype_of(parts[0]))
    return parts[replica].copy()


class SharesDiffer(UsageError):
    """The ranks' tensors have shapes or dtypes that make no whole."""


def _common_shape(part: Array, placement: Placement) -> tuple[int, ...]:
    own = placement.dim % part.ndim if isinstance(placement, Shard) else None
    return tuple(-1 if axis == own else length for axis, length in enumerate(part.shape))


def apart(first: Array, second: Array) -> str | None:
    """The largest difference in words, if the two do not share half of their digits."""
    a, b = widen(first), widen(second)
    # A float64 result may have been through float32.
    roundoff = max(dtype_of(first).roundoff, FLOAT32_ROUNDOFF) if dtype_of(first).inexact else 0.0
    room = np.sqrt(roundoff) * max(magnitudes(side * 1.0).max(initial=0) for side in (a, b))
    differs = ~np.isclose(a, b, rtol=0, atol=room, equal_nan=True)
    if not differs.any():
        return None
    gaps = np.where(differs, np.nan_to_num(np.abs(a * 1.0 - b), nan=np.inf), 0)
    index = np.unravel_index(np.argmax(gaps), a.shape)
    return f"{a[index]:.4g} and {b[index]:.4g}" + (f" at {list(map(int, index))}" if index else "")
