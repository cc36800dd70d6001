"""Other patterns for sparse inputs. A matrix stays symmetric or triangular, and an empty diagonal empty."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from harness.backends.torch_sparse import Sparse
from harness.checks.values.inputs import Inputs
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.finding import Finding, Policy
from harness.model.tree import Packed, is_packed, map_leaves, slots_in
from harness.variants import excuses
from harness.variants.filling import refilled
from harness.variants.sparsity import held_by, is_matrix, sparse_in
from harness.variants.variant import EXTREME, Trial, Trials, Variant

# Of the last two sparse axes in a larger matrix, in which a row spans several blocks of a kernel.
_LARGER, _SCATTERED = (67, 131), 400
# New indices, and their description, with {} for the tensor's name.
Patterns = Iterator[tuple[Array, str]]


def _lines(sparse: Sparse) -> Iterator[tuple[int, int, str]]:
    """Rows and columns: their axis, their count and their name."""
    grid = sparse.grid()
    return zip(range(len(grid))[-2:], grid[-2:], ("row", "column"))


def _emptied(sparse: Sparse) -> Patterns:
    for axis, size, line in _lines(sparse):
        for empty, which in ((size // 2, "middle"), (0, "first"), (size - 1, "last")):
            yield sparse.indices[:, sparse.indices[axis] != empty], f"no entry in the {which} {line} of {{}}"
    yield sparse.indices[:, :0], "no entries in {}"


def _filled(sparse: Sparse) -> Patterns:
    grid, random = sparse.grid(), np.random.default_rng(0)
    scattered = random.integers(0, grid, (min(_SCATTERED, math.prod(grid) // 3), len(grid))).T
    # No line is left empty, since another variant is for that.
    band = (np.arange(max(grid)) + np.arange(len(grid))[:, None]) % np.array(grid)[:, None]
    for axis, size, line in _lines(sparse):
        dense = np.repeat(np.array(grid)[:, None] - 1, size, 1)
        dense[axis] = np.arange(size)
        across = "row" if line == "column" or len(grid) == 1 else "column"
        yield np.hstack([sparse.indices, scattered, band, dense]), f"one dense {across} in {{}}"


def _with_pattern(inputs: Inputs, call: Call, packed: Packed, indices: Array) -> Call:
    """With new values too."""
    example, (at, of_indices, _) = held_by(inputs.call, packed), slots_in(packed)
    symmetric = example.symmetric
    if is_matrix(example):
        # The diagonal, or a side of it, that is empty in the example stays so.
        indices = indices[
            :, np.isin(np.sign(indices[0] - indices[1]), np.sign(np.subtract(*example.indices)))
        ]
    if symmetric:
        # A line that was emptied must not be filled again by its mirror image.
        shrunk = indices.shape[1] < example.indices.shape[1]
        both, counts = np.unique(np.hstack([indices, indices[::-1]]), axis=1, return_counts=True)
        indices = both[:, counts > shrunk]
    indices = np.unique(indices, axis=1)
    if example.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = indices[:, np.lexsort([indices[-2], indices[-1], *indices[:-2][::-1]])]
    old = call.arrays[at]
    values = refilled(old, (indices.shape[1], *old.shape[1:]), inputs.contract.traits[at], at, False)
    if symmetric:
        values = values[np.unique(np.sort(indices, 0), axis=1, return_inverse=True)[1].reshape(-1)]
    return call.with_array(at, values).with_array(
        of_indices, indices.astype(example.indices.dtype, order="C")
    )


def _larger(inputs: Inputs, packed: Packed) -> Call | None:
    sparse, extent = held_by(inputs.call, packed), slots_in(packed)[2]
    # In whole blocks. The count of entries is no size of the matrix, even if it equals one.
    sizes = {
        replace(group, axes=tuple(own for own in group.axes if own != (slots_in(packed)[0], 0))): new
        for (axis, count, _), blocks in zip(_lines(sparse), _LARGER)
        for group in inputs.equal_axes
        if (extent, axis) in group.axes and (new := blocks * group.size // count) > group.size
    }
    return inputs.valid_at(sizes) if sizes and "shapes" not in inputs.task.settings.skip else None


def _repatterned(patterns: Callable[[Sparse], Patterns], grows: bool, inputs: Inputs) -> Trials:
    """Tensors that share a pattern go on sharing it."""
    sharing: dict[bytes, list[Packed]] = {}
    for packed in sparse_in(inputs.call):
        if (sparse := held_by(inputs.call, packed)).values.size:
            sharing.setdefault(sparse.indices.tobytes(), []).append(packed)
    for alike in sharing.values():
        for call in filter(None, (inputs.call, _larger(inputs, alike[0]) if grows else None)):
            sparse, name = held_by(call, alike[0]), call.names[slots_in(alike[0])[0]]
            for indices, words in patterns(sparse):
                changed = call
                for packed in alike:
                    changed = _with_pattern(inputs, changed, packed, indices)
                yield Trial(changed, f"with {words.format(name)}, of size {sparse.extent.shape[:-1]}")


def _stored_otherwise(change: Callable[[Sparse], Sparse | None], words: str, inputs: Inputs) -> Trials:
    call = inputs.call
    for packed in sparse_in(call):
        if sparse := change(held_by(call, packed)):
            new = Packed(replace(packed.prototype, coalesced=sparse.coalesced), packed.parts)
            swap = partial(lambda new, x, _: new if is_packed(x) and x.parts == new.parts else x, new)
            args, kwargs = map_leaves(swap, (call.args, call.kwargs), "", is_packed)
            at, of_indices, _ = slots_in(packed)
            changed = call.with_array(at, sparse.values).with_array(of_indices, sparse.indices.copy())
            yield Trial(replace(changed, args=args, kwargs=kwargs), words.format(call.names[at]))


def _uncoalesced(sparse: Sparse) -> Sparse | None:
    """Some entries are split into two halves, which leaves the tensor's value as it was."""
    if sparse.layout != torch.sparse_coo or sparse.values.dtype.kind in "biu":
        return None
    count, values = len(sparse.values), sparse.values.copy()
    values[::2] /= 2
    order = np.random.default_rng(0).permutation(np.r_[:count, :count:2])
    return replace(sparse, values=values[order], indices=sparse.indices[:, order], coalesced=False)


def _with_zeros(sparse: Sparse) -> Sparse:
    values = sparse.values.copy()
    values[sparse.indices.sum(0) % 3 == 1] = 0
    return replace(sparse, values=values)


def _other_indices(sparse: Sparse) -> Sparse | None:
    other = np.int32 if sparse.indices.itemsize == 8 else np.int64
    return (
        None if sparse.layout == torch.sparse_coo else replace(sparse, indices=sparse.indices.astype(other))
    )


def _only_empty_rows(task: Task, finding: Finding) -> str | None:
    """The convention for an empty row says nothing about the others."""
    call, wrong = finding.sample.call, [mismatch.wrong for mismatch in finding.mismatches[:1]]
    for sparse in (held_by(call, packed) for packed in sparse_in(call)):
        for axis, size, _ in _lines(sparse):
            if any(np.shape(mask)[:1] == (size,) and not mask[sparse.indices[axis]].any() for mask in wrong):
                return excuses.EMPTY_ROW.reason(task, finding)
    return None


_variant = partial(Variant, view=Inputs, excuses=[replace(excuses.EMPTY_ROW, reason=_only_empty_rows)])
VARIANTS = (
    _variant(
        "dense-row",
        partial(_repatterned, _filled, True),
        Policy(resized=True),
        doc="A sparse matrix has one dense row or column, also at a larger size.",
    ),
    _variant(
        "empty-rows",
        partial(_repatterned, _emptied, False),
        EXTREME,
        doc="A sparse matrix has an empty row or column, or no entries.",
    ),
    _variant(
        "uncoalesced",
        partial(_stored_otherwise, _uncoalesced, "with repeated, unsorted entries in {}"),
        doc="A COO tensor's entries are repeated and unsorted.",
    ),
    _variant(
        "stored-zeros",
        partial(_stored_otherwise, _with_zeros, "with zeros stored in {}"),
        EXTREME,
        doc="Some stored entries of a sparse tensor are zero.",
    ),
    _variant(
        "index-dtype",
        partial(_stored_otherwise, _other_indices, "with the other index dtype in {}"),
        doc="A compressed sparse layout has int32 indices for int64, or the reverse.",
    ),
)
