"""Ops that give every element one new place."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.reference._indexing import axis_of, movement
from harness.reference._moving import moves

Dims = int | Sequence[int]


@movement
def reshape(x: Array, *, shape: Sequence[int]) -> Array:
    if min(shape, default=0) < -1:
        raise ValueError(f"shape {shape} has a negative size")
    return x.reshape(shape)


@movement
def flatten(x: Array, *, start_dim: int = 0, end_dim: int = -1) -> Array:
    first, stop = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    if first >= stop:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])


@movement
def squeeze(x: Array, *, dim: Dims | None = None) -> Array:
    """An axis whose size is not 1 is left as it is."""
    axes = range(x.ndim) if dim is None else _distinct_axes(x, dim)
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@movement
def unsqueeze(x: Array, *, dim: int) -> Array:
    return np.expand_dims(x, dim)


@reshape.vjp
@flatten.vjp
@squeeze.vjp
@unsqueeze.vjp
def _(g: Array, y: Array, x: Array, **_: Any) -> Array:
    return g.reshape(x.shape)


@moves("x")
def permute(x: Array, *, dims: Sequence[int]) -> Array:
    return x.transpose(dims)


@moves("x")
def transpose(x: Array, *, dim0: int, dim1: int) -> Array:
    first, second = axis_of(x, dim0), axis_of(x, dim1)
    return x.swapaxes(first, second) if x.ndim else x


@moves("x")
def flip(x: Array, *, dims: Sequence[int]) -> Array:
    return np.flip(np.atleast_1d(x), _distinct_axes(x, dims)).reshape(x.shape)


@moves("x")
def roll(x: Array, *, shifts: Any, dims: Any = None) -> Array:
    if np.size(shifts) != np.size(dims):
        raise ValueError(f"shifts {shifts} and dims {dims} do not pair up")
    return np.roll(x, shifts, dims)


@moves("x")
def pixel_shuffle(x: Array, *, upscale_factor: int) -> Array:
    (*batch, channels, height, width), r = x.shape, upscale_factor
    if r < 1 or channels % r**2:
        raise ValueError(f"{channels} channels do not divide into blocks of {r} x {r}")
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    return np.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, channels // r**2, height * r, width * r)


@moves("x")
def pixel_unshuffle(x: Array, *, downscale_factor: int) -> Array:
    (*batch, channels, height, width), r = x.shape, downscale_factor
    if r < 1 or height % r or width % r:
        raise ValueError(f"a {height} x {width} image does not divide into blocks of {r} x {r}")
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r)
    return np.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch, channels * r**2, height // r, width // r)


def _distinct_axes(x: Array, dims: Dims) -> tuple[int, ...]:
    axes = [axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{dims} names an axis twice")
    return tuple(axes)
