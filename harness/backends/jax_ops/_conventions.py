"""PyTorch's conventions, for the bindings of every family."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

Tensor: TypeAlias = jax.Array
Binding = Callable[..., Any]
Bindings = dict[str, Binding]
Sizes = int | Sequence[int]


def require(holds: object, message: str) -> None:
    """Refuse an argument that JAX never gets to see."""
    if not holds:
        raise ValueError(message)


def concrete(*names: str) -> Callable[[Binding], Binding]:
    """Name the tensors whose values decide a shape. They reach the binding as NumPy arrays, not traced."""

    def mark(binding: Any) -> Binding:
        binding.concrete = names
        return binding

    return mark


def is_whole(x: Any) -> bool:
    return not jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def floating(function: Binding) -> Binding:
    """Integer and boolean operands give float32, where JAX would take int64 to float64."""

    def binding(*operands: Any, **options: Any) -> Any:
        tensors = [each for each in operands if isinstance(each, jax.Array)]
        if all(map(is_whole, tensors)):
            operands = tuple(jnp.asarray(each, jnp.float32) for each in operands)
        return function(*operands, **options)

    return binding


def in_float32(composite: Binding) -> Binding:
    """For an op that JAX lacks: compose it as a fused kernel would, rounding half precision only once."""

    def is_half(leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and leaf.dtype in (jnp.float16, jnp.bfloat16)

    @functools.wraps(composite)
    def binding(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_half(x):
            return composite(x, *args, **kwargs)
        widen = functools.partial(
            jax.tree.map, lambda leaf: leaf.astype(jnp.float32) if is_half(leaf) else leaf
        )
        return composite(widen(x), *widen(args), **widen(kwargs)).astype(x.dtype)

    return binding


def scalar_as_row(function: Binding) -> Binding:
    """PyTorch lets an op along an axis take a 0-dim tensor, as a row of one element."""

    @functools.wraps(function)
    def binding(x: Tensor, **options: Any) -> Any:
        outputs = function(jnp.atleast_1d(x), **options)
        return outputs if x.ndim else jax.tree.map(lambda output: output.reshape(()), outputs)

    return binding


def axis_of(x: Tensor, dim: int) -> int:
    return normalize_axis_index(dim, max(x.ndim, 1))


def axes_of(x: Tensor, dim: Sizes | None) -> tuple[int, ...] | None:
    """A reduction's `axis`. No `dim`, or an empty one, means every axis."""
    axes = () if dim is None else normalize_axis_tuple(dim, max(x.ndim, 1))
    return axes if axes and x.ndim else None


def each_axis(value: Any, rank: int) -> tuple[Any, ...]:
    entries = tuple(value) if isinstance(value, tuple | list) else (value,)
    require(len(entries) in (1, rank), f"expected 1 or {rank} entries, not {value}")
    return entries * (rank // len(entries))


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to run along axis 1 of `x`."""
    require(parameter.shape == x.shape[1:2], f"{parameter.shape} does not fit the channels of {x.shape}")
    return parameter.reshape(-1, *[1] * (x.ndim - 2))
