"""Sliding windows in any number of dimensions, as tables of the positions that they read.

A table of taps has a row for each element of the kernel and a column for each window. Reading through it
(`gather`) and adding back through it (`scatter`) are each other's transposes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.model.dtypes import Array

Sizes = int | Sequence[int]
Shape = tuple[int, ...]

# The tap of a window that lies in the padding.
OUTSIDE = -1


@dataclass(frozen=True)
class Windows:
    # The spatial shape that is read, and the number of windows along each of its axes.
    source: Shape
    counts: Shape
    # Positions in the flattened source.
    taps: Array

    def gather(self, x: Array) -> Array:
        """[..., *source] to [..., kernel element, window], with zeros for the padding."""
        flat = flatten_last(x, len(self.source))
        padded = np.zeros_like(flat, shape=(*flat.shape[:-1], flat.shape[-1] + 1))
        padded[..., :-1] = flat
        return padded.take(self.taps, -1)

    def scatter(self, columns: Array) -> Array:
        """[..., kernel element, window] to [..., *source], adding where windows overlap."""
        size = math.prod(self.source)
        totals = scatter_add(flatten_last(columns, 2), self.taps.ravel() % (size + 1), size + 1)
        return unflatten_last(totals[..., :size], self.source)


def flatten_last(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def unflatten_last(x: Array, shape: Shape) -> Array:
    return x.reshape(*x.shape[:-1], *shape)


def scatter_add(values: Array, positions: Array, size: int) -> Array:
    """Zeros of length `size` in the last axis, with each of `values` added at its position there."""
    leading = values.shape[:-1]
    starts = size * np.arange(math.prod(leading)).reshape(*leading, 1)
    # NumPy's `at` is quick only in one dimension.
    totals = np.zeros_like(values, shape=starts.size * size)
    np.add.at(totals, (starts + positions).ravel(), values.ravel())
    return totals.reshape(*leading, size)


def each_axis(value: Any, rank: int, name: str) -> tuple[Any, ...]:
    """One entry for each spatial axis, from a single one or a sequence."""
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} needs 1 or {rank} entries, not {len(entries)}")
    return entries * (rank // len(entries))


def sizes(value: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    entries = each_axis(value, rank, name)
    if min(entries) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return entries


def spatial_shape(x: Array, rank: int) -> Shape:
    """The last axes of [batch, channels, ...] or [channels, ...]. Only the batch may be empty."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"expected {rank + 1} or {rank + 2} dimensions, not shape {x.shape}")
    if 0 in x.shape[-rank - 1 :]:
        raise ValueError(f"only the batch may be empty, but the shape is {x.shape}")
    return x.shape[-rank:]


def window_counts(
    source: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool = False
) -> Shape:
    counts = []
    for size, width, step, pad, gap in zip(source, kernel, stride, padding, dilation):
        room = size + 2 * pad - gap * (width - 1) - 1
        count = (room + (step - 1) * ceil_mode) // step + 1
        # Rounding up never adds a window that starts beyond the input.
        counts.append(count - (ceil_mode and (count - 1) * step >= size + pad))
    if min(counts) < 1:
        raise ValueError(f"a kernel of {kernel} with dilation {dilation} does not fit the padded {source}")
    return tuple(counts)


@functools.lru_cache(maxsize=8)
def sliding(
    source: Shape, counts: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape
) -> Windows:
    """Evenly spaced windows, the first of which starts `padding` before the source."""
    return _crossed(
        source,
        [
            gap * np.arange(width)[:, None] + step * np.arange(count) - pad
            for count, width, step, pad, gap in zip(counts, kernel, stride, padding, dilation)
        ],
    )


@functools.lru_cache(maxsize=8)
def adaptive(source: Shape, counts: Shape) -> Windows:
    """Window i of n covers every element that the i-th of n equal parts of its axis touches."""
    return _crossed(source, [adaptive_taps(size, count) for size, count in zip(source, counts)])


def adaptive_taps(size: int, count: int) -> Array:
    edges = size * np.arange(count + 1)
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    taps = starts + np.arange((ends - starts).max())[:, None]
    return np.where(taps < ends, taps, OUTSIDE)


def _crossed(source: Shape, taps_by_axis: Sequence[Array]) -> Windows:
    flat = np.zeros((1, 1), np.int64)
    for size, taps in zip(source, taps_by_axis):
        outer, inner = flat[:, None, :, None], taps[None, :, None, :]
        flat = np.where((outer != OUTSIDE) & (inner >= 0) & (inner < size), outer * size + inner, OUTSIDE)
        flat = flat.reshape(len(outer) * len(taps), -1)
    return Windows(source, tuple(taps.shape[1] for taps in taps_by_axis), flat)
