"""Diagonals and triangles of matrices."""

from collections.abc import Callable

import numpy as np

from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.op import Op, in_pytorch, op
from harness.reference._moving import moves


@in_pytorch("A:x, offset, dim1, dim2")
@moves("x")
def diagonal(x: Array, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    """With the defaults of torch.linalg.diagonal, which differ from torch.diagonal's."""
    return x.diagonal(offset, dim1, dim2)


@moves("x")
def diag_embed(x: Array, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    size = x.shape[-1] + abs(offset)
    return _on_diagonal(x, (size, size), offset, dim1, dim2)


def _triangle(part: Callable[[Array, int], Array]) -> Op:
    @op(name=part.__name__, dtypes=ALL_DTYPES, exact=True)
    def triangle(x: Array, *, diagonal: int = 0) -> Array:
        if x.ndim < 2:
            raise ValueError(f"expected matrices, not shape {x.shape}")
        return part(x, diagonal)

    triangle.vjp(lambda g, y, x, *, diagonal: part(g, diagonal))
    return triangle


tril, triu = _triangle(np.tril), _triangle(np.triu)


def _on_diagonal(values: Array, matrix_shape: tuple[int, int], offset: int, dim1: int, dim2: int) -> Array:
    matrices = np.zeros_like(values, shape=(*values.shape[:-1], *matrix_shape))
    steps = np.arange(values.shape[-1])
    matrices[..., steps + max(-offset, 0), steps + max(offset, 0)] = values
    return np.moveaxis(matrices, (-2, -1), (dim1, dim2))
