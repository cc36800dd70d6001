"""Which inputs may be labels, indices, the edges of a graph, or masks."""

import numpy as np

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.variants.arguments import plain_arguments, unpinned
from harness.variants.contract import Contract, example_contract
from harness.variants.integers import Consecutive, Partition, Permutation
from harness.variants.resizing import AXIS_ARGUMENTS, partition_in
from harness.variants.traits import Levels, has, is_constant

# An additive mask hides an element with this value or a lower one.
MASKING = -1e4


def indices_in(contract: Contract, call: Call) -> list[int]:
    """Narrower integers are quantised data."""
    wide = (at for at, x in unpinned(call).items() if x.dtype.kind == "i" and x.itemsize >= 4 and x.size > 1)
    return [at for at in wide if not has(contract.traits[at], Partition, Consecutive, Permutation)]


def has_a_new_zero(task: Task, call: Call) -> bool:
    """In what may be lengths, which have none in the example. A partition may always have an empty part."""
    vectors = zip(task.call.arrays, call.arrays, example_contract(task).traits)
    return any(
        old.dtype.kind == "i" and old.ndim == 1 and old.all() and not new.all() and not has(traits, Partition)
        for old, new, traits in vectors
    )


def declared_labels(call: Call) -> list[int]:
    """Integers that may stand for a label to ignore: negative labels, and arguments."""
    lowest = (int(array.min()) for array in call.arrays if array.dtype.kind == "i" and array.size)
    given = (value for path, value in plain_arguments(call, [int]).items() if path not in AXIS_ARGUMENTS)
    return list(dict.fromkeys([*(n for n in lowest if n < 0), *given]))


def edges(task: Task, call: Call) -> list[Array | None]:
    """The edges of a graph, or the places in a sparse matrix, in each form that the example may give them."""
    example = task.call
    whole = [at for at, x in enumerate(example.arrays) if x.dtype.kind == "i" and at not in call.pinned]
    flat = [at for at in whole if example.arrays[at].ndim == 1]
    found: list[Array | None] = []
    for at in whole:
        rows, shape = call.arrays[at], example.arrays[at].shape
        if len(shape) == 2 and shape[0] == 2:
            found.append(rows if rows.ndim == 2 and len(rows) == 2 else None)
        if at not in flat:
            continue
        if partition := partition_in(example_contract(task).traits[at]):
            rows = np.arange(rows.size - (partition.form == "offsets")).repeat(partition.lengths(rows))
        others = [call.arrays[other] for other in flat if other != at and (partition or other > at)]
        found += [
            np.stack([rows, columns]) if rows.ndim == 1 and rows.shape == columns.shape else None
            for columns in others
        ]
    return found


def mask_levels(contract: Contract, call: Call, at: int) -> list[float]:
    """The values that would mask an element if this input is a mask. Either of two may be the one."""
    array = call.arrays[at]
    if at in (*call.pinned, *call.wrt) or array.size < 2 or dtype_of(array).complex:
        return []
    values = widen(array)
    if dtype_of(array).inexact and values.min() <= MASKING:
        return [float(values.min())]
    if is_constant(values):
        return [1 - float(values.flat[0])] if values.flat[0] == 1 or array.dtype.kind == "b" else []
    two_valued = has(contract.traits[at], Levels) or not dtype_of(array).inexact
    return [0, 1] if two_valued and (values.min(), values.max()) == (0, 1) else []
