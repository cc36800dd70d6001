"""As `layer_formulas`, for the ATen ops that pad, pool, resample and transform images and signals."""

import math
from functools import partial
from typing import Any

import numpy as np

from harness.auditing.formulas import forward_of, vjp_of
from harness.auditing.layer_formulas import formula
from harness.model.dtypes import Array
from harness.reference._windows import flatten_last, scatter_add

formula("col2im")(lambda self, **options: forward_of("fold", self, **options))
formula("im2col", exact=True)(lambda self, **options: forward_of("unfold", self, **options))


@formula("grid_sampler_2d grid_sampler_3d")
def _(input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Array:
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return forward_of(
        "grid_sample", input, grid, mode=mode, padding_mode=padding, align_corners=align_corners
    )


def _pad(mode: str, self: Array, padding: list[int], grad_output: Array | None = None) -> Array:
    if grad_output is None:
        return forward_of("pad", self, pad=padding, mode=mode)
    return vjp_of("pad", grad_output, self, pad=padding, mode=mode)["x"]


def _avg_pool_backward(rank: int, grad_output: Array, self: Array, **options: Any) -> Array:
    for name in ("kernel_size", "stride", "padding"):
        options[name] = options[name][0] if len(options[name]) == 1 else options[name] or None
    return vjp_of(f"avg_pool{rank}d", grad_output, self, **options)


def _adaptive_avg_pool_backward(rank: int, grad_output: Array, self: Array) -> Array:
    return vjp_of(f"adaptive_avg_pool{rank}d", grad_output, self, output_size=grad_output.shape[-rank:])


def _max_pool_backward(rank: int, grad_output: Array, self: Array, indices: Array, **_: Any) -> Array:
    g, places = flatten_last(grad_output, rank), flatten_last(indices, rank)
    return scatter_add(g, places, math.prod(self.shape[-rank:])).reshape(self.shape)


def _nearest_sources(size: int, count: int, factor: float | None) -> Array:
    """Kernels find them in float32, whatever the tensor's dtype."""
    step = np.float32(1 / factor) if factor else np.float32(size) / np.float32(count)
    sources = np.minimum((np.arange(count, dtype=np.float32) * step).astype(np.int64), size - 1)
    if count in (size, 2 * size) and (sources != np.arange(count) * size // count).any():
        raise ValueError("some kernels ignore the factor at this size")
    return sources


@formula("upsample_nearest1d upsample_nearest2d upsample_nearest3d", exact=True)
def _(self: Array, output_size: list[int], **factors: float | None) -> Array:
    for axis, (count, factor) in enumerate(zip(output_size, _in_order(factors)), start=2):
        self = self.take(_nearest_sources(self.shape[axis], count, factor), axis)
    return self


@formula("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward")
def _(grad_output: Array, output_size: list[int], input_size: list[int], **factors: float | None) -> Array:
    for axis, (size, count, factor) in enumerate(
        zip(input_size[2:], output_size, _in_order(factors)), start=2
    ):
        rows = scatter_add(grad_output.swapaxes(axis, -1), _nearest_sources(size, count, factor), size)
        grad_output = rows.swapaxes(axis, -1)
    return grad_output


def _in_order(factors: dict[str, Any]) -> list[Any]:
    """`scales_d`, `scales_h` and `scales_w`."""
    return [factors[name] for name in sorted(factors)]


def _upsample(mode: str, self: Array, output_size: list[int], align_corners: bool, **factors: Any) -> Array:
    scales = _in_order(factors)
    if self.dtype.kind != "f" or (any(scales) and not all(scales)):
        raise ValueError("the catalogue resizes only floats, and by sizes or by factors")
    if any(scale not in (None, 1) and a == b for scale, a, b in zip(scales, self.shape[2:], output_size)):
        raise ValueError("some kernels ignore the factor at this size")
    target = {"scale_factor": scales} if all(scales) else {"size": output_size}
    result = forward_of("interpolate", self, mode=mode, align_corners=align_corners, **target)
    if list(result.shape[2:]) != list(output_size):
        raise ValueError("the factors give another size")
    return result


for _rank, _mode in enumerate(("linear", "bilinear", "trilinear"), start=1):
    formula(f"upsample_{_mode}{_rank}d")(partial(_upsample, _mode))
    for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
        formula(f"{_name}_pad{_rank}d", exact=True)(partial(_pad, _mode))
        formula(f"{_name}_pad{_rank}d_backward")(partial(_pad, _mode))
for _rank in (2, 3):
    formula(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    formula(f"adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
    formula(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))

# By ATen's `normalization`: no scale, the root of the size, or the size.
_FORWARD_NORMS, _INVERSE_NORMS = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


@formula("fft_r2c")
def _(self: Array, dim: list[int], normalization: int, onesided: bool) -> Array:
    return forward_of("rfftn" if onesided else "fftn", self, dim=dim, norm=_FORWARD_NORMS[normalization])


@formula("fft_c2c")
def _(self: Array, dim: list[int], normalization: int, forward: bool) -> Array:
    name, norms = ("fftn", _FORWARD_NORMS) if forward else ("ifftn", _INVERSE_NORMS)
    return forward_of(name, self, dim=dim, norm=norms[normalization])


@formula("fft_c2r")
def _(self: Array, dim: list[int], normalization: int, last_dim_size: int) -> Array:
    sizes = [-1] * (len(dim) - 1) + [last_dim_size]
    return forward_of("irfftn", self, s=sizes, dim=dim, norm=_INVERSE_NORMS[normalization])
