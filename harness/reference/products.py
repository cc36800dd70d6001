"""Matrix and vector products, and the layers made of them."""

import math
from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.op import in_pytorch, op
from harness.reference._matrices import adjoint
from harness.reference._pointwise import NUMBERS


def _require_rank(rank: int, *arrays: Array) -> None:
    if any(array.ndim != rank for array in arrays):
        raise ValueError(f"expected {rank}-D tensors, not shapes {[array.shape for array in arrays]}")


def _matmul_vjp(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    # A vector is a column on the right and a row on the left.
    if b.ndim == 1:
        to_a, to_column = _matmul_vjp(g[..., None], a, b[:, None])
        return to_a, to_column[..., 0]
    if a.ndim == 1:
        to_row, to_b = _matmul_vjp(g[..., None, :], a[None], b)
        return to_row[..., 0, :], to_b
    return g @ adjoint(b), adjoint(a) @ g


@op(dtypes=NUMBERS)
def matmul(x: Array, other: Array) -> Array:
    return x @ other


@op(dtypes=NUMBERS)
def mm(x: Array, mat2: Array) -> Array:
    _require_rank(2, x, mat2)
    return x @ mat2


@op(dtypes=NUMBERS)
def bmm(x: Array, mat2: Array) -> Array:
    _require_rank(3, x, mat2)
    if len(x) != len(mat2):
        raise ValueError(f"the batch sizes {len(x)} and {len(mat2)} differ")
    return x @ mat2


@matmul.vjp
@mm.vjp
@bmm.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> tuple[Array, Array]:
    return _matmul_vjp(g, x, other)


def _groups(mat_a: Array, mat_b: Array, offs: Array | None) -> list[tuple[Any, Any, Any]]:
    """For each group, the index of its part of `mat_a`, of `mat_b` and of the output."""
    ranks = mat_a.ndim, mat_b.ndim
    if not {*ranks} <= {2, 3} or (offs is None) != (ranks == (3, 3)) or mat_a.shape[-1] != mat_b.shape[-2]:
        raise ValueError(f"shapes {mat_a.shape} and {mat_b.shape} must fit, with offs unless both are 3-D")
    if any(
        matrix.ndim == 3 and len(matrix) != len(mat_a if offs is None else offs) for matrix in (mat_a, mat_b)
    ):
        raise ValueError("a 3-D operand needs one matrix for each group")
    if offs is None:
        return [(at, at, at) for at in range(len(mat_a))]
    edges, length = [0, *offs], len(mat_a) if ranks == (2, 3) else mat_b.shape[-1 if ranks == (3, 2) else 0]
    if edges != sorted(edges) or edges[-1] != length:
        raise ValueError(f"offs must be the ends of groups that fill an axis of size {length}, not {offs}")
    spans = enumerate(map(slice, edges, edges[1:]))
    if ranks == (2, 3):
        return [(span, at, span) for at, span in spans]
    return [
        (at, (..., span), (..., span)) if ranks == (3, 2) else ((..., span), span, at) for at, span in spans
    ]


@in_pytorch("mat_a, mat_b, offs, bias=None, out_dtype=None")
@op
def grouped_mm(mat_a: Array, mat_b: Array, *, offs: Array | None = None) -> Array:
    """One product for each group, as in a mixture of experts. A 3-D operand has a matrix for each.

    `offs` cuts a 2-D `mat_a` into groups of rows, a 2-D `mat_b` into columns, or both along the inner axis.
    """
    products = [mat_a[a] @ mat_b[b] for a, b, _ in _groups(mat_a, mat_b, offs)]
    return np.stack(products) if mat_a.ndim == mat_b.ndim else np.concatenate(products, mat_a.ndim - 2)


@grouped_mm.vjp
def _(g: Array, y: Array, mat_a: Array, mat_b: Array, *, offs: Array | None) -> tuple[Array, Array]:
    to_a, to_b = np.zeros_like(mat_a), np.zeros_like(mat_b)
    for a, b, output in _groups(mat_a, mat_b, offs):
        to_a[a], to_b[b] = _matmul_vjp(g[output], mat_a[a], mat_b[b])
    return to_a, to_b


def _scaled_sum(x: Array, product: Array, beta: float, alpha: float) -> Array:
    addend = np.broadcast_to(x, product.shape, subok=True)
    # With beta = 0 the addend is not read, so it may hold NaN.
    return alpha * product + beta * addend if beta else alpha * product


@op(dtypes=NUMBERS)
def addmm(x: Array, mat1: Array, mat2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    _require_rank(2, mat1, mat2)
    return _scaled_sum(x, mat1 @ mat2, beta, alpha)


@op(dtypes=NUMBERS)
def baddbmm(x: Array, batch1: Array, batch2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return _scaled_sum(x, bmm(batch1, batch2), beta, alpha)


@addmm.vjp
@baddbmm.vjp
def _(g: Array, y: Array, x: Array, a: Array, b: Array, *, beta: float, alpha: float) -> tuple[Array, ...]:
    return beta.conjugate() * g, *_matmul_vjp(alpha.conjugate() * g, a, b)


@op(dtypes=NUMBERS)
def dot(x: Array, tensor: Array) -> Array:
    _require_rank(1, x, tensor)
    return x @ tensor


@dot.vjp
def _(g: Array, y: Array, x: Array, tensor: Array) -> tuple[Array, Array]:
    return g * tensor.conj(), g * x.conj()


@op(dtypes=ALL_DTYPES)
def outer(x: Array, vec2: Array) -> Array:
    _require_rank(1, x, vec2)
    return x[:, None] * vec2


@outer.vjp
def _(g: Array, y: Array, x: Array, vec2: Array) -> tuple[Array, Array]:
    return g @ vec2.conj(), x.conj() @ g


def _interleaved(a: Array, b: Array) -> tuple[Array, Array]:
    """`a` along the even axes and `b` along the odd ones, at a common rank."""
    rank = max(a.ndim, b.ndim)
    a_shape, b_shape = ((1,) * (rank - matrix.ndim) + matrix.shape for matrix in (a, b))
    return (
        a.reshape([sizes for size in a_shape for sizes in (size, 1)]),
        b.reshape([sizes for size in b_shape for sizes in (1, size)]),
    )


@op(dtypes=ALL_DTYPES)
def kron(x: Array, other: Array) -> Array:
    blocks = np.multiply(*_interleaved(x, other))
    return blocks.reshape([m * n for m, n in zip(blocks.shape[::2], blocks.shape[1::2])])


@kron.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> tuple[Array, Array]:
    a, b = _interleaved(x, other)
    blocks = g.reshape(np.broadcast_shapes(a.shape, b.shape))
    even, odd = (tuple(range(start, a.ndim, 2)) for start in (0, 1))
    return (blocks * b.conj()).sum(odd).reshape(x.shape), (blocks * a.conj()).sum(even).reshape(other.shape)


def _cross(a: Array, b: Array, dim: int) -> Array:
    following, preceding = [1, 2, 0], [2, 0, 1]
    return a.take(following, dim) * b.take(preceding, dim) - a.take(preceding, dim) * b.take(following, dim)


@op(dtypes=NUMBERS)
def cross(x: Array, other: Array, *, dim: int = -1) -> Array:
    _require_rank(x.ndim, other)
    if x.shape[dim] != 3 or other.shape[dim] != 3:
        raise ValueError(f"axis {dim} must have size 3 in both {x.shape} and {other.shape}")
    return _cross(x, other, dim)


@cross.vjp
def _(g: Array, y: Array, x: Array, other: Array, *, dim: int) -> tuple[Array, Array]:
    return _cross(other.conj(), g, dim), _cross(g, x.conj(), dim)


def _token_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + np.broadcast_to(bias, y.shape, subok=True)


@op(dtypes=NUMBERS)
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    if weight.ndim > 2:
        raise ValueError(f"the weight must be a matrix or a vector, not shape {weight.shape}")
    return _biased(x @ weight.T, bias)


@linear.vjp
def _(g: Array, y: Array, x: Array, weight: Array, bias: Array | None) -> tuple[Array, Array, Array]:
    to_features = g if weight.ndim == 2 else g[..., None]
    to_weight = _token_rows(to_features).T @ _token_rows(x).conj()
    return to_features @ np.atleast_2d(weight).conj(), to_weight, g


def _pair_features(x1: Array, x2: Array) -> Array:
    """Every product of a feature of `x1` with one of `x2`: `bilinear` is linear in these."""
    pairs = x1[..., :, None] * x2[..., None, :]
    return pairs.reshape(*x1.shape[:-1], x1.shape[-1] * x2.shape[-1])


@op
def bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None = None) -> Array:
    if input1.shape[:-1] != input2.shape[:-1] or weight.shape[1:] != (input1.shape[-1], input2.shape[-1]):
        raise ValueError(f"inputs {input1.shape} and {input2.shape} do not fit a weight of {weight.shape}")
    pairs = _pair_features(input1, input2)
    return _biased(pairs @ weight.reshape(len(weight), pairs.shape[-1]).T, bias)


@bilinear.vjp
def _(
    g: Array, y: Array, input1: Array, input2: Array, weight: Array, bias: Array | None
) -> tuple[Array, ...]:
    to_pairs = (g[..., None, None] * weight).sum(-3)
    to_weight = _token_rows(g).T @ _token_rows(_pair_features(input1, input2))
    return (
        (to_pairs * input2[..., None, :]).sum(-1),
        (to_pairs * input1[..., :, None]).sum(-2),
        to_weight.reshape(weight.shape),
        g,
    )
