"""Reshaping, joining, repeating, padding and diagonals."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from harness.backends.jax_ops._conventions import (
    Bindings,
    Sizes,
    Tensor,
    axes_of,
    axis_of,
    concrete,
    require,
    scalar_as_row,
)

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def flatten(x: Tensor, *, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    first, last = axis_of(x, start_dim), axis_of(x, end_dim)
    require(first <= last, "start_dim comes after end_dim")
    return lax.collapse(jnp.atleast_1d(x), first, last + 1)


def squeeze(x: Tensor, *, dim: Sizes | None = None) -> Tensor:
    if dim is None:
        return jnp.squeeze(x)
    return jnp.squeeze(x, [axis for axis in axes_of(x, dim) or () if x.shape[axis] == 1])


def roll(x: Tensor, *, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    require(np.size(shifts) == np.size(dims), "shifts and dims do not pair up")  # type: ignore[arg-type]
    return jnp.roll(x, shifts, dims)


def split(x: Tensor, *, split_size_or_sections: Sizes, dim: int = 0) -> Sequence[Tensor]:
    sizes = split_size_or_sections
    if isinstance(sizes, int):
        require(sizes > 0 or sizes == x.shape[dim], f"cannot split into pieces of {sizes}")
        return jnp.split(x, list(range(sizes, x.shape[dim], sizes or 1)), dim)
    return lax.split(x, sizes, axis_of(x, dim))


def chunk(x: Tensor, *, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    require(chunks > 0, f"chunks is {chunks}")
    return split(x, split_size_or_sections=-(-x.shape[dim] // chunks) or [0] * chunks, dim=dim)


def narrow(x: Tensor, *, dim: int, start: int, length: int) -> Tensor:
    first = start + x.shape[dim] if start < 0 else start
    require(min(first, length) >= 0, "the window starts before the axis, or has a negative length")
    return lax.slice_in_dim(x, first, first + length, axis=dim)


def broadcast_to(x: Tensor, *, size: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] if wanted == -1 else wanted for axis, wanted in enumerate(size, -len(size))]
    return jnp.broadcast_to(x, shape)


@concrete("repeats")
def repeat_interleave(x: Tensor, *, repeats: Any, dim: int | None = None) -> Tensor:
    return jnp.repeat(x, repeats, dim)


def pad(x: Tensor, *, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, f"pad {pad} does not fit shape {x.shape}")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0).astype(x.dtype), [(*pair, 0) for pair in widths])
    require(not value, f"mode {mode!r} takes no value")
    require(x.ndim - len(pad) // 2 in (1, 2), f"mode {mode!r} pads the axes that follow the channels")
    # JAX goes round the axis as often as it takes; PyTorch's op is defined for one lap.
    laps = {"reflect": -1, "circular": 0, "replicate": np.inf}[mode]
    require(all(max(pair) <= max(size + laps, 0) for pair, size in zip(widths, x.shape)), "too wide a pad")

    def cropped(y: Tensor) -> Tensor:
        return lax.pad(y, jnp.zeros((), y.dtype), [(min(low, 0), min(high, 0), 0) for low, high in widths])

    def grown(y: Tensor) -> Tensor:
        return jnp.pad(y, np.maximum(widths, 0), _PAD_MODES[mode])

    return grown(cropped(x)) if mode == "circular" else cropped(grown(x))


def pixel_shuffle(x: Tensor, *, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = x.shape, upscale_factor
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    return jnp.moveaxis(blocks, (-4, -3), (-3, -1)).reshape(*batch, channels // r**2, height * r, width * r)


def pixel_unshuffle(x: Tensor, *, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = x.shape, downscale_factor
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r)
    return jnp.moveaxis(blocks, (-3, -1), (-4, -3)).reshape(*batch, channels * r**2, height // r, width // r)


def diag_embed(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    matrices = jnp.vectorize(lambda row: jnp.diag(row, offset), signature="(n)->(m,m)")(x)
    return jnp.moveaxis(matrices, (-2, -1), (dim1, dim2))


OPS: Bindings = {
    "broadcast_to": broadcast_to,
    "cat": lambda tensors, *, dim=0: jnp.concatenate(tensors, dim),
    "chunk": chunk,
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
    "roll": roll,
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
