"""Max, average and power pooling over sliding and adaptive windows, in 1 to 3 dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import Op, op
from harness.reference._windows import (
    OUTSIDE,
    Sizes,
    Windows,
    adaptive,
    each_axis,
    flatten_last,
    scatter_add,
    sizes,
    sliding,
    spatial_shape,
    unflatten_last,
    window_counts,
)

# None keeps the size of that axis.
OutputSize = int | Sequence[int | None]
# With `return_indices`, the maxima and their positions in the flattened spatial axes.
Maxima = Array | tuple[Array, Array]


def _sliding_windows(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Windows:
    source, kernel = spatial_shape(x, rank), sizes(kernel_size, rank, "kernel_size")
    stride = kernel if stride is None else sizes(stride, rank, "stride")
    padding, dilation = sizes(padding, rank, "padding", least=0), sizes(dilation, rank, "dilation")
    if any(2 * pad > width for pad, width in zip(padding, kernel)):
        raise ValueError(f"padding {padding} is more than half of the kernel {kernel}")
    counts = window_counts(source, kernel, stride, padding, dilation, ceil_mode)
    return sliding(source, counts, kernel, stride, padding, dilation)


def _adaptive_windows(rank: int, x: Array, output_size: OutputSize) -> Windows:
    source = spatial_shape(x, rank)
    wanted = each_axis(output_size, rank, "output_size")
    counts = [size if count is None else count for size, count in zip(source, wanted)]
    return adaptive(source, sizes(counts, rank, "output_size"))


def _first_maxima(x: Array, windows: Windows) -> Array:
    """The position of each window's first maximum, as [..., window]."""
    inside, columns = windows.taps != OUTSIDE, np.arange(windows.taps.shape[1])
    if not inside.any(0).all():
        raise ValueError("a window holds nothing but padding, so it has no maximum")
    # Padding stands in for the window's first element, so it cannot win even against -inf.
    taps = np.where(inside, windows.taps, windows.taps[inside.argmax(0), columns])
    return taps[np.asarray(flatten_last(x, len(windows.source))).take(taps, -1).argmax(-2), columns]


def _read(x: Array, positions: Array, windows: Windows) -> Array:
    picked = np.take_along_axis(flatten_last(x, len(windows.source)), positions, -1)
    return unflatten_last(picked, windows.counts)


def _maxima(x: Array, windows: Windows, return_indices: bool) -> Maxima:
    positions = _first_maxima(x, windows)
    y = _read(x, positions, windows)
    return (y, positions.reshape(y.shape)) if return_indices else y


def _route(g: Array, positions: Array, windows: Windows) -> Array:
    totals = scatter_add(flatten_last(g, len(windows.counts)), positions, math.prod(windows.source))
    return unflatten_last(totals, windows.source)


def _with_maximum_rules(pool: Op, rank: int, windows_of: Callable[..., Windows]) -> Op:
    """Any of a window's tied maxima may be named in the indices, and the gradient then goes to that one."""

    @pool.properties
    def _(actual: Any, x: Array, *, return_indices: bool, **options: Any) -> None:
        if not return_indices:
            return
        windows = windows_of(rank, x, **options)
        largest = _read(x, _first_maxima(x, windows), windows)
        if actual[1].shape != largest.shape:
            raise AssertionError(f"the indices have shape {actual[1].shape}, not {largest.shape}")
        positions = flatten_last(actual[1], rank)
        in_window = (positions[..., None, :] == windows.taps).any(-2) & (positions != OUTSIDE)
        _demand(in_window.reshape(largest.shape), actual[1], "lies outside its window")
        named = _read(x, positions, windows)
        _demand((named == largest) | np.isnan(named), actual[1], "is not at its window's maximum")

    @pool.follow
    def _(actual: Any, x: Array, *, return_indices: bool, **options: Any) -> Maxima:
        windows = windows_of(rank, x, **options)
        if not return_indices:
            return _maxima(x, windows, return_indices)
        return _read(x, flatten_last(actual[1], rank), windows), actual[1].astype(np.int64)

    @pool.vjp
    def _(g: Any, y: Any, x: Array, *, return_indices: bool, **options: Any) -> Array:
        windows = windows_of(rank, x, **options)
        if return_indices:
            return _route(g[0], flatten_last(y[1], rank), windows)
        return _route(g, _first_maxima(x, windows), windows)

    return pool


def _demand(holds: Array, indices: Array, complaint: str) -> None:
    if not holds.all():
        first = np.argwhere(~holds)[0].tolist()
        raise AssertionError(f"the index {indices[tuple(first)]} at {first} {complaint}")


def _max_pool(rank: int) -> Op:
    @op(name=f"max_pool{rank}d", exact=True)
    def max_pool(
        x: Array,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Maxima:
        windows = _sliding_windows(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
        return _maxima(x, windows, return_indices)

    return _with_maximum_rules(max_pool, rank, _sliding_windows)


def _adaptive_max_pool(rank: int) -> Op:
    @op(name=f"adaptive_max_pool{rank}d", exact=True)
    def adaptive_max_pool(x: Array, *, output_size: OutputSize, return_indices: bool = False) -> Maxima:
        return _maxima(x, _adaptive_windows(rank, x, output_size), return_indices)

    return _with_maximum_rules(adaptive_max_pool, rank, _adaptive_windows)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))


def _sums(x: Array, windows: Windows) -> Array:
    return unflatten_last(windows.gather(x).sum(-2), windows.counts)


def _shares(g: Array, windows: Windows) -> Array:
    """The transpose of `_sums`."""
    return windows.scatter(flatten_last(g, len(windows.counts))[..., None, :].repeat(len(windows.taps), -2))


def _populations(windows: Windows) -> Array:
    return (windows.taps != OUTSIDE).sum(0).reshape(windows.counts)


def _averaging(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> tuple[Windows, Array | int]:
    """The windows, and what the sum of each is divided by."""
    windows = _sliding_windows(rank, x, kernel_size, stride, padding, 1, ceil_mode)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be zero")
    if divisor_override is not None:
        return windows, divisor_override
    if not count_include_pad:
        return windows, _populations(windows)
    # The padding counts, but not what a window of ceil_mode overhangs beyond it.
    geometry = (each_axis(value, rank, "") for value in (kernel_size, stride or kernel_size, padding))
    widths = [
        np.minimum(width, size + 2 * pad - step * np.arange(count))
        for size, count, width, step, pad in zip(windows.source, windows.counts, *geometry)
    ]
    return windows, functools.reduce(np.multiply.outer, widths)


def _average(x: Array, windows: Windows, divisors: Array | int) -> Array:
    return _sums(x, windows) / divisors


def _average_vjp(rank: int, g: Array, y: Array, x: Array, **options: Any) -> Array:
    windows, divisors = _averaging(rank, x, **options)
    return _shares(g / divisors, windows)


@op
def avg_pool1d(
    x: Array,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    return _average(x, *_averaging(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad))


avg_pool1d.vjp(functools.partial(_average_vjp, 1))


def _avg_pool(rank: int) -> Op:
    @op(name=f"avg_pool{rank}d")
    def avg_pool(
        x: Array,
        *,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Array:
        options = (kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
        return _average(x, *_averaging(rank, x, *options))

    avg_pool.vjp(functools.partial(_average_vjp, rank))
    return avg_pool


def _adaptive_avg_pool(rank: int) -> Op:
    @op(name=f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(x: Array, *, output_size: OutputSize) -> Array:
        windows = _adaptive_windows(rank, x, output_size)
        return _average(x, windows, _populations(windows))

    @adaptive_avg_pool.vjp
    def _(g: Array, y: Array, x: Array, *, output_size: OutputSize) -> Array:
        windows = _adaptive_windows(rank, x, output_size)
        return _shares(g / _populations(windows), windows)

    return adaptive_avg_pool


avg_pool2d, avg_pool3d = map(_avg_pool, (2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))


@op
def lp_pool2d(
    x: Array, *, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Array:
    """The root of each window's sum of powers. As in PyTorch, a finite power keeps the sign of x."""
    windows = _sliding_windows(2, x, kernel_size, stride, ceil_mode=ceil_mode)
    if norm_type <= 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}")
    if norm_type == math.inf:
        return _read(abs(x), _first_maxima(abs(x), windows), windows)
    return _sums(x**norm_type, windows) ** (1 / norm_type)


@lp_pool2d.vjp
def _(g: Array, y: Array, x: Array, *, norm_type: float, **options: Any) -> Array:
    windows = _sliding_windows(2, x, **options)
    if norm_type == math.inf:
        return np.sign(x) * _route(g, _first_maxima(abs(x), windows), windows)
    # A window of zeros is a kink of the norm, and zero is a subgradient there.
    roots = y.copy()
    roots[y == 0] = 1
    return x ** (norm_type - 1) * _shares(g / roots ** (norm_type - 1), windows)
