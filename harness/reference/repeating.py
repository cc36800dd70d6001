"""Ops that copy an element to several places, so that its gradient is a sum."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch
from harness.reference._indexing import axis_of, fill_value, movement, on_axis, written
from harness.reference._moving import moves


@movement
def broadcast_to(x: Array, *, size: Sequence[int]) -> Array:
    """A size of -1 keeps the axis as it is."""
    shape = [x.shape[axis] if wanted == -1 else wanted for axis, wanted in enumerate(size, -len(size))]
    return np.broadcast_to(x, shape, subok=True)


@broadcast_to.vjp
def _(g: Array, y: Array, x: Array, *, size: Sequence[int]) -> Array:
    return g


@movement
def tile(x: Array, *, dims: Sequence[int]) -> Array:
    if min(dims, default=0) < 0:
        raise ValueError(f"dims {dims} has a negative count")
    return np.tile(x, dims)


@tile.vjp
def _(g: Array, y: Array, x: Array, *, dims: Sequence[int]) -> Array:
    counts, sizes = ((1,) * (g.ndim - len(sizes)) + tuple(sizes) for sizes in (dims, x.shape))
    tiles = g.reshape([size for pair in zip(counts, sizes) for size in pair])
    return tiles.sum(tuple(range(0, tiles.ndim, 2))).reshape(x.shape)


@in_pytorch("input, repeats, dim, output_size=...")
@moves("x")
def repeat_interleave(x: Array, *, repeats: Any, dim: int | None = None) -> Array:
    return np.repeat(x, repeats, dim)


@moves("x")
def unfold_copy(x: Array, *, dimension: int, size: int, step: int) -> Array:
    """Tensor.unfold: windows along one axis, with their contents on a new last axis."""
    axis = axis_of(x, dimension)
    return np.moveaxis(x.take(_windows(x.shape[axis], size, step), axis), axis + 1, -1)


@moves("x", fill="value")
def pad(x: Array, *, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Array:
    """`pad` has the widths before and after each axis, last axis first. A negative width crops."""
    if value and mode != "constant":
        raise ValueError(f"mode {mode!r} takes no value")
    for axis, sources in _pad_sources(x.shape, pad, mode):
        inside = sources >= 0
        shape = (*x.shape[:axis], len(sources), *x.shape[axis + 1 :])
        blank = np.full_like(x, fill_value(value or 0, x), shape=shape)
        x = written(blank, on_axis(axis, inside), x.take(sources[inside], axis))
    return x


def _windows(length: int, size: int, step: int) -> Array:
    if step < 1 or not 0 <= size <= length:
        raise ValueError(f"an axis of size {length} has no windows of size {size} at steps of {step}")
    return np.arange(0, length - size + 1, step)[:, None] + np.arange(size)


def _pad_sources(shape: tuple[int, ...], pad: Sequence[int], mode: str) -> list[tuple[int, Array]]:
    """Each padded axis, and the position that each output along it is read from; -1 for the constant."""
    count, rank = len(pad) // 2, len(shape)
    if len(pad) % 2 or count > rank:
        raise ValueError(f"pad {pad} is not a pair of widths for each of the last axes of shape {shape}")
    if mode != "constant" and not (1 <= count <= 3 and rank - count in (1, 2) and all(shape[-count - 1 :])):
        raise ValueError(f"mode {mode!r} pads the 1 to 3 axes that follow the channels, not {pad} of {shape}")
    widths = zip(reversed(range(rank)), pad[::2], pad[1::2])
    return [(axis, _sources(shape[axis], before, after, mode)) for axis, before, after in widths]


def _sources(size: int, before: int, after: int, mode: str) -> Array:
    places, widest = np.arange(-before, size + after), max(before, after)
    kept = size + min(before, 0) + min(after, 0)
    if mode == "constant" and kept >= 0:
        return np.where((places >= 0) & (places < size), places, -1)
    if mode == "replicate" and kept > 0:
        return places.clip(0, size - 1)
    if mode == "reflect" and kept > 0 and widest < size:
        return size - 1 - abs(size - 1 - abs(places))
    if mode == "circular" and kept > 0 and widest <= kept:
        cropped = max(-before, 0)
        return cropped + (places - cropped) % kept
    raise ValueError(f"mode {mode!r} cannot pad an axis of size {size} by {before} and {after}")
