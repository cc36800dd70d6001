"""PyTorch's arguments as MLX takes them, for the bindings of every family."""

from typing import Any

import mlx.core as mx
from numpy.lib.array_utils import normalize_axis_index

from harness.backends.array_ops.arguments import Sizes, Tensor


def lacking(asked: object, what: str) -> None:
    if asked:
        raise NotImplementedError(f"MLX has no {what}")


def number(value: Any, like: Tensor) -> Tensor:
    """A plain number in the dtype of `like`. MLX would take it through float32 on its way to float64."""
    return value.astype(like.dtype) if isinstance(value, mx.array) else mx.array(value, like.dtype)


def axis_of(x: Tensor, dim: int) -> int:
    return normalize_axis_index(dim, x.ndim)


def axes_of(dim: Sizes | None) -> Any:
    """A reduction's `axis`. No `dim`, or an empty one, means every axis."""
    return dim if dim is None or isinstance(dim, int) else tuple(dim) or None
