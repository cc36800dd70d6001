"""Other contents for labels, indices, sequence lengths and masks."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.variants.arguments import plain_arguments, with_arguments
from harness.variants.contract import Contract, contract_of
from harness.variants.controls import alike
from harness.variants.integers import Consecutive, Distinct, Partition, Permutation
from harness.variants.matrices import Diagonal
from harness.variants.resizing import AXIS_ARGUMENTS, partition_in
from harness.variants.roles import USUAL_IGNORED_LABEL, roles_of
from harness.variants.traits import InEveryRow, Levels, Sorted, has, is_constant
from harness.variants.validity import outputs_on

# A call, and how it differs from the example.
Made = tuple[Call | None, str]
# An additive mask hides an element with this value or a lower one.
MASKING = -1e4


def indices_in(contract: Contract, call: Call) -> list[int]:
    """Narrower integers are quantised data."""
    found = [
        at
        for at, array in enumerate(call.arrays)
        if array.dtype.kind == "i" and array.itemsize >= 4 and array.size > 1 and at not in call.pinned
    ]
    return [at for at in found if not has(contract.traits[at], Partition, Consecutive, Permutation)]


def declared_labels(call: Call) -> list[int]:
    """Integers that may stand for a label to ignore: arguments, and negative labels."""
    given = (value for path, value in plain_arguments(call).items() if path not in AXIS_ARGUMENTS)
    shown = (int(each.min()) for each in call.arrays if each.dtype.kind == "i" and each.size)
    return list(
        dict.fromkeys([*(each for each in shown if each < 0), *(each for each in given if type(each) is int)])
    )


def ignored_labels(task: Task, call: Call) -> Iterator[Made]:
    contract, declared = contract_of(task.call), declared_labels(task.call)
    for at in indices_in(contract, call):
        loose, name, role = contract.without(at, Distinct), call.names[at], roles_of(task)[at]
        # Where the ops show nothing, the reference is asked about the usual label.
        guessed = [USUAL_IGNORED_LABEL] * (role.opaque and task.treatment.infers_contract)
        named = [label for label in sorted(role.labels) if label < 0 or label in (*declared, *role.ignored)]
        for label in dict.fromkeys([*declared[:3], *named[:3], *guessed]):
            # On a device, a kernel that does not know a label would trip an assert.
            if label not in declared and call.device != "cpu":
                continue
            certain = label in role.ignored or (label in named and label < 0)
            if certain or _is_special(task, call, at, label, label in declared):
                for where, words in ((np.s_[1::3], "a third"), (np.s_[:], "all")):
                    yield (
                        loose.edited(call, [at], partial(_put, where, label)),
                        f"{words} of {name} set to {label}",
                    )


def _put(where: slice, value: float, x: Array) -> Array:
    x.reshape(-1)[where] = value
    return x


def _is_special(task: Task, call: Call, at: int, label: int, declared: bool) -> bool:
    """Whether the reference takes the label, and not merely as it takes any number."""

    def outputs(value: int) -> list[Array] | None:
        found = outputs_on(task, call.with_array(at, _put(np.s_[1::3], value, call.arrays[at].copy())))
        return None if found is None else list(found)

    array = call.arrays[at]
    if (array == label).any():
        return True
    if (found := outputs(label)) is None:
        return False
    if label >= 0:
        return bool(label <= array.max()) or outputs(label + 1) is None
    sizes = {size for each in call.arrays for size in each.shape if size > array.max() and size >= -label}
    wrapped = (outputs(label + size) for size in sorted(sizes)[:3])
    if any(each is not None and alike(each, found, 1e-12) for each in wrapped):
        return False
    beside = outputs(label - 1)
    return beside is None or not alike(beside, found, 1e-12) or (declared and label == USUAL_IGNORED_LABEL)


def repeated_indices(task: Task, call: Call) -> Iterator[Made]:
    """They leave other indices unused as well. A row that has no repeats gets none."""
    contract = contract_of(task.call)
    for at in indices_in(contract, call):
        array, name = call.arrays[at], call.names[at]
        if array.max() <= 1 or (array.min() < -1 and np.unique(array[array < 0]).size > 1):
            continue
        loose, ordered = contract.without(at, Distinct), has(contract.traits[at], Sorted)
        yield loose.edited(call, [at], _one_fewer if ordered else _some_repeats), f"repeats in {name}"
        yield loose.edited(call, [at], _all_alike), f"the first entry of {name} in every place"


def _some_repeats(x: Array) -> Array:
    rows = x.squeeze()
    # In other columns, as two rows may be the ends of a graph's edges.
    rows[1::2] = np.roll(rows[0], 1) if rows.ndim > 1 else rows[0]
    return x


def _all_alike(x: Array) -> Array:
    rows = x.squeeze()
    rows[:] = rows[0]
    return x


def in_one_segment(task: Task, call: Call, at: int) -> Call | None:
    return contract_of(task.call).without(at, Distinct).edited(call, [at], _all_alike)


def boundaries(task: Task, call: Call) -> Iterator[Made]:
    """Lengths and indices at the ends of blocks and of their range, and positions that start later."""
    contract = contract_of(task.call)
    sizes = sorted({size for each in call.arrays for size in each.shape if size > 1})
    counts = [value for value in plain_arguments(call).values() if type(value) is int]
    for at in indices_in(contract, call):
        array, name = call.arrays[at], call.names[at]
        highest, lengths = int(array.max()), array.ndim == 1 and array.min() > 0
        limit = next((each for each in sizes if each > highest), min(highest + 1, np.iinfo(array.dtype).max))
        limit = min([limit, *(count for count in counts if count > highest)])
        ends = [each for each in dict.fromkeys([64, 32, 16, 8, *sizes[::-1], 4]) if each <= highest][:6]
        inside = [*ends, *(each + step for each in ends[:2] for step in (1, -1) if each < highest)]
        groups = [inside[start : start + array.size] for start in range(0, len(inside), array.size)][:3]
        groups += [[limit - 1], [limit] * bool(lengths and highest not in sizes), [0] * bool(array.ndim > 1)]
        for values in filter(None, groups) if highest > 1 else ():
            change = partial(_with_values, values, has(contract.traits[at], Sorted))
            yield contract.edited(call, [at], change), f"{', '.join(map(str, values))} in {name}"
    for at, (array, traits) in enumerate(zip(call.arrays, contract.traits)):
        name = call.names[at]
        for shift in (3, 1000) if has(traits, Consecutive) and array.itemsize >= 4 else ():
            yield contract.edited(call, [at], partial(np.add, shift)), f"{name} greater by {shift}"
        partition = partition_in(traits)
        for length in (8, 16, 32, 64) if partition and len(partition.lengths(array)) > 1 else ():
            assert partition is not None
            yield _of_length(call, at, partition, 0, length), f"part 0 of {name} of length {length}"


def _with_values(values: list[int], ordered: bool, x: Array) -> Array:
    flat = x.reshape(-1)
    for place, value in enumerate(values):
        if value not in flat:
            flat[np.abs(flat - value).argmin() if ordered else place] = value
    return x


def _one_fewer(x: Array) -> Array:
    values = np.unique(x)
    return np.where(x == values[len(values) // 2], values[max(len(values) // 2 - 1, 0)], x)


def depends_on_order(task: Task, call: Call) -> bool:
    """Whether repeats made the reference's answer depend on their order, as when the last write wins."""

    def is_indifferent(given: Call, at: int) -> bool:
        size = given.arrays[at].shape[0]
        arrays = [each[::-1].copy() if each.shape[:1] == (size,) else each for each in given.arrays]
        both = [outputs_on(replace(task, assume=None), each) for each in (given, given.with_arrays(arrays))]
        first, second = ([np.sort(each, None) for each in outputs or ()] for outputs in both)
        return alike(first, second, 1e-9)

    def axis_of_repeats_matters(at: int) -> bool:
        apart = np.arange(call.arrays[at].size).reshape(call.arrays[at].shape).astype(call.arrays[at].dtype)
        return is_indifferent(call.with_array(at, apart), at) and not is_indifferent(call, at)

    return any(map(axis_of_repeats_matters, indices_in(contract_of(task.call), call)))


def empty_sequences(task: Task, call: Call) -> Iterator[Made]:
    contract = contract_of(task.call)
    for at, (array, traits) in enumerate(zip(call.arrays, contract.traits)):
        name = call.names[at]
        if (partition := partition_in(traits)) and (count := len(partition.lengths(array))) > 1:
            for part, left in dict.fromkeys([(count // 2, 1), (count // 2, 0), (0, 0), (count - 1, 0)]):
                yield _of_length(call, at, partition, part, left), f"part {part} of {name} of length {left}"
        elif (
            at in indices_in(contract, call)
            and array.ndim == 1
            and array.min() > 0
            and not has(traits, Sorted)
        ):
            for length in (1, 0):
                yield contract.edited(call, [at], partial(_put, np.s_[1:2], length)), f"{name}[1] = {length}"


def _of_length(call: Call, at: int, partition: Partition, part: int, left: int) -> Call | None:
    before = partition.lengths(call.arrays[at])
    lengths = before.copy()
    other = (
        part - 1 if left < before[part] else int(np.where(np.arange(len(before)) == part, 0, before).argmax())
    )
    lengths[other] += lengths[part] - left
    lengths[part] = left
    if before[part] == left or lengths[other] < 1:
        return None
    # An argument such as `max_seqlen` must still be enough.
    limits = {
        path: int(lengths.max())
        for path, value in plain_arguments(call).items()
        if type(value) is int and value == before.max() and path not in AXIS_ARGUMENTS
    }
    return with_arguments(call, limits).with_array(at, partition.of_lengths(lengths).astype(before.dtype))


def mask_levels(contract: Contract, call: Call, at: int) -> list[float]:
    """The values that would mask an element if this input is a mask. Either of two may be the one."""
    array = call.arrays[at]
    if at in (*call.pinned, *call.wrt) or array.size < 2 or dtype_of(array).complex:
        return []
    values = widen(array)
    if dtype_of(array).inexact and values.min() <= MASKING:
        return [float(values.min())]
    if is_constant(values):
        return [1 - float(values.flat[0])] * bool(values.flat[0] == 1 or array.dtype.kind == "b")
    two_valued = has(contract.traits[at], Levels) or not dtype_of(array).inexact
    return [0, 1] * bool(two_valued and (values.min(), values.max()) == (0, 1))


def masks(task: Task, call: Call, at: int, only_runs: bool = False) -> Iterator[Made]:
    contract, name, width = contract_of(task.call), call.names[at], call.arrays[at].shape[-1]
    constant = is_constant(call.arrays[at])
    for level in mask_levels(contract, call, at):
        shown = bool(level) if call.arrays[at].dtype.kind == "b" else f"{level:g}"
        # An example that masks nothing does not say whether padding may come first.
        run = (
            ("the end of some rows", np.s_[::2, -(width // 3 or 1) :])
            if constant
            else ("the start of some rows", np.s_[::2, : 3 * width // 4])
        )
        for words, where in [run, *[("a whole row", np.s_[-1])] * (not only_runs)]:
            yield (
                contract.without(at, InEveryRow, Diagonal).edited(
                    call, [at], partial(_in_rows, where, level)
                ),
                f"{words} of {name} set to {shown}",
            )


def _in_rows(where: Any, value: float, x: Array) -> Array:
    x.reshape(-1, x.shape[-1])[where] = value
    return x
