"""Resizing an image: each output is a weighted sum of a few inputs, along one axis after another."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._windows import (
    OUTSIDE,
    Sizes,
    adaptive_taps,
    each_axis,
    flatten_last,
    scatter_add,
    sizes,
    spatial_shape,
)

# The positions that each output reads and their weights, both as [tap, output].
Stencil = tuple[Array, Array]

_RANK_OF_SMOOTH_MODE = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_BLOCKY_MODES = ("nearest", "nearest-exact", "area")


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Array, a: float) -> Array:
    """Keys' kernel, whose slope at a distance of 1 is `a`."""
    d = np.minimum(distance, 2)
    return (d - 1) * np.where(d < 1, (a + 2) * d * d - d - 1, a * (d - 2) ** 2)


def _blocky_stencil(size: int, count: int, factor: float | None, mode: str) -> Stencil:
    if mode == "area":
        taps = adaptive_taps(size, count)
        inside = taps != OUTSIDE
        return np.where(inside, taps, taps[0]), inside / inside.sum(0)
    places = np.arange(count)[None] + (0.5 if mode == "nearest-exact" else 0)
    sources = places / factor if factor else places * size / count
    return np.minimum(sources.astype(np.int64), size - 1), np.ones((1, count))


def _smooth_stencil(
    size: int, count: int, factor: float | None, cubic: bool, align_corners: bool, antialias: bool
) -> Stencil:
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0
        centres = step * np.arange(count)
    else:
        step = 1 / factor if factor else size / count
        centres = step * (np.arange(count) + 0.5) - 0.5
    # Against aliasing, the kernel is stretched to the width of an output pixel.
    stretch = max(step, 1) if antialias else 1
    reach = (2 if cubic else 1) * stretch
    taps = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))[:, None]
    distances = abs(taps - centres) / stretch
    weights = _cubic(distances, -0.5 if antialias else -0.75) if cubic else _triangle(distances)
    if antialias:
        # As in Pillow, taps beyond the edge are dropped. Otherwise they repeat it.
        weights = weights * ((taps >= 0) & (taps < size))
        weights = weights / weights.sum(0)
    return taps.clip(0, size - 1), weights


@functools.lru_cache(maxsize=8)
def _stencil(
    size: int, count: int, factor: float | None, mode: str, align_corners: bool, antialias: bool
) -> Stencil:
    if mode in _BLOCKY_MODES:
        return _blocky_stencil(size, count, factor, mode)
    return _smooth_stencil(size, count, factor, mode == "bicubic", align_corners, antialias)


def _check_mode(rank: int, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if rank not in (1, 2, 3) or (mode not in _BLOCKY_MODES and _RANK_OF_SMOOTH_MODE.get(mode) != rank):
        raise ValueError(f"there is no mode {mode!r} for {rank} spatial dimensions")
    if mode in _BLOCKY_MODES and align_corners is not None:
        raise ValueError(f"mode {mode!r} takes no align_corners")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"mode {mode!r} takes no antialias")


def _stencils(
    x: Array,
    size: Sizes | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> list[Stencil]:
    """One for each spatial axis."""
    rank = x.ndim - 2
    _check_mode(rank, mode, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise ValueError("exactly one of size and scale_factor must be given")
    if recompute_scale_factor and size is not None:
        raise ValueError("recompute_scale_factor needs a scale_factor")
    source, factors = spatial_shape(x, rank), each_axis(scale_factor, rank, "scale_factor")
    if size is None:
        size = [math.floor(length * factor) for length, factor in zip(source, factors)]
    stencils = [
        _stencil(
            length, count, None if recompute_scale_factor else factor, mode, bool(align_corners), antialias
        )
        for length, count, factor in zip(source, sizes(size, rank, "the output's size"), factors)
    ]
    # A kernel rounds its source coordinates, which moves the weights. While a bound is derived, `x` can too.
    if mode in _BLOCKY_MODES or not hasattr(x, "blurred"):
        return stencils
    return [(taps, x.blurred(weights, length)) for (taps, weights), length in zip(stencils, source)]


@op
def interpolate(
    x: Array,
    *,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    stencils = _stencils(x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    for axis, (taps, weights) in enumerate(stencils, start=2):
        read = x.swapaxes(axis, -1).take(taps, -1)
        x = (read[..., 0, :] if len(taps) == 1 else (read * weights).sum(-2)).swapaxes(axis, -1)
    return x


@interpolate.vjp
def _(g: Array, y: Array, x: Array, **options: Any) -> Array:
    for axis, (taps, weights) in enumerate(_stencils(x, **options), start=2):
        shares = flatten_last(g.swapaxes(axis, -1)[..., None, :] * weights, 2)
        g = scatter_add(shares, taps.ravel(), x.shape[axis]).swapaxes(axis, -1)
    return g
