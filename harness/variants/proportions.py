"""Sizes varied in relation to each other: equal ones apart, unequal ones alike, and linked ones together."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from harness.judge.task import Task
from harness.model.call import Call
from harness.variants.contract import contract_of
from harness.variants.dimensions import input_elements, may_part
from harness.variants.resizing import Group, equal_axes, strands, with_sizes
from harness.variants.validity import is_valid

_MOST_CALLS, _MOST_TRIES, _MOST_ELEMENTS = 8, 16, 1 << 15


def _valid(task: Task, call: Call, sizes: Mapping[Group, int]) -> Call | None:
    if min(sizes.values()) < 1 or input_elements(call, sizes) > _MOST_ELEMENTS:
        return None
    made = with_sizes(call, sizes, contract_of(task.call))
    return made if is_valid(task, made) else None


def unequal(task: Task, call: Call, groups: Sequence[Group]) -> Iterator[Call]:
    """Fewer queries than keys, or else more heads of queries than of keys."""
    for group in groups if may_part(task) and task.oracle.independent else ():
        counts = Counter(position for position, _ in group.axes)
        once = [each for each in group.axes if counts[each[0]] == 1]
        # A mask has the queries' axis first.
        firsts = [min(each for each in group.axes if each[0] == at) for at in counts if counts[at] > 1]
        for count in range(1, min(len(once), 3)) if group.size > 1 else ():
            first = Group(group.size, (*once[:count], *firsts))
            rest = Group(group.size, tuple(each for each in group.axes if each not in first.axes))
            # No size is 1, which would fit by broadcasting.
            few = max(2, group.size // 4 * 2)
            plans = ({first: few, rest: 2 * few + 2}, {first: 2 * few, rest: few})
            yield from itertools.islice(filter(None, (_valid(task, call, each) for each in plans)), 1)


def equal(task: Task, call: Call, groups: Sequence[Group]) -> Iterator[Call]:
    """A function that tells its axes apart by their sizes then takes the wrong one."""
    sizes = sorted({size for each in call.arrays for size in each.shape if 2 < size <= 128})
    plans = ({group: size} for size in sizes for group in groups if size != group.size)
    calls = (_valid(task, call, each) for each in itertools.islice(plans, _MOST_TRIES))
    return itertools.islice(filter(None, calls), _MOST_CALLS)


def linked(task: Task, call: Call, free: Sequence[Group]) -> Iterator[Call]:
    """Sizes that cannot change alone: in a ratio, as packed weights are, or a step apart, as edges are."""
    fixed = [
        each
        for each in equal_axes(call, contract_of(task.call))
        if each.size > 1 and all(each.size != other.size for other in free)
    ]
    # A size that cannot grow alone may still end inside its last block.
    ragged = (_valid(task, call, {each: each.size - 2}) for each in fixed if each.size > 8)
    yield from filter(None, ragged) if may_part(task) and task.oracle.independent else ()
    sets = (each for count in (2, 3) for each in itertools.combinations(fixed, count))
    done: set[Group] = set()
    for groups in itertools.islice(sets, _MOST_TRIES) if may_part(task) else ():
        least, most = min(each.size for each in groups), max(each.size for each in groups)
        ladders = [
            [{each: each.size * halves // 2 for each in groups} for halves in (4, 3, 1, 10, 34)],
            [{each: each.size - least + size for each in groups} for size in (least + 1, 1, 2, 64, 65, 257)],
        ]
        for ladder in ladders[: 1 + (most - least <= 2)] if done.isdisjoint(groups) else ():
            if _valid(task, call, ladder[0]):
                done.update(groups)
                yield from filter(None, (_valid(task, call, each) for each in ladder))


def in_other_ratios(task: Task, call: Call) -> Iterator[Call]:
    """Where one size must divide another, as the heads of keys divide those of queries."""
    groups = equal_axes(call, contract_of(task.call))
    ones = [Group(1, axes) for each in groups if each.size == 1 for axes in strands(call, each)]
    pairs = (
        (few, many)
        for few in [*ones, *(each for each in groups if each.size > 1)]
        for many in groups
        if few.size < many.size and many.size % few.size == 0
    )
    for few, many in itertools.islice(pairs, _MOST_TRIES) if may_part(task) else ():
        if not _valid(task, call, {few: 10, many: 14}) and _valid(task, call, {few: 10, many: 20}):
            plans = ({few: 2, many: 6}, {few: 3, many: 6}, {few: few.size, many: 2 * many.size})
            yield from filter(None, (_valid(task, call, each) for each in plans))
