"""Which axes of the example can change, and how long each can be made at a bearable cost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from harness.checks.shapes.growth import MOST_ELEMENTS, Growth
from harness.judge.comparison import Comparison
from harness.judge.crash_context import watched
from harness.model.call import Call
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.oracles.op_log import PythonCalls
from harness.variants import excuses
from harness.variants.controls import compare
from harness.variants.dimensions import MANY_SIZES, Resizer, Sizes
from harness.variants.judging import free_sizes
from harness.variants.resizing import Group
from harness.variants.roles import longest_list
from harness.variants.validity import probe
from harness.variants.variant import Trial

RESIZED = Policy(resized=True)
# For any variant that changes sizes which look free.
RESIZING = (excuses.HALVED_AXIS, excuses.KEPT_SHAPE, excuses.PILED_UP)
LONG, _LESS_LONG, VERY_LONG = 4099, (1031, 521), (65_539, 32_771)
WHOLE_BLOCKS = (1024, 256, 128)
_FALLBACKS = {sizes[0]: sizes for sizes in (VERY_LONG, (LONG, *_LESS_LONG), WHOLE_BLOCKS)}
# While one size is varied the others are short, and unequal, so that they cannot be mistaken for each other.
_SHORT = (3, 5, 4, 2)
# The elements of all the intermediate results of a forward, and the count of those results.
_MOST_WORK, _MOST_OPERATIONS = 1 << 22, 4000
# Above this work, the other axes are made shorter still, and sizes that add little are left out.
_LIGHT_WORK, _LESSER_SIZES = 1 << 19, (63, 64)
# For a function that loops along an axis in Python, as Triton's interpreter does: about two seconds' worth.
_MOST_PYTHON_CALLS = 1_500_000
# With more calls than this at the long size, no very long one is affordable.
_MOST_CALLS_WHEN_LONG = _MOST_PYTHON_CALLS * LONG / VERY_LONG[-1]
_MEDIUM = 512


def resized(call: Call, positions: Sequence[int] | None = None) -> Trial:
    """Described by the shapes of the inputs at `positions`, or of all."""
    changed = range(len(call.arrays)) if positions is None else dict.fromkeys(positions)
    shown = [at for at in changed if at not in call.pinned][:3]
    shapes = (f"{call.names[at]} of shape {call.arrays[at].shape}" for at in shown)
    return Trial(call, "with " + ", ".join(shapes))


class Axes(Resizer):
    """The free axes of the reduced example."""

    def __init__(self, base: Comparison) -> None:
        self.base, task, call = base, base.task, base.call
        # A smaller copy on which the function fails is still a variant.
        if all(a.shape == b.shape for a, b in zip(call.arrays, task.call.arrays)):
            call = Resizer(task, call).cut_down()
        super().__init__(task, call)
        self.wholes, parts = self.base.once(free_sizes) if call is self.base.call else self.free_groups()
        undivided = [whole for whole in self.wholes if all(part.size != whole.size for part in parts)]
        self.finest = undivided + parts
        self.all = [Axis(self, group) for group in [*self.wholes, *parts]]

    def generic(self, groups: Sequence[Group]) -> list[Group]:
        """Those that the function does not spell out."""
        return [axis.group for axis in self.all if axis.group in groups and not axis.spelt_out]

    def together(self, groups: Sequence[Group], size: int) -> Call | None:
        """As many of them near that size at once as are valid. Features stay even, and all stay unequal."""
        sizes = {
            group: size + 2 * at + (_is_last(self.call, group) and size > 64)
            for at, group in enumerate(groups)
        }
        if len(sizes) > MANY_SIZES and (call := self.valid_at(sizes, MOST_ELEMENTS // 16)):
            return call
        kept: dict[Group, int] = {}
        found = None
        for group, length in sizes.items():
            wanted = kept | {group: length}
            if call := self.valid_at(wanted, MOST_ELEMENTS // 16):
                kept, found = wanted, call
        return found

    def past_a_block(self) -> Call | None:
        """The longest axes at once, since a grid of tiles may go wrong only with several each way."""
        groups = self.generic([group for group in self.wholes if group.size > 4])
        return self.together(sorted(groups, key=lambda group: -group.size)[:3], 65) if groups[1:] else None


class Axis:
    """A group of axes, to be varied while the others are short."""

    def __init__(self, axes: Axes, group: Group) -> None:
        self.axes, self.task, self.call, self.group = axes, axes.task, axes.call, group
        # Only whole groups are shortened, so that sizes which are equal stay so.
        self._others = [other for other in axes.wholes if other.size != group.size]
        position, axis = group.axes[0]
        self.name = f"axis {axis} of {self.call.names[position]}"

    def _usable(self, sizes: Sizes) -> bool:
        """The short sizes must not be the reason for a refusal, or for a failure."""
        return (call := self.axes.valid_at(sizes)) is not None and probe(self.task, call).error is None

    def _shortened(self, lengths: Sequence[int]) -> dict[Group, int]:
        others = [group for group in self._others if not may_be_components(self.call, group)]
        sizes = {
            group: max(size + size % 2, 4) if _is_last(self.call, group) else size
            for group, size in zip(others, [*lengths] * len(others))
            if size + 2 * _is_last(self.call, group) < group.size
        }
        if not sizes or self._usable(sizes):
            return sizes
        # A kernel may insist on one size, such as its head's, and take any of the others.
        return {group: n for group, n in sizes.items() if len(sizes) > 1 and self._usable({group: n})}

    @cached_property
    def _short(self) -> dict[Group, int]:
        return self._shortened(_SHORT)

    @cached_property
    def _shortest(self) -> dict[Group, int]:
        sizes = self._short | self._shortened([2])
        # The axes that only happen to be as long as this one.
        rest = [
            replace(group, axes=tuple(axis for axis in group.axes if axis not in self.group.axes))
            for group in self.axes.equal_axes
            if group.size == self.group.size > 4 and group.axes != self.group.axes
        ]
        shorter = sizes | dict.fromkeys(rest, 4)
        return shorter if rest and self._usable(shorter) else sizes

    @cached_property
    def spelt_out(self) -> Outcome | None:
        """The excused failure of an axis such as x, y, z, which only the function spells out."""
        task, size = self.task, self.group.size
        if not (task.treatment.infers_contract and may_be_components(self.call, self.group)):
            return None
        if (doubled := self.axes.at({self.group: 2 * size})) is None:
            return None
        detail = resized(doubled, [position for position, _ in self.group.axes]).detail
        sample = Sample("shapes", doubled, None, "size-7", detail, RESIZED)
        outcome = watched(task.backend, sample, compare, task, sample)
        excused = excuses.excused(task, outcome, [excuses.components(size)])
        return None if excused is outcome else excused

    def affordable(self, size: int) -> dict[Group, int] | None:
        """The sizes of every axis, with this one at `size` or as near as the cost allows."""
        if size <= LONG and self._affords(sizes := {**self._short, self.group: size}, _LIGHT_WORK):
            return sizes
        lengths = _FALLBACKS.get(size, (size,))
        work = _LIGHT_WORK if size in (*_LESSER_SIZES, WHOLE_BLOCKS[0]) else _MOST_WORK
        plans = ({**self._shortest, self.group: length} for length in lengths)
        plan = next((sizes for sizes in plans if self._affords(sizes, work)), None)
        return self._with_two_rows(plan) if plan and plan[self.group] in _LESS_LONG else plan

    def _with_two_rows(self, sizes: dict[Group, int]) -> dict[Group, int]:
        """Of a batch and heads, one axis is enough to show a second row, at half the quadratic work."""
        pairs = [group for group in self._others if sizes.get(group, group.size) == 2]
        fewer = sizes | dict.fromkeys([g for g in pairs if not _is_last(self.call, g)][:-1], 1)
        if fewer == sizes or "size-1" in self.task.settings.skip:
            return sizes
        return fewer if self._usable({g: n for g, n in fewer.items() if g != self.group}) else sizes

    def is_costly(self, size: int) -> bool:
        return size > 65 and self._growth.exceeds(size, _MOST_WORK, _MOST_OPERATIONS // 4)

    def _affords(self, sizes: Sizes, work: int) -> bool:
        size = sizes[self.group]
        if size <= self.group.size:
            return True
        if self.axes.elements(sizes) > MOST_ELEMENTS:
            return False
        # The growth was measured while the other axes were less short.
        others = (group for group in sizes if group != self.group)
        saved = math.prod(sizes[group] / self._short.get(group, group.size) for group in others)
        if size >= min(_LESSER_SIZES) and self._growth.exceeds(size, int(work / saved), _MOST_OPERATIONS):
            return False
        return size <= LONG or self._python_calls_when_long * size / LONG <= _MOST_PYTHON_CALLS

    @cached_property
    def _growth(self) -> Growth:
        return Growth(self.axes, self.axes.base.expectation.precision, self.group, self._short)

    @cached_property
    def _python_calls_when_long(self) -> float:
        """A count, as a time would make the verdict depend on the machine's load."""
        if not (long := self.axes.valid_at({**self._shortest, self.group: LONG + 1})):
            return math.inf
        # What is too many on a shorter axis need not be counted on the long one.
        shorter = self.axes.valid_at({**self._shortest, self.group: _MEDIUM})
        if shorter and self._python_calls(shorter) > _MOST_CALLS_WHEN_LONG:
            return math.inf
        if shorter and longest_list(self.task, shorter) >= _MEDIUM:
            return math.inf
        return self._python_calls(long)

    def _python_calls(self, call: Call) -> int:
        # A first run may compile.
        for _ in range(2):
            with PythonCalls().recording() as calls:
                probe(self.task, call)
            if calls.count * VERY_LONG[0] / LONG <= _MOST_PYTHON_CALLS:
                break
        return calls.count


def _is_last(call: Call, group: Group) -> bool:
    return any(0 < axis == call.arrays[position].ndim - 1 for position, axis in group.axes)


def may_be_components(call: Call, group: Group) -> bool:
    inner = any(axis > 0 for _, axis in group.axes)
    return (2 <= group.size <= 4 and _is_last(call, group)) or (group.size == 3 and inner)
