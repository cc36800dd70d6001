"""Other contents for labels, indices and sequence lengths."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.checks.values.inputs import LONG_ROW, LONG_SEGMENT, Inputs, value_variant
from harness.checks.values.options import with_options
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.result import Reason
from harness.variants import excuses
from harness.variants.arguments import in_words, parameter_of, plain_arguments, with_arguments
from harness.variants.indexing import declared_labels, has_a_new_zero, indices_in
from harness.variants.integers import Consecutive, Distinct, Partition, Starts
from harness.variants.resizing import AXIS_ARGUMENTS, partition_in
from harness.variants.roles import USUAL_IGNORED_LABEL, roles_of
from harness.variants.traits import Sorted, has
from harness.variants.validity import alike, outputs_on, refuses_harmlessly
from harness.variants.variant import EXTREME, Trial, Trials

_PROMPT = 150


def _needs_the_cpu(task: Task) -> str | None:
    """For values that only the reference can rule out. On a device, its assert would outlast the call."""
    has_integers = any(array.dtype.kind == "i" for array in task.call.arrays)
    return Reason.NEEDS_CPU if has_integers and not refuses_harmlessly(task) else None


@value_variant("ignored-labels", excuses=[excuses.UNKNOWN_LABEL], skip_reason=_needs_the_cpu)
@with_options
def ignored_labels(inputs: Inputs) -> Trials:
    """A third of the labels, all, and a long run are one that the reference ignores, as an `ignore_index`."""
    task, call, declared = inputs.task, inputs.call, declared_labels(inputs.task.call)
    for at in indices_in(inputs.contract, call):
        loose, name, role = inputs.contract.without(at, Distinct), call.names[at], roles_of(task)[at]
        # Where the ops show nothing, the reference is asked about the usual label.
        guessed = [USUAL_IGNORED_LABEL] if role.opaque and task.treatment.infers_contract else []
        named = [label for label in sorted(role.labels) if label < 0 or label in (*declared, *role.ignored)]
        for label in dict.fromkeys([*declared[:3], *named[:3], *guessed]):
            # On a device, a kernel that does not know a label would trip an assert.
            if label not in declared and call.device != "cpu":
                continue
            certain = label in role.ignored or (label in named and label < 0)
            if certain or _is_special(task, call, at, label, label in declared):
                for where, words in ((np.s_[1::3], "a third"), (np.s_[:], "all")):
                    labelled = loose.edited(call, [at], partial(_put, where, label))
                    yield Trial(labelled, f"with {words} of {name} set to {label}")
                # As behind a prompt, so that the chunks of a kernel have unequal counts of labels.
                if task.treatment.looks_inside and (longer := inputs.with_long_rows(at)):
                    labelled = loose.edited(longer, [at], partial(_put, np.s_[:_PROMPT], label))
                    words = f"the first {_PROMPT} of {name} set to {label}, in rows of {LONG_ROW}"
                    yield Trial(labelled, f"with {words}")
        for change in _other_labels(inputs, at):
            labelled = loose.edited(call, [at], partial(_put, np.s_[1::3], *change.values()))
            detail = f"{in_words(change)}, and a third of {name} too"
            yield Trial(labelled and with_arguments(labelled, change), detail)


def _other_labels(inputs: Inputs, at: int) -> Iterator[dict[str, Any]]:
    """The changes that have passed, of an argument that names the label to ignore."""
    task, own = inputs.task, plain_arguments(inputs.call, [int])
    for path, label in inputs.sound_values():
        named = re.search("(pad(ding)?|ignore)_(idx|index|id)$", parameter_of(task, path))
        is_label = named or (own.get(path) in roles_of(task)[at].ignored and path not in AXIS_ARGUMENTS)
        if is_label and type(label) is int and 0 <= label <= inputs.call.arrays[at].max():
            yield {path: label}


def _put(where: slice, value: float, x: Array) -> Array:
    x.reshape(-1)[where] = value
    return x


def _is_special(task: Task, call: Call, at: int, label: int, declared: bool) -> bool:
    """Whether the reference takes the label, and not merely as it takes any number."""
    array = call.arrays[at]

    def outputs(value: int) -> Sequence[Array] | None:
        fits = np.iinfo(array.dtype).min <= value <= np.iinfo(array.dtype).max
        return outputs_on(task, call.with_array(at, _put(np.s_[1::3], value, array.copy()))) if fits else None

    if (array == label).any():
        return True
    if (found := outputs(label)) is None:
        return False
    if label >= 0:
        return bool(label <= array.max()) or outputs(label + 1) is None
    sizes = {size for x in call.arrays for size in x.shape if size > array.max() and size >= -label}
    if any(alike(outputs(label + size), found, 1e-12) for size in sorted(sizes)[:3]):
        return False
    return not alike(outputs(label - 1), found, 1e-12) or (declared and label == USUAL_IGNORED_LABEL)


@value_variant("repeated-indices", excuses=[excuses.ORDER_OF_REPEATS])
@with_options
def repeated_indices(inputs: Inputs) -> Trials:
    """Indices repeat, which leaves others unused; one segment has 600. A row with no repeats gets none."""
    call, contract = inputs.call, inputs.contract
    for at in indices_in(contract, call):
        array, name, loose = call.arrays[at], call.names[at], contract.without(at, Distinct)
        if array.max() > 1 and not (array.min() < -1 and np.unique(array[array < 0]).size > 1):
            change = _one_fewer if has(contract.traits[at], Sorted) else _some_repeats
            yield Trial(loose.edited(call, [at], change), f"with repeats in {name}")
            uniform = loose.edited(call, [at], _all_alike)
            yield Trial(uniform, f"with the first entry of {name} in every place")
    for at in indices_in(contract, call):
        if call.arrays[at].ndim <= 2 and (longer := inputs.with_long_rows(at, LONG_SEGMENT, axis=0)):
            # Equal rows, such as routes to experts, make a backward add equal terms, whose roundings pile up.
            longer = longer if call.arrays[at].ndim == 1 else longer.with_wrt(())
            detail = f"with one entry in all {LONG_SEGMENT} places of {longer.names[at]}"
            yield Trial(contract.without(at, Distinct).edited(longer, [at], _all_alike), detail)


def _one_fewer(x: Array) -> Array:
    values = np.unique(x)
    return np.where(x == values[len(values) // 2], values[max(len(values) // 2 - 1, 0)], x)


def _some_repeats(x: Array) -> Array:
    rows = x.squeeze()
    # In other columns, as two rows may be the ends of a graph's edges.
    rows[1::2] = np.roll(rows[0], 1) if rows.ndim > 1 else rows[0]
    return x


def _all_alike(x: Array) -> Array:
    rows = x.squeeze()
    rows[:] = rows[0]
    return x


@value_variant("boundaries", skip_reason=_needs_the_cpu)
@with_options
def boundaries(inputs: Inputs) -> Trials:
    """Lengths and indices lie at the ends of blocks and of their range, and positions start later, by
    another amount in each row."""
    call, contract = inputs.call, inputs.contract
    for at in indices_in(contract, call):
        for values in _boundary_values(call, call.arrays[at]):
            change = partial(_with_values, values, has(contract.traits[at], Sorted))
            yield inputs.edited([at], change, f"{', '.join(map(str, values))} in {{}}")
    for at, (array, traits) in enumerate(zip(call.arrays, contract.traits)):
        for shift in (3, 1000) if has(traits, Consecutive) and array.itemsize >= 4 else ():
            yield inputs.edited([at], partial(np.add, shift), f"{{}} greater by {shift}")
        if has(traits, Consecutive) and array.ndim == 2 and len(array) > 1 and (array == array[0]).all():
            yield inputs.edited([at], lambda x: x + np.arange(len(x))[:, None] % 3, "other rows in {}")
        if (partition := partition_in(traits)) and len(partition.lengths(array)) > 1:
            yield from (_of_length(call, at, partition, 0, length) for length in (8, 16, 32, 64))


def _boundary_values(call: Call, array: Array) -> list[list[int]]:
    """In groups, each of which fits into the array."""
    sizes = sorted({size for x in call.arrays for size in x.shape if size > 1})
    counts = plain_arguments(call, [int]).values()
    if (highest := int(array.max())) <= 1:
        # Offsets that all start at zero.
        return [[1]] if array.ndim == 1 and not array.any() else []
    limit = next((size for size in sizes if size > highest), min(highest + 1, np.iinfo(array.dtype).max))
    limit = min([limit, *(count for count in counts if count > highest)])
    if array.ndim == 1 and array.min() > 0 and highest in sizes:
        # These may be lengths, of which one fills its axis already.
        limit = highest + 1
    ends = [end for end in dict.fromkeys([64, 32, 16, 8, *sizes[::-1], 4]) if end <= highest][:6]
    inside = [*ends, *(end + step for end in ends[:2] for step in (1, -1) if end < highest)]
    groups = [inside[start : start + array.size] for start in range(0, len(inside), array.size)][:3]
    groups.append([limit - 1])
    if array.ndim > 1:
        groups.append([0])
    elif array.min() > 0 and highest not in sizes:
        # These may be lengths, which reach the size itself.
        groups.append([limit])
    return groups


def _with_values(values: list[int], ordered: bool, x: Array) -> Array:
    flat = x.reshape(-1)
    for place, value in enumerate(values):
        if value not in flat:
            flat[np.abs(flat - value).argmin() if ordered else place] = value
    return x


@value_variant(
    "empty-sequence",
    EXTREME,
    is_outside=has_a_new_zero,
    excuses=[excuses.EMPTY_ROW],
    skip_reason=_needs_the_cpu,
)
@with_options
def empty_sequence(inputs: Inputs) -> Trials:
    """A packed sequence, a bag or a component of a nested tensor has length 1 or 0."""
    call, contract = inputs.call, inputs.contract
    for at, (array, traits) in enumerate(zip(call.arrays, contract.traits)):
        if (partition := partition_in(traits)) and (count := len(partition.lengths(array))) > 1:
            for part, length in dict.fromkeys([(count // 2, 1), (count // 2, 0), (0, 0), (count - 1, 0)]):
                yield _of_length(call, at, partition, part, length)
        elif has(traits, Starts) and not _names_rows(inputs, at):
            for part in range(min(2, array.size - 1)):
                empty = partial(_put, np.s_[part + 1 : part + 2], array[part])
                emptied = contract.without(at, Starts).edited(call, [at], empty)
                yield Trial(emptied, f"with part {part} of {call.names[at]} of length 0")
        elif at in indices_in(contract, call) and array.ndim == 1 and array.min() > 0:
            for length in () if has(traits, Sorted) else (1, 0):
                yield inputs.edited([at], partial(_put, np.s_[1:2], length), f"{{}}[1] = {length}")


def _names_rows(inputs: Inputs, at: int) -> bool:
    """Sorted indices may look like offsets, but there is one for each row of another input."""
    rows = {inputs.call.arrays[other].shape[:1] for other in inputs.floating}
    return roles_of(inputs.task)[at].indexes and inputs.call.arrays[at].shape in rows


def _of_length(call: Call, at: int, partition: Partition, part: int, length: int) -> Trial:
    """Another part makes up the difference."""
    before = partition.lengths(call.arrays[at])
    lengths, longest_other = before.copy(), int(np.where(np.arange(len(before)) == part, 0, before).argmax())
    other = part - 1 if length < before[part] else longest_other
    lengths[other] += lengths[part] - length
    lengths[part] = length
    if before[part] == length or lengths[other] < 1:
        return Trial(None)
    # An argument such as `max_seqlen` must still be enough.
    longest = (path for path, value in plain_arguments(call, [int]).items() if value == before.max())
    limits = {path: int(lengths.max()) for path in longest if path not in AXIS_ARGUMENTS}
    changed = with_arguments(call, limits).with_array(at, partition.of_lengths(lengths).astype(before.dtype))
    return Trial(changed, f"with part {part} of {call.names[at]} of length {length}")
