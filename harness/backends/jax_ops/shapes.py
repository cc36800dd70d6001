"""Reshaping, joining, repeating, padding and diagonals."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from harness.backends.array_ops.arguments import Bindings, Sizes, Tensor, require
from harness.backends.array_ops.movement import (
    broadcast_to,
    chunk,
    pad_widths,
    pixel_shuffle,
    pixel_unshuffle,
    roll,
)
from harness.backends.jax_ops._conventions import axes_of, axis_of, concrete, scalar_as_row

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def flatten(x: Tensor, *, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_of(x, start_dim), axis_of(x, end_dim)
    require(first <= last, "start_dim comes after end_dim")
    return lax.collapse(jnp.atleast_1d(x), first, last + 1)


def squeeze(x: Tensor, *, dim: Sizes | None = None) -> Tensor:
    if dim is None:
        return jnp.squeeze(x)
    return jnp.squeeze(x, [axis for axis in axes_of(x, dim) or () if x.shape[axis] == 1])


def split(x: Tensor, *, split_size_or_sections: Sizes, dim: int = 0) -> Sequence[Tensor]:
    sizes = split_size_or_sections
    if isinstance(sizes, int):
        require(sizes > 0 or sizes == x.shape[dim], f"cannot split into pieces of {sizes}")
        return jnp.split(x, list(range(sizes, x.shape[dim], sizes or 1)), dim)
    return lax.split(x, sizes, axis_of(x, dim))


def narrow(x: Tensor, *, dim: int, start: int, length: int) -> Tensor:
    first = start + x.shape[dim] if start < 0 else start
    require(min(first, length) >= 0, "the window starts before the axis, or has a negative length")
    return lax.slice_in_dim(x, first, first + length, axis=dim)


@concrete("repeats")
def repeat_interleave(x: Tensor, *, repeats: Any, dim: int | None = None) -> Tensor:
    return jnp.repeat(x, repeats, dim)


def pad(x: Tensor, *, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    widths = pad_widths(x, pad, mode, value)
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0).astype(x.dtype), [(*pair, 0) for pair in widths])

    def cropped(y: Tensor) -> Tensor:
        return lax.pad(y, jnp.zeros((), y.dtype), [(min(low, 0), min(high, 0), 0) for low, high in widths])

    def grown(y: Tensor) -> Tensor:
        return jnp.pad(y, np.maximum(widths, 0), _PAD_MODES[mode])

    return grown(cropped(x)) if mode == "circular" else cropped(grown(x))


def diag_embed(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    matrices = jnp.vectorize(lambda row: jnp.diag(row, offset), signature="(n)->(m,m)")(x)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


OPS: Bindings = {
    "broadcast_to": partial(broadcast_to, jnp),
    "cat": lambda tensors, *, dim=0: jnp.concatenate(tensors, dim),
    "chunk": partial(chunk, split),
    "diag_embed": diag_embed,
    "diagonal": lambda x, *, offset=0, dim1=-2, dim2=-1: jnp.diagonal(x, offset, dim1, dim2),
    "flatten": flatten,
    "flip": scalar_as_row(lambda x, *, dims: jnp.flip(x, dims)),
    "narrow": narrow,
    "pad": pad,
    "permute": lambda x, *, dims: jnp.transpose(x, dims),
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "repeat_interleave": repeat_interleave,
    "reshape": jnp.reshape,
    "roll": partial(roll, jnp),
    "split": split,
    "squeeze": squeeze,
    "stack": lambda tensors, *, dim=0: jnp.stack(tensors, dim),
    "tile": lambda x, *, dims: jnp.tile(x, dims),
    "transpose": scalar_as_row(lambda x, *, dim0, dim1: jnp.swapaxes(x, dim0, dim1)),
    "tril": lambda x, *, diagonal=0: jnp.tril(x, diagonal),
    "triu": lambda x, *, diagonal=0: jnp.triu(x, diagonal),
    "unbind": lambda x, *, dim=0: jnp.unstack(x, axis=dim),
    "unsqueeze": lambda x, *, dim: jnp.expand_dims(x, dim),
}
