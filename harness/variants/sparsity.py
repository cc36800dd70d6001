"""The sparse tensors of a call, and what their patterns show."""

from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends.torch_arrays import to_array
from harness.backends.torch_sparse import Sparse
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.tree import Packed, slots_in
from harness.variants.arguments import packed_in


def sparse_in(call: Call) -> list[Packed]:
    """The arguments whose pattern may change. The parts of each are its values, indices and extent."""
    found = {tuple(slots_in(leaf)): leaf for leaf in packed_in(call) if isinstance(leaf.prototype, Sparse)}
    return [leaf for (_, _, extent), leaf in found.items() if extent not in call.pinned]


def held_by(call: Call, packed: Packed) -> Sparse:
    """With the call's arrays, and without the entries that do not fit them."""
    values, indices, extent = (call.arrays[at] for at in slots_in(packed))
    sparse: Sparse = replace(packed.prototype, values=values, extent=extent)
    indices = indices[:, : len(values)]
    inside: Any = (indices < np.array(sparse.grid())[:, None]).all(0)
    return replace(sparse, values=values[: len(inside)][inside], indices=indices[:, inside])


def is_matrix(sparse: Sparse) -> bool:
    """Whether it is one square matrix, with entries enough off its diagonal to show a structure."""
    square = len(sparse.indices) == 2 and len(set(sparse.extent.shape[:2])) == 1
    return square and int((sparse.indices[0] != sparse.indices[1]).sum()) > 2


def is_symmetric(sparse: Sparse) -> bool:
    if not is_matrix(sparse):
        return False
    indices, values = to_array(sparse.indices), to_array(sparse.values)
    by_rows, by_columns = np.lexsort(indices[::-1]), np.lexsort(indices)
    mirrored: Array = indices[::-1, by_columns]
    return np.array_equal(indices[:, by_rows], mirrored) and np.array_equal(
        values[by_rows], values[by_columns]
    )


def without_zeros(call: Call) -> Call | None:
    """With a value below rounding in place of each stored zero. None if there is none."""
    changed = call
    for at in (slots_in(packed)[0] for packed in sparse_in(call)):
        values, dtype = widen(call.arrays[at]), dtype_of(call.arrays[at])
        if dtype.inexact and not values.all():
            changed = changed.with_array(
                at, round_to(np.where(values == 0, dtype.roundoff / 8, values), dtype)
            )
    return None if changed is call else changed
