"""Ops that move, select or overwrite elements."""

import math
from typing import Any

import paddle
from paddle.nn import functional

from harness.backends.paddle_ops._adapting import (
    Binding,
    Tensor,
    along_an_axis,
    expanded,
    is_number,
    refuse_if,
    renamed,
    same_names,
    tensor_like,
    unsupported_if,
)


def set_value(
    x: Tensor,
    value: Any,
    *,
    axes: Any,
    starts: Any,
    ends: Any,
    steps: Any,
    decrease_axes: Any = (),
    none_axes: Any = (),
) -> Tensor:
    parts: list[Any] = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        parts[axis] = slice(start, end, step)
    for axis in decrease_axes:
        parts[axis] = parts[axis].start or 0
    for position in sorted(axis % (x.ndim + len(none_axes)) for axis in none_axes):
        parts.insert(position, None)
    result = x.clone()
    if not paddle.in_dynamic_mode():
        return paddle.static.setitem(result, tuple(parts), value)
    result[tuple(parts)] = value
    return result


def scatter(x: Tensor, *, dim: int, index: Tensor, src: Tensor = None, value: Any = None) -> Tensor:
    return paddle.put_along_axis(x, index, value if src is None else src, dim, broadcast=False)


def take_along_dim(x: Tensor, indices: Tensor, *, dim: int | None = None) -> Tensor:
    if dim is None:
        return paddle.take_along_axis(x.flatten(), indices.flatten(), 0)
    return paddle.take_along_axis(x, indices, dim)


def pad(x: Tensor, *, pad: Any, mode: str = "constant", value: float | None = None) -> Tensor:
    refuse_if(mode != "constant" and bool(value), "a value outside constant mode")
    unsupported_if(min(pad, default=0) < 0, "negative widths")
    return paddle.compat.nn.functional.pad(x, pad, mode, value or 0.0)


def chunk(x: Tensor, *, chunks: int, dim: int = 0) -> list[Tensor]:
    unsupported_if(chunks > 0 and x.shape[dim] % chunks != 0, "pieces of unequal size")
    return paddle.chunk(x, chunks, dim)


def embedding(x: Tensor, weight: Tensor, *, padding_idx: int | None = None, **options: bool) -> Tensor:
    rows = functional.embedding(x, weight, padding_idx, **options)
    if padding_idx is None:
        return rows
    # By definition Paddle looks the padding index up as zeros, and PyTorch as its row, without a gradient.
    is_padding = (x == padding_idx % weight.shape[0]).astype(weight.dtype)
    return rows + is_padding.unsqueeze(-1) * weight.detach()[padding_idx]


def index_select(x: Tensor, *, dim: int, index: Tensor) -> Tensor:
    return paddle.index_select(x, index.unsqueeze(0) if index.ndim == 0 else index, dim)


def masked_fill(x: Tensor, mask: Tensor, *, value: Any) -> Tensor:
    refuse_if(mask.dtype != paddle.bool, "a mask of numbers")
    refuse_if(not is_number(value) and value.ndim > 0, "a value per element")
    return paddle.masked_fill(x, mask, value)


def narrow(x: Tensor, **where: int) -> Tensor:
    unsupported_if(not paddle.in_dynamic_mode(), "a static value: it is a view")
    return paddle.narrow(x, **where)


def repeat_interleave(x: Tensor, *, repeats: Any, dim: int | None = None) -> Tensor:
    if is_number(repeats):
        unsupported_if(repeats == 0, "a count of 0")
    elif math.prod(repeats.shape) == 1:
        repeats = expanded(repeats, [math.prod(x.shape) if dim is None else x.shape[dim]])
    return paddle.repeat_interleave(x, repeats, dim)


def _on_images(function: Binding) -> Binding:
    """`function`, which wants exactly one batch axis."""

    def binding(x: Tensor, **factor: int) -> Tensor:
        if x.ndim < 3 or x.ndim == 4:
            return function(x, **factor)
        result = function(x.unsqueeze(0).flatten(0, -4), **factor)
        return result.reshape([*x.shape[:-3], *result.shape[1:]])

    return binding


def where(condition: Tensor, x: Any, other: Any) -> Tensor:
    return paddle.where(condition, tensor_like(x, other), tensor_like(other, x))


OPS = {
    **same_names(paddle, "combinations diag_embed masked_scatter masked_select randperm"),
    **same_names(paddle, "index_put reshape squeeze stack tril triu unbind unsqueeze"),
    "broadcast_to": renamed(paddle.broadcast_to, size="shape"),
    "cat": renamed(paddle.concat),
    "chunk": chunk,
    "diagonal": lambda x, *, offset=0, dim1=-2, dim2=-1: paddle.diagonal(x, offset, dim1, dim2),
    "embedding": embedding,
    "flatten": renamed(paddle.flatten, start_dim="start_axis", end_dim="stop_axis"),
    "flip": along_an_axis(renamed(paddle.flip, dims="axis")),
    "gather": along_an_axis(paddle.gather),
    "index_add": along_an_axis(renamed(paddle.index_add, source="value")),
    "index_fill": along_an_axis(renamed(paddle.index_fill)),
    "index_select": along_an_axis(index_select),
    "masked_fill": masked_fill,
    "narrow": narrow,
    # Paddle's rows are float32 by definition.
    "one_hot": lambda x, **options: functional.one_hot(x, **options).astype("int64"),
    "pad": pad,
    "permute": renamed(paddle.transpose, dims="perm"),
    "pixel_shuffle": _on_images(functional.pixel_shuffle),
    "pixel_unshuffle": _on_images(functional.pixel_unshuffle),
    "repeat_interleave": repeat_interleave,
    "roll": renamed(paddle.roll, dims="axis"),
    "scatter": along_an_axis(scatter),
    "scatter_add": along_an_axis(paddle.scatter_add),
    "scatter_reduce": along_an_axis(paddle.scatter_reduce),
    "set_value": set_value,
    "split": paddle.compat.split,
    "take_along_dim": take_along_dim,
    "tile": renamed(paddle.tile, dims="repeat_times"),
    "transpose": along_an_axis(lambda x, *, dim0, dim1: paddle.transpose(x, dim0, dim1)),
    "where": where,
}
