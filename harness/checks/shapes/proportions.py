"""Sizes varied in relation to each other: equal ones apart, unequal ones alike, and linked ones together."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, combinations, islice, product

from harness.checks.shapes.axes import RESIZED, RESIZING, Axes, resized
from harness.variants import excuses
from harness.variants.dimensions import MANY_SIZES, Sizes, may_part
from harness.variants.resizing import Group, strands
from harness.variants.variant import LeftOut, Trial, Trials, always, variant

_MOST_CALLS, _MOST_TRIES, _MOST_ELEMENTS = 8, 16, 1 << 15


def _valid(axes: Axes, *plans: Sizes) -> Iterator[Trial]:
    """A trial for each of the plans that the reference takes."""
    for sizes in plans:
        if call := axes.valid_at(sizes, _MOST_ELEMENTS):
            pairs = enumerate(zip(call.arrays, axes.call.arrays))
            yield resized(call, [at for at, (new, old) in pairs if new.shape != old.shape])


@variant("unequal-sizes", RESIZED, view=Axes, is_outside=always, excuses=[excuses.EQUAL_SIZES])
def unequal(axes: Axes) -> Trials:
    """Sizes that are equal in the example differ: fewer queries than keys, or more query heads."""
    groups = list(filter(axes.may_split, axes.generic(axes.finest))) if axes.task.oracle.independent else []
    if groups[MANY_SIZES:]:
        yield LeftOut("unequal-sizes (further sizes)", f"only {MANY_SIZES} sizes are parted")
    for group in groups[:MANY_SIZES]:
        counts = Counter(position for position, _ in group.axes)
        once = [axis for axis in group.axes if counts[axis[0]] == 1]
        # A mask has the queries' axis first.
        firsts = [min(axis for axis in group.axes if axis[0] == at) for at in counts if counts[at] > 1]
        for count in range(1, min(len(once), 3)):
            first = Group(group.size, (*once[:count], *firsts))
            rest = Group(group.size, tuple(axis for axis in group.axes if axis not in first.axes))
            # No size is 1, which would fit by broadcasting.
            few = max(2, group.size // 4 * 2)
            trials = _valid(axes, {first: few, rest: 2 * few + 2}, {first: 2 * few, rest: few})
            yield from islice((trial for trial in trials if not axes.ignores_surplus(trial.call, group)), 1)


@variant("equal-sizes", RESIZED, view=Axes, excuses=RESIZING)
def equal(axes: Axes) -> Trials:
    """One axis is as long as another, which misleads a function that tells axes apart by size."""
    sizes = sorted({size for array in axes.call.arrays for size in array.shape if 2 < size <= 128})
    groups = axes.generic(axes.finest)
    plans = [{group: size} for size in sizes for group in groups if size != group.size]
    return islice(_valid(axes, *plans[:_MOST_TRIES]), _MOST_CALLS)


@variant("linked-sizes", RESIZED, view=Axes)
def linked(axes: Axes) -> Trials:
    """Sizes that can only change together, as those of packed weights and their input, or of bin edges."""
    if not may_part(axes.task):
        return
    free = {axis.group.size for axis in axes.all}
    fixed = [group for group in axes.equal_axes if group.size > 1 and group.size not in free]
    if axes.task.oracle.independent:
        # A size that cannot grow alone may still end inside its last block.
        yield from _valid(axes, *({group: group.size - 2} for group in fixed if group.size > 8))
    done: set[Group] = set()
    for groups in islice(chain(combinations(fixed, 2), combinations(fixed, 3)), _MOST_TRIES):
        least, most = min(group.size for group in groups), max(group.size for group in groups)
        ratios = [{group: group.size * halves // 2 for group in groups} for halves in (4, 3, 1, 10, 34)]
        steps = [{group: group.size - least + n for group in groups} for n in (least + 1, 1, 2, 64, 65, 257)]
        ladders = (ratios, steps) if most - least <= 2 else (ratios,)
        for ladder in ladders if done.isdisjoint(groups) else ():
            if any(_valid(axes, ladder[0])):
                done.update(groups)
                yield from _valid(axes, *ladder)


@variant("size-ratios", RESIZED, view=Axes)
def in_other_ratios(axes: Axes) -> Trials:
    """Other ratios where one size must divide another, as key heads divide query heads."""
    groups = axes.equal_axes
    ones = [Group(1, strand) for group in groups if group.size == 1 for strand in strands(axes.call, group)]
    pairs = product([*ones, *(group for group in groups if group.size > 1)], groups)
    dividing = ((few, many) for few, many in pairs if few.size < many.size and many.size % few.size == 0)
    for few, many in islice(dividing, _MOST_TRIES) if may_part(axes.task) else ():
        if not any(_valid(axes, {few: 6, many: 8})) and any(_valid(axes, {few: 6, many: 12})):
            doubled = {few: few.size, many: 2 * many.size}
            yield from _valid(axes, {few: 2, many: 6}, {few: 3, many: 6}, doubled)
