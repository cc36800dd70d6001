"""Where JAX's conventions differ from PyTorch's, for the bindings of every family."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from harness.backends.array_ops.arguments import Binding, Sizes, Tensor, is_whole


def concrete(*names: str) -> Callable[[Binding], Binding]:
    """Name the tensors whose values decide a shape. They reach the binding as NumPy arrays, not traced."""

    def mark(binding: Any) -> Binding:
        binding.concrete = names
        return binding

    return mark


def floating(function: Binding) -> Binding:
    """Integer and boolean operands give float32, where JAX would take int64 to float64."""

    def binding(*operands: Any, **options: Any) -> Any:
        tensors = [operand for operand in operands if isinstance(operand, jax.Array)]
        if all(map(is_whole, tensors)):
            operands = tuple(jnp.asarray(operand, jnp.float32) for operand in operands)
        return function(*operands, **options)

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
