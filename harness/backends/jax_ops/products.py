"""Matrix and vector products."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from harness.backends.array_ops.arguments import Binding, Bindings, Tensor, in_float32, require


def _product(rank: int) -> Binding:
    """The product of two vectors, matrices or batches of matrices, with no broadcasting."""
    batch = tuple(range(rank - 2))

    def binding(x: Tensor, other: Tensor) -> Tensor:
        require(x.ndim == other.ndim == rank, f"expected {rank}-D tensors, not {x.shape} and {other.shape}")
        return lax.dot_general(x, other, (((rank - 1,), (len(batch),)), (batch, batch)))

    return binding


def _scaled_sum(rank: int) -> Binding:
    def binding(x: Tensor, first: Tensor, second: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
        product = alpha * _product(rank)(first, second)
        addend = jnp.broadcast_to(x, product.shape)
        return product + beta * addend if beta else product

    return in_float32(binding)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(weight.ndim <= 2, f"the weight has shape {weight.shape}")
    return _biased(x @ weight.T, bias)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(input1.shape[:-1] == input2.shape[:-1], "the inputs differ in their leading axes")
    return _biased(jnp.einsum("...i,oij,...j->...o", input1, weight, input2), bias)


def cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    require(x.ndim == other.ndim, "the operands differ in rank")
    return jnp.linalg.cross(x, other, axis=dim)


def tensordot(a: Tensor, b: Tensor, *, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    return jnp.tensordot(a, b, dims)


OPS: Bindings = {
    "addmm": _scaled_sum(2),
    "baddbmm": _scaled_sum(3),
    "bilinear": in_float32(bilinear),
    "bmm": _product(3),
    "cross": cross,
    "dot": _product(1),
    "einsum": jnp.einsum,
    "kron": jnp.kron,
    "linear": in_float32(linear),
    "matmul": jnp.matmul,
    "outer": jnp.linalg.outer,
    "tensordot": tensordot,
}
