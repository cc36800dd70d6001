"""Ops that only move data: reshaping, padding, gathering and scattering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from harness.backends.array_ops.arguments import Binding, Namespace, Sizes, Tensor, require
from harness.helpers.arrangements import check_permutable, combination_indices

Places = tuple[Any, ...]


def broadcast_to(xp: Namespace, x: Tensor, *, size: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] if wanted == -1 else wanted for axis, wanted in enumerate(size, -len(size))]
    return xp.broadcast_to(x, shape)


def roll(xp: Namespace, x: Tensor, *, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    require(np.size(shifts) == np.size(dims), "shifts and dims do not pair up")  # type: ignore[arg-type]
    return xp.roll(x, *(tuple(given) if isinstance(given, list) else given for given in (shifts, dims)))


def chunk(split: Binding, x: Tensor, *, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    require(chunks > 0, f"chunks is {chunks}")
    return split(x, split_size_or_sections=-(-x.shape[dim] // chunks) or [0] * chunks, dim=dim)


def pad_widths(x: Tensor, pad: Sequence[int], mode: str, value: Any) -> list[tuple[int, int]]:
    """The widths before and after each axis, first axis first."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, f"pad {pad} does not fit shape {x.shape}")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    if mode == "constant":
        return widths
    require(not value, f"mode {mode!r} takes no value")
    require(x.ndim - len(pad) // 2 in (1, 2), f"mode {mode!r} pads the axes that follow the channels")
    # NumPy's pad goes round the axis as often as it takes; PyTorch's op is defined for one lap.
    laps = {"reflect": -1, "circular": 0, "replicate": np.inf}[mode]
    require(all(max(pair) <= max(size + laps, 0) for pair, size in zip(widths, x.shape)), "too wide a pad")
    return widths


def _last_axes(x: Tensor, *order: int) -> Tensor:
    leading = x.ndim - len(order)
    return x.transpose(*range(leading), *(leading + axis for axis in order))


def pixel_shuffle(x: Tensor, *, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = x.shape, upscale_factor
    blocks = x.reshape(*batch, channels // r**2, r, r, height, width)
    return _last_axes(blocks, 2, 0, 3, 1).reshape(*batch, channels // r**2, height * r, width * r)


def pixel_unshuffle(x: Tensor, *, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = x.shape, downscale_factor
    blocks = x.reshape(*batch, channels, height // r, r, width // r, r)
    return _last_axes(blocks, 1, 3, 0, 2).reshape(*batch, channels * r**2, height // r, width // r)


def indexed_axis(x: Tensor, dim: int, index: Tensor) -> int:
    """`dim` counted from the front, given that `index` is no larger than `x` on the other axes."""
    axis = normalize_axis_index(dim, x.ndim)
    fits = index.ndim == x.ndim and (np.delete(index.shape, axis) <= np.delete(x.shape, axis)).all()
    require(fits, f"an index of shape {index.shape} does not fit shape {x.shape}")
    return axis


def elements(xp: Namespace, x: Tensor, dim: int, index: Tensor) -> Places:
    """Each entry of `index` at its own place, but for axis `dim`."""
    places = [xp.array(positions) for positions in np.indices(index.shape, sparse=True)]
    places[indexed_axis(x, dim, index)] = index
    return tuple(places)


def slabs(x: Tensor, dim: int, index: Tensor, source: Tensor | None = None) -> Places:
    """Whole slices of axis `dim`, of which `source` must have the very shape."""
    axis = normalize_axis_index(dim, x.ndim)
    require(index.ndim <= 1, f"the index has shape {index.shape}")
    shape = (*x.shape[:axis], index.size, *x.shape[axis + 1 :])
    require(source is None or (source.shape or (1,)) == shape, f"the source must have shape {shape}")
    return (*[slice(None)] * axis, index.flatten())


def boolean(mask: Tensor) -> Tensor:
    require(mask.dtype == mask.__array_namespace__().bool_, f"a mask must be boolean, not {mask.dtype}")
    return mask


def take_along_dim(xp: Namespace, x: Tensor, indices: Tensor, *, dim: int | None = None) -> Tensor:
    return xp.take_along_axis(x, indices.flatten() if dim is None else indices, dim)


def embedding(
    xp: Namespace,
    stop_gradient: Binding,
    x: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    require(weight.ndim == 2, f"the table has shape {weight.shape}")
    if scale_grad_by_freq:
        raise NotImplementedError("the framework has no lookup that scales its gradient by frequency")
    rows = xp.take(weight, x, 0)
    if padding_idx is None:
        return rows
    return xp.where((x == range(len(weight))[padding_idx])[..., None], stop_gradient(rows), rows)


def index_add(x: Tensor, *, dim: int, index: Tensor, source: Tensor, alpha: complex = 1) -> Tensor:
    return x.at[slabs(x, dim, index, source)].add(source if alpha == 1 else alpha * source)


def batch_permute(perm: Tensor, x: Tensor) -> Tensor:
    check_permutable(perm.shape, x.shape)
    return x[perm]


def combinations(xp: Namespace, x: Tensor, *, r: int = 2, with_replacement: bool = False) -> Tensor:
    return x[xp.array(combination_indices(x.shape, r, with_replacement))]
