"""Sizes varied in relation to each other: equal ones apart, unequal ones alike, and linked ones together."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from harness.checks.shapes.axes import Axes
from harness.model.call import Call
from harness.variants.contract import example_contract
from harness.variants.dimensions import input_elements, may_part
from harness.variants.resizing import Group, equal_axes, strands
from harness.variants.validity import is_valid

_MOST_CALLS, _MOST_TRIES, _MOST_ELEMENTS = 8, 16, 1 << 15


def _valid(axes: Axes, sizes: Mapping[Group, int]) -> Call | None:
    if min(sizes.values()) < 1 or input_elements(axes.call, sizes) > _MOST_ELEMENTS:
        return None
    return call if is_valid(axes.task, call := axes.with_sizes(sizes)) else None


def unequal(axes: Axes) -> Iterator[Call]:
    """Fewer queries than keys, or else more heads of queries than of keys."""
    for group in axes.generic(axes.finest) if may_part(axes.task) and axes.task.oracle.independent else ():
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
            yield from itertools.islice(filter(None, (_valid(axes, each) for each in plans)), 1)


def equal(axes: Axes) -> Iterator[Call]:
    """A function that tells its axes apart by their sizes then takes the wrong one."""
    sizes = sorted({size for array in axes.call.arrays for size in array.shape if 2 < size <= 128})
    groups = axes.generic(axes.finest)
    plans = ({group: size} for size in sizes for group in groups if size != group.size)
    calls = (_valid(axes, each) for each in itertools.islice(plans, _MOST_TRIES))
    return itertools.islice(filter(None, calls), _MOST_CALLS)


def linked(axes: Axes) -> Iterator[Call]:
    """Sizes that cannot change alone: in a ratio, as packed weights are, or a step apart, as edges are."""
    fixed = [
        each
        for each in equal_axes(axes.call, example_contract(axes.task))
        if each.size > 1 and all(each.size != axis.group.size for axis in axes.all)
    ]
    # A size that cannot grow alone may still end inside its last block.
    ragged = (_valid(axes, {each: each.size - 2}) for each in fixed if each.size > 8)
    yield from filter(None, ragged) if may_part(axes.task) and axes.task.oracle.independent else ()
    sets = (each for count in (2, 3) for each in itertools.combinations(fixed, count))
    done: set[Group] = set()
    for groups in itertools.islice(sets, _MOST_TRIES) if may_part(axes.task) else ():
        least, most = min(each.size for each in groups), max(each.size for each in groups)
        ladders = [
            [{each: each.size * halves // 2 for each in groups} for halves in (4, 3, 1, 10, 34)],
            [{each: each.size - least + size for each in groups} for size in (least + 1, 1, 2, 64, 65, 257)],
        ]
        for ladder in ladders[: 1 + (most - least <= 2)] if done.isdisjoint(groups) else ():
            if _valid(axes, ladder[0]):
                done.update(groups)
                yield from filter(None, (_valid(axes, each) for each in ladder))


def in_other_ratios(axes: Axes) -> Iterator[Call]:
    """Where one size must divide another, as the heads of keys divide those of queries."""
    groups = equal_axes(axes.call, example_contract(axes.task))
    ones = [Group(1, strand) for group in groups if group.size == 1 for strand in strands(axes.call, group)]
    pairs = (
        (few, many)
        for few in [*ones, *(each for each in groups if each.size > 1)]
        for many in groups
        if few.size < many.size and many.size % few.size == 0
    )
    for few, many in itertools.islice(pairs, _MOST_TRIES) if may_part(axes.task) else ():
        if not _valid(axes, {few: 10, many: 14}) and _valid(axes, {few: 10, many: 20}):
            plans = ({few: 2, many: 6}, {few: 3, many: 6}, {few: few.size, many: 2 * many.size})
            yield from filter(None, (_valid(axes, each) for each in plans))
