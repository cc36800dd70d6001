"""Which sizes of a call are free, found by asking the reference."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.finding import Sample
from harness.oracles.protocol import Oracle
from harness.variants.contract import Contract, example_contract
from harness.variants.resizing import Group, equal_axes, names_size, resized, size_groups, strands, with_sizes
from harness.variants.validity import answer, asks_the_cpu, assumed, is_valid, is_valid_on_the_cpu

_LARGEST_PART, _MOST_TRIES = 3, 24
_LARGE = 1 << 16
# Most variants run on a copy whose tensors have at most this many elements.
REDUCED_SIZE = 4096
_ROUND_SIZES = (1024, 64, 32, 16, 8, 4, 2)
_MULTIPLES = (*range(1, 17), 32, 64, 128)


def accepts(oracle: Oracle, call: Call | None) -> bool:
    return call is not None and answer(oracle, call) is not None


def largest_tensor(call: Call) -> int:
    return max((array.size for at, array in enumerate(call.arrays) if at not in call.pinned), default=0)


def cut_down(
    task: Task, call: Call, limit: int, ladder: Sequence[int] = _ROUND_SIZES, contract: Contract | None = None
) -> Call:
    """A valid call with its sizes cut along `ladder`, until no tensor has more than `limit` elements."""
    if largest_tensor(call) <= limit:
        return call
    contract = contract or example_contract(task)
    if largest_tensor(call) > _LARGE:
        cuts = _in_one_cut(call, limit, ladder, contract)
        call = next((each for each in cuts if is_valid_on_the_cpu(task, each)), call)
    # A size that the reference refuses to change twice, such as a layer's width, is not asked about again.
    refusals: list[Group] = []
    for size in ladder:
        tried: set[Group] = set()
        while largest_tensor(call) > limit:
            groups = size_groups(call, contract) if may_part(task) else equal_axes(call, contract)
            groups = [
                each for each in groups if each.size > size and each not in tried and refusals.count(each) < 2
            ]
            if not groups:
                break
            group = max(groups, key=lambda each: (each.size, len(each.axes)))
            tried.add(group)
            sizes = (
                each * size for each in _MULTIPLES[: None if task.assume else 1] if each * size < group.size
            )
            calls = (
                each for new in sizes for each in resized(call, group, new, contract) if assumed(task, each)
            )
            smaller = next((each for each in itertools.islice(calls, 2) if is_valid(task, each)), None)
            refusals += [] if smaller else [group]
            call = smaller or call
    return call


def _in_one_cut(call: Call, limit: int, ladder: Sequence[int], contract: Contract) -> Iterator[Call]:
    """Every size cut at once, then all but one or two, so that the reference is not run at a large size."""
    groups = [replace(each, in_arguments=names_size(call, each.size)) for each in equal_axes(call, contract)]
    groups = [each for each in groups if each.size > min(ladder)]
    kept = (
        each for count in range(min(3, len(groups))) for each in itertools.combinations(groups[::-1], count)
    )
    for fixed in itertools.islice(kept, _MOST_TRIES):
        sizes: dict[Group, int] = {}
        for size, group in itertools.product(ladder, sorted(groups, key=lambda each: -each.size)):
            if group not in fixed and group.size > size and input_elements(call, sizes) > limit:
                sizes[group] = size
        if sizes and (cut := with_sizes(call, sizes, contract)):
            yield Sample("shapes", cut).on_host().call


def input_elements(call: Call, sizes: Mapping[Group, int]) -> int:
    """Of the largest input, at these sizes. A group may hold several of its axes, as a cube's sides."""
    new = {axis: size for group, size in sizes.items() for axis in group.axes}
    return max(
        math.prod(new.get((position, axis), old) for axis, old in enumerate(array.shape))
        for position, array in enumerate(call.arrays)
        if position not in call.pinned
    )


def may_part(task: Task) -> bool:
    """With no reference, nothing refuses tensors that do not fit, and a raw kernel would read past one."""
    oracle, alone = task.oracle, len(task.call.arrays) - len(task.call.pinned) == 1
    return alone or ((oracle.independent or oracle.checks_shapes) and asks_the_cpu(task))


def near(task: Task, call: Call, sizes: Mapping[Group, int], group: Group) -> Iterator[Call]:
    """The call at these sizes, and then with `group` at the next multiple of its size that may suit."""
    size, contract = sizes[group], example_contract(task)
    # An op that splits the axis in two takes only even sizes.
    multiples = _MULTIPLES if task.assume and size else (1, 2) if size % 2 else (1,)
    affordable = (each for each in multiples if each <= 2 or each * size <= max(1024, 2 * group.size))
    calls = (with_sizes(call, {**sizes, group: each * size}, contract) for each in affordable)
    return itertools.islice((each for each in calls if each and assumed(task, each)), 1 + size % 2)


def dimensions(task: Task, call: Call) -> tuple[list[Group], list[Group]]:
    """The sets of equal axes that can change together, and their smallest parts that can change alone."""
    wholes, parts = [], []
    for group in equal_axes(call, example_contract(task)):
        # An axis of size 1 would be accepted on its own, by broadcasting.
        found = _parts(task, call, group) if may_part(task) and group.size > 1 else []
        whole = _free(task, call, group)
        parts += found
        wholes += [whole] if whole and not any(each.axes == whole.axes for each in found) else []
    return wholes, parts


def _free(task: Task, call: Call, group: Group, tries: int = 2) -> Group | None:
    # At a size that no other axis has, so that it does not fit by chance.
    taken = {size for array in call.arrays for size in array.shape}
    size = next(each for each in itertools.count(group.size + 1) if each not in taken)
    forms = [group, replace(group, in_arguments=True)][: 1 + names_size(call, group.size)]
    for form in forms:
        calls = near(task, call, {form: size}, form)
        if any(is_valid(task, each) for each in itertools.islice(calls, tries)):
            return form
    for form in forms if tries > 1 and (group.size > 1 or not _would_broadcast(call, group, 2)) else ():
        if is_valid(task, with_sizes(call, {form: 2 * group.size}, example_contract(task))):
            return form
    return None


def _would_broadcast(call: Call, group: Group, size: int) -> bool:
    from_the_end = {axis - call.arrays[position].ndim for position, axis in group.axes}
    return any(
        each.shape[axis] == size for each in call.arrays for axis in from_the_end if each.ndim >= -axis
    )


def _parts(task: Task, call: Call, group: Group) -> list[Group]:
    left, found, tries = strands(call, group), [], 0
    for count in range(1, min(_LARGEST_PART, len(left) - 1) + 1):
        for chosen in itertools.combinations(left, count):
            if tries < _MOST_TRIES and set(chosen) < set(left):
                tries += 1
                if part := _free(task, call, Group(group.size, tuple(sorted(sum(chosen, ())))), tries=1):
                    found.append(part)
                    left = [each for each in left if each not in chosen]
    rest = _free(task, call, Group(group.size, tuple(sorted(sum(left, ()))))) if found else None
    return [*found, rest] if rest else found
