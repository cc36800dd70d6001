"""Creating, reshaping, indexing and assigning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from tinygrad import Tensor

from harness.backends.array_ops.arguments import Bindings, Sizes
from harness.backends.tinygrad_ops._arguments import lacking, method, methods, unrolled_over


def _along(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * normalize_axis_index(dim, x.ndim), index)


def _assigned(x: Any, places: Any, value: Any) -> Any:
    y = x.clone()
    y[places] = value
    return y


def narrow(x: Any, *, dim: int, start: int, length: int) -> Any:
    axis, first = normalize_axis_index(dim, x.ndim), start + x.shape[dim] * (start < 0)
    return x.shrink([(first, first + length) if at == axis else None for at in range(x.ndim)])


def squeeze(x: Any, *, dim: Sizes | None = None) -> Any:
    lacking(isinstance(dim, Sequence), "squeeze of several axes")
    return x.squeeze(dim)


def repeat_interleave(x: Any, *, repeats: Any, dim: int | None = None) -> Any:
    lacking(isinstance(repeats, Tensor), "number of repeats for each element")
    return x.repeat_interleave(repeats, dim)


def index_put(x: Any, indices: Sequence[Any], values: Any, *, accumulate: bool = False) -> Any:
    lacking(accumulate, "assignment that accumulates")
    lacking(any(index.dtype.name == "bool" for index in indices), "indexing by a mask")
    return _assigned(x, tuple(indices), values)


def scatter(x: Any, *, dim: int, index: Any, src: Any = None, value: Any = None) -> Any:
    unrolled_over(index.shape[dim], "scatter")
    return x.scatter(dim, index, value if src is None else src)


def scatter_reduce(x: Any, *, reduce: str, **options: Any) -> Any:
    lacking(reduce == "mean" and not x.is_floating_point(), "mean that rounds to an integer")
    return x.scatter_reduce(reduce=reduce, **options)


def slice_scatter(
    x: Any, src: Any, *, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    return _assigned(x, _along(x, dim, slice(start, end, step)), src)


def take_along_dim(x: Any, indices: Any, *, dim: int | None = None) -> Any:
    if dim is None:
        return x.flatten().gather(0, indices.flatten())
    others = [max(sizes) if min(sizes) else 0 for sizes in zip(x.shape, indices.shape, strict=True)]
    others[dim] = -1
    return x.expand(others).gather(dim, indices.expand(others))


def one_hot(x: Any, *, num_classes: int = -1) -> Any:
    return x.one_hot(x.max().item() + 1 if num_classes == -1 else num_classes).cast("int64")


OPS: Bindings = {
    **methods("chunk flatten gather nonzero reshape roll transpose"),
    **methods("full_like tril triu unsqueeze"),
    "arange": lambda *, start=0, end, step=1, dtype: Tensor.arange(start, end, step, dtype),
    "batch_permute": lambda perm, x: x[perm],
    "broadcast_to": method("expand", size="shape"),
    "cat": lambda tensors, *, dim=0: Tensor.cat(*tensors, dim=dim),
    "diagonal": lambda x, *, offset=0, dim1=-2, dim2=-1: x.diagonal(offset, dim1, dim2),
    "fill": lambda x, *, value: _assigned(x, ..., value),
    "flip": method("flip", dims="axis"),
    "full": method("full", size="shape"),
    "index_copy": lambda x, *, dim, index, source: _assigned(x, _along(x, dim, index.flatten()), source),
    "index_fill": lambda x, *, dim, index, value: _assigned(x, _along(x, dim, index.flatten()), value),
    "index_put": index_put,
    "index_select": lambda x, *, dim, index: x[_along(x, dim, index.flatten())],
    "masked_select": lambda x, mask: x.expand(np.broadcast_shapes(x.shape, mask.shape)).masked_select(mask),
    "narrow": narrow,
    "one_hot": one_hot,
    "pad": lambda x, *, pad, mode="constant", value=None: x.pad(pad, mode, value or 0).cast(x.dtype),
    "permute": method("permute", dims="order"),
    "pixel_shuffle": lambda x, *, upscale_factor: x.rearrange(
        "... (c i j) h w -> ... c (h i) (w j)", i=upscale_factor, j=upscale_factor
    ),
    "pixel_unshuffle": lambda x, *, downscale_factor: x.rearrange(
        "... c (h i) (w j) -> ... (c i j) h w", i=downscale_factor, j=downscale_factor
    ),
    "rand": lambda *, size, dtype: Tensor.rand(size, dtype=dtype),
    "randn": lambda *, size, dtype: Tensor.randn(size, dtype=dtype),
    "randperm": lambda *, n: Tensor.randperm(n, dtype="int64"),
    "repeat_interleave": repeat_interleave,
    "scatter": scatter,
    "scatter_add": lambda x, **options: x.scatter_reduce(reduce="sum", **options),
    "scatter_reduce": scatter_reduce,
    "select": lambda x, *, dim, index: x[_along(x, dim, index)],
    "select_scatter": lambda x, src, *, dim, index: _assigned(x, _along(x, dim, index), src),
    "slice_scatter": slice_scatter,
    "split": method("split", split_size_or_sections="sizes"),
    "squeeze": squeeze,
    "stack": lambda tensors, *, dim=0: Tensor.stack(*tensors, dim=dim),
    "take_along_dim": take_along_dim,
    "tile": lambda x, *, dims: x.repeat([1] * (x.ndim - len(dims)) + list(dims)),
    "unfold_copy": method("unfold", dimension="dim"),
}
