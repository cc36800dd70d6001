"""Joining tensors, and cutting them apart."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.model.dtypes import Array
from harness.model.op import in_pytorch
from harness.reference._indexing import on_axis
from harness.reference._moving import moves

Pieces = tuple[Array, ...]


@moves("tensors")
def cat(tensors: Sequence[Array], *, dim: int = 0) -> Array:
    return np.concatenate(tensors, dim)


@moves("tensors")
def stack(tensors: Sequence[Array], *, dim: int = 0) -> Array:
    return np.stack(tensors, dim)


@in_pytorch("tensor:x, split_size_or_sections, dim")
@moves("x")
def split(x: Array, *, split_size_or_sections: int | Sequence[int], dim: int = 0) -> Pieces:
    length, sizes = x.shape[dim], split_size_or_sections
    if isinstance(sizes, int):
        if sizes < (1 if length else 0):
            raise ValueError(f"cannot split {length} elements into pieces of {sizes}")
        return tuple(np.split(x, range(sizes, length, sizes or 1), dim))
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"sections {sizes} do not make up an axis of size {length}")
    return tuple(np.split(x, np.cumsum(sizes)[:-1], dim))


@moves("x")
def chunk(x: Array, *, chunks: int, dim: int = 0) -> Pieces:
    """Pieces of the size rounded up, so there may be fewer than `chunks`."""
    if chunks < 1:
        raise ValueError(f"chunks must be positive, not {chunks}")
    size = -(-x.shape[dim] // chunks)
    return split(x, split_size_or_sections=size or [0] * chunks, dim=dim)


@moves("x")
def unbind(x: Array, *, dim: int = 0) -> Pieces:
    pieces = np.moveaxis(x, dim, 0)
    return tuple(pieces[position, ...] for position in range(len(pieces)))


@moves("x")
def narrow(x: Array, *, dim: int, start: int, length: int) -> Array:
    return x[_window(x, dim, start, length)]


def _window(x: Array, dim: int, start: int, length: int) -> tuple[slice, ...]:
    axis = normalize_axis_index(dim, x.ndim)
    first = start + x.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"{length} elements from {start} do not fit an axis of size {x.shape[axis]}")
    return on_axis(axis, slice(first, first + length))
