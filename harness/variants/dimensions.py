"""Which sizes of a call are free, found by asking the reference, and cutting a large call down along them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, count, islice, product

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.finding import Sample
from harness.variants.arguments import unpinned
from harness.variants.contract import Contract, example_contract
from harness.variants.resizing import Group, equal_axes, names_size, resized, size_groups, strands, with_sizes
from harness.variants.validity import alike, is_valid, outputs_on, refuses_harmlessly, ruled_out

_LARGEST_PART, _MOST_TRIES = 3, 24
_LARGE = 1 << 16
MANY_SIZES = 16
# Most variants run on a copy whose tensors have at most this many elements.
REDUCED_SIZE = 4096
_ROUND_SIZES = (1024, 64, 32, 16, 8, 4, 2)
_MULTIPLES = (*range(1, 17), 32, 64, 128)
Sizes = Mapping[Group, int]


def largest_tensor(call: Call) -> int:
    return max((array.size for array in unpinned(call).values()), default=0)


def may_part(task: Task) -> bool:
    """With no reference, nothing refuses tensors that do not fit, and a raw kernel would read past one."""
    oracle, alone = task.oracle, len(task.call.arrays) - len(task.call.pinned) == 1
    return alone or ((oracle.independent or oracle.checks_shapes) and refuses_harmlessly(task))


class Resizer:
    """One call of a task at other sizes. It keeps the example's contract, unless it is given another."""

    def __init__(self, task: Task, call: Call, contract: Contract | None = None) -> None:
        self.task, self.call, self.contract = task, call, contract or example_contract(task)
        self.equal_axes = equal_axes(call, self.contract)

    def safe_groups(self) -> list[Group]:
        """Those that are safe to try, whether or not the reference will take them."""
        return size_groups(self.call, self.contract) if may_part(self.task) else self.equal_axes

    def elements(self, sizes: Sizes) -> int:
        """Of the largest input, at these sizes. A group may hold several of its axes, as a cube's sides."""
        new = {axis: size for group, size in sizes.items() for axis in group.axes}
        return max(
            math.prod(new.get((position, axis), old) for axis, old in enumerate(array.shape))
            for position, array in unpinned(self.call).items()
        )

    def at(self, sizes: Sizes) -> Call | None:
        return with_sizes(self.call, sizes, self.contract)

    def valid_at(self, sizes: Sizes, most_elements: float = math.inf) -> Call | None:
        if min(sizes.values()) < 1 or self.elements(sizes) > most_elements:
            return None
        return call if is_valid(self.task, call := self.at(sizes)) else None

    def near(self, sizes: Sizes, group: Group) -> Iterator[Call]:
        """The call at these sizes, and then with `group` at the next multiple of its size that may suit."""
        size = sizes[group]
        # An op that splits the axis in two takes only even sizes.
        multiples = _MULTIPLES if self.task.assume and size else (1, 2) if size % 2 else (1,)
        affordable = (n * size for n in multiples if n <= 2 or n * size <= max(1024, 2 * group.size))
        calls = (self.at({**sizes, group: new}) for new in affordable)
        return islice((call for call in calls if call and not ruled_out(self.task, call)), 1 + size % 2)

    def free_groups(self) -> tuple[list[Group], list[Group]]:
        """The sets of equal axes that can change together, and their smallest parts that can change alone."""
        wholes, parts = [], []
        # The many sizes of a long list change at once, in a way that keeps no ratio and no difference.
        grown = {group: 2 * group.size + 1 for group in self.equal_axes}
        all_free = len(grown) > MANY_SIZES and self.valid_at(grown) is not None
        for group in self.equal_axes:
            found = self._free_parts(group) if self.may_split(group) else []
            parts += found
            whole = group if all_free else self._if_free(group)
            if whole and all(part.axes != whole.axes for part in found) and not self._holds_pairs(whole):
                wholes.append(whole)
        return wholes, parts

    def _holds_pairs(self, group: Group) -> bool:
        """Whether it is the two rows of an edge list, to which the reference reads no third."""
        (at, axis), *others = group.axes
        if others or (group.size, axis) != (2, 0) or self.call.arrays[at].dtype.kind != "i":
            return False
        return alike(outputs_on(self.task, self.at({group: 3})), outputs_on(self.task, self.call), 1e-12)

    def may_split(self, group: Group) -> bool:
        """Not an axis of size 1, which would broadcast, nor rows and their labels, which belong together."""
        arrays = self.call.arrays
        sizes = sorted({size for array in arrays for size in array.shape})
        rows = [arrays[at] for at, axis in group.axes if not axis]
        # Labels count something else than the rows, such as the classes of their logits.
        counted = {next((n for n in sizes if n > x.max()), 0) for x in rows if x.dtype.kind == "i" and x.size}
        labelled = any(
            x.dtype.kind != "i" and x.ndim > 1 and x.shape[-1] in counted - {group.size} for x in rows
        )
        return may_part(self.task) and group.size > 1 and not labelled

    def tolerates(self, part: Group, group: Group) -> bool:
        """Whether the reference drops the part's surplus or, as `zip` does, the surplus rows of the rest."""
        of_rows = group.size > 2 and not any(axis for _, axis in group.axes)
        sizes = [group.size + 1, *[group.size - 1] * of_rows]
        return any(self.ignores_surplus(self.at({part: size}), group) for size in sizes)

    def ignores_surplus(self, call: Call | None, group: Group) -> bool:
        """Whether the reference merely tolerates that some of these tensors are longer, as `gather` does."""
        alone = len({at for at, _ in group.axes}) == 1
        if alone or call is None or (outputs := outputs_on(self.task, call)) is None:
            return False
        arrays, shortest = list(call.arrays), min(call.arrays[at].shape[axis] for at, axis in group.axes)
        for at, axis in group.axes:
            arrays[at] = arrays[at][(slice(None),) * axis + (slice(shortest),)].copy()
        if any(x.dtype.kind in "iu" and x.size and shortest <= x.max() < group.size for x in arrays):
            return False
        return alike(outputs_on(self.task, call.with_arrays(arrays)), outputs, 1e-9)

    def _if_free(self, group: Group, tries: int = 2) -> Group | None:
        # At a size that no other axis has, so that it does not fit by chance.
        taken = {size for array in self.call.arrays for size in array.shape}
        size = next(size for size in count(group.size + 1) if size not in taken)
        forms = [group, replace(group, in_arguments=True)] if names_size(self.call, group.size) else [group]
        for form in forms:
            if any(is_valid(self.task, call) for call in islice(self.near({form: size}, form), tries)):
                return form
        if tries == 1 or (group.size == 1 and _would_broadcast(self.call, group, 2)):
            return None
        return next((form for form in forms if self.valid_at({form: 2 * group.size})), None)

    def _free_parts(self, group: Group) -> list[Group]:
        left, found, tries = strands(self.call, group), [], 0
        # The sides of an image may differ, and yet both have to be multiples of a patch.
        is_square = len({at for at, _ in group.axes}) < len(group.axes)
        for part_size in range(1, min(_LARGEST_PART, len(left) - 1) + 1):
            for chosen in combinations(left, part_size):
                if tries < _MOST_TRIES and set(chosen) < set(left):
                    tries += 1
                    part = self._if_free(Group(group.size, tuple(sorted(sum(chosen, ())))), 1 + is_square)
                    if part and not self.tolerates(part, group):
                        found.append(part)
                        left = [strand for strand in left if strand not in chosen]
        rest = self._if_free(Group(group.size, tuple(sorted(sum(left, ()))))) if found else None
        return [*found, rest] if rest else found

    def cut_down(self, limit: int = REDUCED_SIZE, ladder: Sequence[int] = _ROUND_SIZES) -> Call:
        """A valid call with its sizes cut along `ladder`, until no tensor has more than `limit` elements."""
        task, call = self.task, self.call
        if largest_tensor(call) > max(limit, _LARGE):
            cuts = self._in_one_cut(limit, ladder)
            call = next((cut for cut in cuts if is_valid(task, cut, trust_the_cpu=True)), call)
        # A size that the reference refuses to change twice, such as a layer's width, is not tried again.
        refusals: list[Group] = []
        for size in ladder:
            tried: set[Group] = set()
            while largest_tensor(call) > limit:
                longer = (g for g in Resizer(task, call, self.contract).safe_groups() if g.size > size)
                if not (groups := [g for g in longer if g not in tried and refusals.count(g) < 2]):
                    break
                tried.add(group := max(groups, key=lambda group: (group.size, len(group.axes))))
                sizes = (n * size for n in (_MULTIPLES if task.assume else [1]) if n * size < group.size)
                cuts = (cut for new in sizes for cut in resized(call, group, new, self.contract))
                allowed = islice((cut for cut in cuts if not ruled_out(task, cut)), 2)
                if not (smaller := next((cut for cut in allowed if is_valid(task, cut)), None)):
                    refusals.append(group)
                call = smaller or call
        return call

    def _in_one_cut(self, limit: int, ladder: Sequence[int]) -> Iterator[Call]:
        """Every size cut at once, then all but one or two, so that the reference never runs at full size."""
        long = (group for group in self.equal_axes if group.size > min(ladder))
        groups = [replace(group, in_arguments=names_size(self.call, group.size)) for group in long]
        choices = (fixed for n in range(min(3, len(groups))) for fixed in combinations(groups[::-1], n))
        for fixed in islice(choices, _MOST_TRIES):
            sizes: dict[Group, int] = {}
            for size, group in product(ladder, sorted(groups, key=lambda group: -group.size)):
                if group not in fixed and group.size > size and self.elements(sizes) > limit:
                    sizes[group] = size
            if sizes and (cut := self.at(sizes)):
                yield Sample("shapes", cut).on_host().call


def _would_broadcast(call: Call, group: Group, size: int) -> bool:
    from_the_end = {axis - call.arrays[position].ndim for position, axis in group.axes}
    return any(x.shape[axis] == size for x in call.arrays for axis in from_the_end if x.ndim >= -axis)
