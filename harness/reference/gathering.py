"""Reading at indices. Where an index repeats, the gradients add up."""

from collections.abc import Sequence

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op
from harness.reference._indexing import element_index, in_range, read, slab_index
from harness.reference._moving import moves


@in_pytorch("input, dim, index, sparse_grad=...")
@moves("x")
def gather(x: Array, *, dim: int, index: Array) -> Array:
    return read(x, element_index(x, dim, index)).reshape(index.shape)


@moves("x")
def take_along_dim(x: Array, indices: Array, *, dim: int | None = None) -> Array:
    """Like gather, but the other axes broadcast. With no `dim`, both tensors are flattened."""
    if dim is None:
        return x.ravel()[in_range(indices, x.size).ravel()]
    return np.take_along_axis(x, in_range(indices, x.shape[dim]), dim)


@moves("x")
def index_select(x: Array, *, dim: int, index: Array) -> Array:
    selected = read(x, slab_index(x, dim, index))
    return selected if x.ndim else selected.reshape(())


@op(dtypes=("int64",), exact=True)
def one_hot(x: Array, *, num_classes: int = -1) -> Array:
    count = x.max() + 1 if num_classes == -1 else num_classes
    if count < 1:
        raise ValueError(f"num_classes must be positive, not {count}")
    return (in_range(x, count)[..., None] == np.arange(count)).astype(np.int64)


@moves("x")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    """`x[indices]`: integer tensors that broadcast, or masks. None keeps a whole axis."""
    return x[tuple(slice(None) if at is None else at for at in indices)]
