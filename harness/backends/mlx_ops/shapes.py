"""Reshaping, joining, repeating, padding and diagonals."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from harness.backends.array_ops.arguments import Bindings, Sizes, Tensor, require
from harness.backends.array_ops.movement import (
    broadcast_to,
    chunk,
    pad_widths,
    pixel_shuffle,
    pixel_unshuffle,
    roll,
)
from harness.backends.mlx_ops._arguments import axis_of, lacking, number


def squeeze(x: Tensor, *, dim: Sizes | None = None) -> Tensor:
    if dim is None:
        return mx.squeeze(x)
    return mx.squeeze(x, [axis for axis in np.atleast_1d(dim).tolist() if x.shape[axis] == 1])


def flatten(x: Tensor, *, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    # MLX clips an axis that is out of range.
    first, last = (axis_of(mx.atleast_1d(x), axis) for axis in (start_dim, end_dim))
    return mx.flatten(x, first, last)


def flip(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return mx.flip(x, normalize_axis_tuple(dims, x.ndim))


def split(x: Tensor, *, split_size_or_sections: Sizes, dim: int = 0) -> Sequence[Tensor]:
    sizes, length = split_size_or_sections, x.shape[dim]
    if isinstance(sizes, int):
        require(sizes > 0 or sizes == length, f"cannot split into pieces of {sizes}")
        return mx.split(x, list(range(sizes, length, sizes or 1)), dim)
    require(sum(sizes) == length and min(sizes) >= 0, f"the sizes {sizes} do not add up to {length}")
    return mx.split(x, list(itertools.accumulate(sizes))[:-1], dim)


def narrow(x: Tensor, *, dim: int, start: int, length: int) -> Tensor:
    first = start + x.shape[dim] if start < 0 else start
    require(0 <= first <= first + length <= x.shape[dim], "the window does not lie within the axis")
    return x[(*[slice(None)] * axis_of(x, dim), slice(first, first + length))]


def repeat_interleave(x: Tensor, *, repeats: Any, dim: int | None = None) -> Tensor:
    lacking(not isinstance(repeats, int), "repeat with a count for each element")
    return mx.repeat(x, repeats, dim)


def pad(x: Tensor, *, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    lacking(mode == "circular", "circular padding")
    lacking(min(pad, default=0) < 0, "negative padding")
    widths = pad_widths(x, pad, mode, value)
    if mode == "constant":
        return mx.pad(x, widths, constant_values=number(value or 0, x))
    return mx.pad(x, widths, {"reflect": "reflect", "replicate": "edge"}[mode])


def unfold_copy(x: Tensor, *, dimension: int, size: int, step: int) -> Tensor:
    axis = axis_of(x, dimension)
    require(step > 0 and 0 <= size <= x.shape[axis], f"no window of {size} fits, in steps of {step}")
    strides = [int(np.prod(x.shape[axis + 1 :])) for axis in range(x.ndim)]
    shape = [*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size]
    return mx.as_strided(
        x, shape, [*strides[:axis], step * strides[axis], *strides[axis + 1 :], strides[axis]]
    )


OPS: Bindings = {
    "broadcast_to": partial(broadcast_to, mx),
    "cat": lambda tensors, *, dim=0: mx.concatenate(list(tensors), dim),
    "chunk": partial(chunk, split),
    "diagonal": lambda x, *, offset=0, dim1=-2, dim2=-1: mx.diagonal(x, offset, dim1, dim2),
    "flatten": flatten,
    "flip": flip,
    "narrow": narrow,
    "pad": pad,
    "permute": lambda x, *, dims: mx.transpose(x, dims),
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "repeat_interleave": repeat_interleave,
    "reshape": lambda x, *, shape: mx.reshape(x, shape),
    "roll": partial(roll, mx),
    "split": split,
    "squeeze": squeeze,
    "stack": lambda tensors, *, dim=0: mx.stack(list(tensors), dim),
    "tile": lambda x, *, dims: mx.tile(x, dims),
    "transpose": lambda x, *, dim0, dim1: mx.swapaxes(x, dim0, dim1),
    "tril": lambda x, *, diagonal=0: mx.tril(x, diagonal),
    "triu": lambda x, *, diagonal=0: mx.triu(x, diagonal),
    "unbind": lambda x, *, dim=0: mx.unstack(x, axis=dim),
    "unfold_copy": unfold_copy,
    "unsqueeze": lambda x, *, dim: mx.expand_dims(x, dim),
}
