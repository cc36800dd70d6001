"""Sampling an image at a grid of points, and making such a grid from an affine map."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._windows import flatten_last, scatter_add, spatial_shape, unflatten_last

# The slope of the bicubic kernel at a distance of one pixel.
_A = -0.75


class _Stencil(NamedTuple):
    """What each point reads along one axis, as [batch, tap, point]."""

    pixels: Array
    weights: Array
    # The weights' derivatives in the grid's coordinate.
    slopes: Array


def _rows(*rows: Any, like: Array) -> Array:
    stacked = np.zeros_like(like, shape=(len(like), len(rows), like.shape[1]))
    for index, row in enumerate(rows):
        stacked[:, index] = row
    return stacked


def _unpadded_stencil(position: Array, mode: str) -> _Stencil:
    plain = np.asarray(position)
    if mode == "nearest":
        return _Stencil(np.rint(plain)[:, None], _rows(1, like=position), _rows(0, like=position))
    left = np.floor(plain)
    t = position - left
    s = 1 - t
    if mode == "bilinear":
        return _Stencil(left[:, None] + np.c_[0:2], _rows(s, t, like=t), _rows(-1, 1, like=t))
    # The four weights mirror each other under t -> 1 - t.
    near, far = _rows(t, s, like=t), _rows(s, t, like=t)
    inner, inner_slope = far * (1 + near - (_A + 2) * near**2), near * (3 * (_A + 2) * near - 2 * (_A + 3))
    outer, outer_slope = _A * near * far**2, _A * far * (far - 2 * near)
    weights = _rows(outer[:, 0], inner[:, 0], inner[:, 1], outer[:, 1], like=t)
    slopes = _rows(outer_slope[:, 0], inner_slope[:, 0], -inner_slope[:, 1], -outer_slope[:, 1], like=t)
    return _Stencil(left[:, None] + np.c_[-1:3], weights, slopes)


def _stencil(coordinate: Array, size: int, mode: str, padding_mode: str, align_corners: bool) -> _Stencil:
    half_extent = (size - 1 if align_corners else size) / 2
    pixels, weights, slopes = _unpadded_stencil(coordinate * half_extent + (size - 1) / 2, mode)
    if padding_mode == "zeros":
        outside = (pixels < 0) | (pixels >= size)
        weights[outside] = slopes[outside] = 0
    elif padding_mode == "reflection":
        # The mirror stands on the outermost pixel's centre if corners are aligned, and else on its edge.
        period = max(4 * half_extent, 1)
        pixels = pixels % period
        pixels = np.minimum(pixels, period - pixels - (not align_corners))
    return _Stencil(np.fmin(np.fmax(pixels, 0), size - 1).astype(np.int64), weights, slopes * half_extent)


def _stencils(
    x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool | None
) -> list[_Stencil]:
    """One for each spatial axis of x. The grid lists its coordinates the other way round, width first."""
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"there is no mode {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no padding_mode {padding_mode!r}")
    return [
        _stencil(flatten_last(grid[..., -1 - axis], rank), size, mode, padding_mode, bool(align_corners))
        for axis, size in enumerate(spatial_shape(x, rank))
    ]


def _crossed(parts: Sequence[Array], combine: np.ufunc) -> Array:
    """Every combination of one tap from each axis, as [batch, 1, tap, point]."""

    def cross(outer: Array, inner: Array) -> Array:
        batch, taps, points = outer.shape
        return combine(outer[:, :, None], inner[:, None]).reshape(batch, taps * inner.shape[1], points)

    return functools.reduce(cross, parts)[:, None]


def _positions(x: Array, stencils: Sequence[_Stencil]) -> Array:
    offsets = [stencil.pixels * math.prod(x.shape[axis + 3 :]) for axis, stencil in enumerate(stencils)]
    return _crossed(offsets, np.add)


def _read(x: Array, positions: Array) -> Array:
    return np.take_along_axis(flatten_last(x, x.ndim - 2)[..., None], positions, 2)


@op
def grid_sample(
    x: Array,
    grid: Array,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    stencils = _stencils(x, grid, mode, padding_mode, align_corners)
    weights = _crossed([stencil.weights for stencil in stencils], np.multiply)
    return unflatten_last((_read(x, _positions(x, stencils)) * weights).sum(2), grid.shape[1:-1])


@grid_sample.vjp
def _(g: Array, y: Array, x: Array, grid: Array, **options: Any) -> tuple[Array, Array]:
    stencils = _stencils(x, grid, **options)
    positions, weights = _positions(x, stencils), [stencil.weights for stencil in stencils]
    g = flatten_last(g, len(stencils))[:, :, None]
    shares = flatten_last(g * _crossed(weights, np.multiply), 2)
    to_x = scatter_add(shares, flatten_last(positions, 2), math.prod(x.shape[2:])).reshape(x.shape)
    to_weights = (g * _read(x, positions)).sum(1, keepdims=True)
    to_grid = np.zeros_like(grid)
    for axis, stencil in enumerate(stencils):
        slopes = _crossed([*weights[:axis], stencil.slopes, *weights[axis + 1 :]], np.multiply)
        to_grid[..., -1 - axis] = (to_weights * slopes).sum(2).reshape(grid.shape[:-1])
    return to_x, to_grid


def _pixel_centres(size: Sequence[int], align_corners: bool | None) -> Array:
    """A row (x, y, 1) or (x, y, z, 1) for each pixel, with the image between -1 and 1."""
    axes = [(2 * np.arange(n) + 1 - n) / max(n - 1 if align_corners else n, 1) for n in size[2:]]
    coordinates = [grid.ravel() for grid in reversed(np.meshgrid(*axes, indexing="ij"))]
    return np.stack([*coordinates, np.ones(math.prod(size[2:]))], -1)


@op
def affine_grid(theta: Array, *, size: Sequence[int], align_corners: bool | None = None) -> Array:
    rank = len(size) - 2
    if rank not in (2, 3) or min(size) < 1 or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(f"theta of shape {theta.shape} does not map an image of size {size}")
    return (_pixel_centres(size, align_corners) @ theta.mT).reshape(size[0], *size[2:], rank)


@affine_grid.vjp
def _(g: Array, y: Array, theta: Array, *, size: Sequence[int], align_corners: bool | None) -> Array:
    return g.reshape(len(g), -1, g.shape[-1]).mT @ _pixel_centres(size, align_corners)
