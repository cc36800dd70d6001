"""Which sizes of a call are free, found by asking the reference."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.inputs.resizing import Group, equal_axes, names_size, resized, size_groups, with_sizes
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.oracles.protocol import Oracle

_LARGEST_PART, _MOST_TRIES = 3, 48


def accepts(oracle: Oracle, call: Call | None) -> bool:
    if call is None:
        return False
    try:
        oracle.evaluate(call.with_wrt(()), [widen(array) for array in call.arrays])
    except Exception:
        return False
    return True


def largest_tensor(call: Call) -> int:
    return max((array.size for at, array in enumerate(call.arrays) if at not in call.pinned), default=0)


def cut_down(oracle: Oracle, call: Call, limit: int) -> Call:
    """The call with its sizes cut to powers of two, until no tensor has more than `limit` elements."""
    for size in (1024, 64, 32, 16, 8, 4, 2):
        refused: set[Group] = set()
        while largest_tensor(call) > limit:
            groups = [each for each in size_groups(call) if each.size > size and each not in refused]
            if not groups:
                break
            group = max(groups, key=lambda each: (each.size, len(each.axes)))
            refused.add(group)
            call = next((each for each in resized(call, group, size) if accepts(oracle, each)), call)
    return call


def dimensions(oracle: Oracle, call: Call) -> tuple[list[Group], list[Group]]:
    """The sets of equal axes that can change together, and their smallest parts that can change alone."""
    wholes, parts = [], []
    # With no reference, nothing would refuse tensors that do not fit, and a raw kernel would read past one.
    may_part = oracle.independent or len(call.arrays) - len(call.pinned) == 1 or oracle.checks_shapes
    for group in equal_axes(call):
        # An axis of size 1 would be accepted on its own, by broadcasting.
        found = _parts(oracle, call, group) if may_part and group.size > 1 and len(group.axes) > 1 else []
        whole = _free(oracle, call, group, (group.size + 1, 2 * group.size))
        parts += found
        wholes += [whole] if whole and not any(each.axes == whole.axes for each in found) else []
    return wholes, parts


def _free(oracle: Oracle, call: Call, group: Group, sizes: Iterable[int]) -> Group | None:
    forms = [group, replace(group, in_arguments=True)][: 1 + names_size(call, group.size)]
    return next(
        (each for size in sizes for each in forms if accepts(oracle, with_sizes(call, {each: size}))), None
    )


def _parts(oracle: Oracle, call: Call, group: Group) -> list[Group]:
    left: Sequence[tuple[int, int]] = group.axes
    found, tries = [], 0
    for count in range(1, min(_LARGEST_PART, len(left) - 1) + 1):
        for axes in itertools.combinations(left, count):
            if tries < _MOST_TRIES and set(axes) < set(left):
                tries += 1
                if part := _free(oracle, call, Group(group.size, axes), [group.size + 1]):
                    found.append(part)
                    left = [each for each in left if each not in axes]
    rest = (
        _free(oracle, call, Group(group.size, tuple(left)), (group.size + 1, 2 * group.size))
        if found
        else None
    )
    return [*found, rest] if rest else found
