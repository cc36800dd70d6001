"""PyTorch's arguments, for the bindings of every family."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import mlx.core as mx
from numpy.lib.array_utils import normalize_axis_index

Tensor: TypeAlias = mx.array
Binding = Callable[..., Any]
Bindings = dict[str, Binding]
Sizes = int | Sequence[int]


def require(holds: object, message: str) -> None:
    """Refuse an argument that MLX never gets to see, or gives a meaning of its own."""
    if not holds:
        raise ValueError(message)


def lacking(asked: object, what: str) -> None:
    if asked:
        raise NotImplementedError(f"MLX has no {what}")


def is_whole(x: Tensor) -> bool:
    return not mx.issubdtype(x.dtype, mx.inexact)


def in_float32(composite: Binding) -> Binding:
    """For an op that MLX lacks: compose it as a fused kernel would, rounding half precision only once."""

    def widened(value: Any) -> Any:
        half = isinstance(value, mx.array) and value.dtype in (mx.float16, mx.bfloat16)
        return value.astype(mx.float32) if half else value

    @functools.wraps(composite)
    def binding(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.dtype not in (mx.float16, mx.bfloat16):
            return composite(x, *args, **kwargs)
        options = {key: widened(value) for key, value in kwargs.items()}
        return composite(widened(x), *map(widened, args), **options).astype(x.dtype)

    return binding


def number(value: Any, like: Tensor) -> Tensor:
    """A plain number in the dtype of `like`. MLX would take it through float32 on its way to float64."""
    return value.astype(like.dtype) if isinstance(value, mx.array) else mx.array(value, like.dtype)


def axis_of(x: Tensor, dim: int) -> int:
    return normalize_axis_index(dim, x.ndim)


def axes_of(dim: Sizes | None) -> Any:
    """A reduction's `axis`. No `dim`, or an empty one, means every axis."""
    return dim if dim is None or isinstance(dim, int) else tuple(dim) or None


def each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    require(len(entries) in (1, rank), f"expected 1 or {rank} entries, not {value}")
    return entries * (rank // len(entries))


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to run along axis 1 of `x`."""
    require(parameter.shape == x.shape[1:2], f"{parameter.shape} does not fit the channels of {x.shape}")
    return parameter.reshape(parameter.size, *[1] * (x.ndim - 2))
