"""Convolutions, pooling, resampling and grids."""

from typing import Any

import numpy as np
from paddle.nn import functional

from harness.backends.paddle_ops._adapting import Binding, Tensor, batched, refuse_if, renamed, unsupported_if


def _average_pool(function: Binding) -> Binding:
    def binding(x: Tensor, *, count_include_pad: bool = True, **options: Any) -> Tensor:
        return function(x, exclusive=not count_include_pad, **options)

    return binding


def _max_pool(function: Binding) -> Binding:
    def binding(x: Tensor, *, return_indices: bool = False, dilation: Any = 1, **options: Any) -> Any:
        unsupported_if(bool(np.any(np.not_equal(dilation, 1))), "a dilation")
        if not return_indices:
            return function(x, **options)
        pooled, indices = function(x, return_mask=True, **options)
        return pooled, indices.astype("int64")

    return binding


def _convolution(function: Binding) -> Binding:
    def binding(*tensors: Tensor, stride: Any = 1, padding: Any = 0, **options: Any) -> Tensor:
        refuse_if(padding == "same" and np.max(stride) > 1, '"same" padding with a stride')
        return function(*tensors, stride=stride, padding=padding, **options)

    return binding


def _transposed_convolution(function: Binding) -> Binding:
    def binding(*tensors: Tensor, stride: Any = 1, output_padding: Any = 0, **options: Any) -> Tensor:
        beyond_stride = np.greater_equal(output_padding, stride) & np.less(
            output_padding, options.get("dilation", 1)
        )
        unsupported_if(bool(beyond_stride.any()), "an output padding as large as the stride")
        return function(*tensors, stride=stride, output_padding=output_padding, **options)

    return binding


def _of_rank(axes: int) -> dict[str, Binding]:
    def native(name: str) -> Binding:
        return getattr(functional, name.format(axes))

    bindings = {
        "adaptive_avg_pool": native("adaptive_avg_pool{}d"),
        "adaptive_max_pool": _max_pool(native("adaptive_max_pool{}d")),
        "avg_pool": _average_pool(native("avg_pool{}d")),
        "conv": _convolution(native("conv{}d")),
        "conv_transpose": _transposed_convolution(native("conv{}d_transpose")),
        "max_pool": _max_pool(native("max_pool{}d")),
    }
    return {f"{name}{axes}d": batched(binding, axes + 2) for name, binding in bindings.items()}


def _unaligned_by_default(function: Binding) -> Binding:
    def binding(*args: Tensor, align_corners: bool | None = None, **options: Any) -> Tensor:
        return function(*args, align_corners=bool(align_corners), **options)

    return binding


def grid_sample(x: Tensor, grid: Tensor, *, mode: str = "bilinear", **options: Any) -> Tensor:
    unsupported_if(mode == "bicubic", "bicubic mode")
    return functional.grid_sample(x, grid, mode, **options)


def interpolate(x: Tensor, *, size: Any = None, mode: str = "nearest", **options: Any) -> Tensor:
    unsupported_if(mode == "nearest" and x.ndim == 3, "nearest mode with one spatial axis")
    unsupported_if(mode == "area" and size is None, "area mode with a scale factor")
    unsupported_if(mode == "nearest-exact", "nearest-exact mode")
    return functional.interpolate(
        x, [size] * (x.ndim - 2) if isinstance(size, int) else size, mode=mode, **options
    )


_PLURALS = {name: f"{name}s" for name in ("output_size", "kernel_size", "stride", "padding", "dilation")}

OPS = {
    **_of_rank(1),
    **_of_rank(2),
    **_of_rank(3),
    "affine_grid": _unaligned_by_default(renamed(functional.affine_grid, size="out_shape")),
    "fold": batched(renamed(functional.fold, **_PLURALS), 3),
    "grid_sample": _unaligned_by_default(grid_sample),
    "interpolate": _unaligned_by_default(interpolate),
    "lp_pool2d": batched(functional.lp_pool2d, 4),
    "unfold": batched(renamed(functional.unfold, **_PLURALS), 4),
}
