"""Sorting and order statistics. JAX gives values or indices where PyTorch gives both."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from harness.backends.array_ops.arguments import Binding, Bindings, Tensor, require
from harness.backends.jax_ops._conventions import axis_of, scalar_as_row

Picked = tuple[Tensor, Tensor]


def argsort(x: Tensor, *, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return jnp.argsort(x, dim, descending=descending, stable=stable).astype(jnp.int64)


def sort(x: Tensor, *, dim: int = -1, **options: Any) -> Picked:
    return _at(x, argsort(x, dim=dim, **options), dim)


def topk(x: Tensor, *, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    if not largest:
        # Negation would overflow the lowest integer and leave NaN first.
        require(0 <= k <= x.shape[dim], f"k is {k}, outside axis {dim} of shape {x.shape}")
        return _at(x, lax.slice_in_dim(argsort(x, dim=dim), 0, k, axis=dim), dim)
    values, indices = lax.top_k(x, k, axis=axis_of(x, dim))
    return values, indices.astype(jnp.int64)


def _at(x: Tensor, indices: Tensor, dim: int, keepdim: bool = True) -> Picked:
    """The values come through the indices, so that among ties the gradient goes where they point."""
    values = jnp.take_along_axis(x, indices, dim)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _extreme(locate: Binding) -> Binding:
    return scalar_as_row(lambda x, *, dim, keepdim=False: _at(x, locate(x, dim, keepdims=True), dim, keepdim))


def _position(locate: Binding) -> Binding:
    return scalar_as_row(lambda x, *, dim=None, keepdim=False: locate(x, dim, keepdims=keepdim))


def kthvalue(x: Tensor, *, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    require(1 <= k <= x.shape[dim], f"k is {k}, outside axis {dim} of shape {x.shape}")
    return _at(x, lax.index_in_dim(argsort(x, dim=dim), k - 1, axis_of(x, dim)), dim, keepdim)


def _running_extreme(scan: Binding) -> Binding:
    def binding(x: Tensor, *, dim: int) -> Picked:
        axis = axis_of(x, dim)
        records = (x == scan(lax.stop_gradient(x), axis)) | jnp.isnan(x)
        places = lax.broadcasted_iota(jnp.int64, x.shape, axis)
        return _at(x, lax.cummax(jnp.where(records, places, 0), axis), dim)

    return scalar_as_row(binding)


def randperm(*, n: int) -> Tensor:
    require(n >= 0, f"n is {n}")
    return jax.random.permutation(jax.random.key(0), n)


OPS: Bindings = {
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "argsort": scalar_as_row(argsort),
    "cummax": _running_extreme(lax.cummax),
    "cummin": _running_extreme(lax.cummin),
    "kthvalue": scalar_as_row(kthvalue),
    "max": _extreme(jnp.argmax),
    "min": _extreme(jnp.argmin),
    "randperm": randperm,
    "sort": scalar_as_row(sort),
    "topk": scalar_as_row(topk),
}
