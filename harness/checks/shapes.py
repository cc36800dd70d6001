"""`shapes`: each size at 0, at 1, either side of a block, and long; and guards after the tensors' ends."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.crash_context import watched
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import dtype_of
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome
from harness.variants import controls, doubts, judging, proportions
from harness.variants.contract import contract_of
from harness.variants.dimensions import REDUCED_SIZE, cut_down, dimensions, input_elements, near
from harness.variants.edits import with_tensors
from harness.variants.growth import Growth
from harness.variants.resizing import Group, equal_axes, with_sizes
from harness.variants.validity import is_valid, trying

_LONG, _LESS_LONG, _VERY_LONG = 4099, (1031, 521), (65_539, 32_771)
# The most ordinary come first.
_SIZES = {
    **{f"size-{size}": size for size in (64, 7, 65, 63, 2, 257, 1)},
    "long": _LONG,
}
_RARE = {"very-long": _VERY_LONG[0], "size-0": 0}
_SIZES_TOGETHER = (1, 7, 65)
VARIANTS = (
    "cut-down",
    *_SIZES,
    "linked-sizes",
    "size-ratios",
    "equal-sizes",
    "unequal-sizes",
    "guarded",
    *_RARE,
)
# While one size is varied the others are short, and unequal, so that they cannot be mistaken for each other.
_SHORT = (3, 5, 4, 2)
_FULLY_VARIED = 8
# Of one input, and of all the intermediate results of a forward; and the count of those results.
_MOST_ELEMENTS, _MOST_WORK, _MOST_OPERATIONS = 1 << 19, 1 << 22, 4000
# Above this work, the other axes are made shorter still, and sizes that add little are left out.
_LIGHT_WORK, _LESSER_SIZES = 1 << 19, (63, 64)
# A function that loops along an axis in Python is not run at a size that would take longer than this.
_MOST_SECONDS = 2.0
_PRIME = 61
_GUARDS = ", and NaN after each tensor"


def run(example: Comparison) -> Outcome:
    task, tally = example.task, judging.Tally(example.task)
    if time.monotonic() > task.deadline:
        for variant in VARIANTS:
            tally.wants(variant)
        return tally.outcome()
    base = example.once(judging.reduced)
    call = cut_down(task, base.call, REDUCED_SIZE) if _is_whole(base, example) else base.call
    if call is not base.call:
        tally.ask(_sample(call, "cut-down", range(len(call.arrays))), partial(recheck, task))
    wholes, parts = base.once(free_sizes) if call is base.call else dimensions(task, call)
    finest = [each for each in wholes if not any(part.size == each.size for part in parts)] + parts
    axes = [Axis(base, call, group, wholes) for group in [*wholes, *parts]]

    def each_axis(variant: str, size: int) -> None:
        for at, axis in enumerate(axes):
            if not ((axis.group in finest or size in _SIZES_TOGETHER) and tally.wants(variant)):
                continue
            if at < _FULLY_VARIED or size in _SIZES_TOGETHER:
                axis.ask(tally, variant, size)
            else:
                tally.leave_out(f"other sizes ({axis.name})", f"only {_FULLY_VARIED} axes get every size")

    for variant, size in _SIZES.items():
        each_axis(variant, size)
        if size == 65 and tally.wants(variant) and (several := _past_a_block(task, call, axes, wholes)):
            tally.ask(_sample(several, variant, range(len(call.arrays))), partial(recheck, task))
    generic = [each.group for each in axes if each.group in finest and each.is_generic]
    for variant, calls in (
        ("linked-sizes", partial(proportions.linked, task, call, [*wholes, *parts])),
        ("size-ratios", partial(proportions.in_other_ratios, task, call)),
        ("equal-sizes", partial(proportions.equal, task, call, generic)),
        ("unequal-sizes", partial(proportions.unequal, task, call, generic)),
    ):
        for each in calls() if tally.wants(variant) else ():
            changed = [at for at, array in enumerate(each.arrays) if array.shape != call.arrays[at].shape]
            tally.ask(_sample(each, variant, changed), partial(recheck, task))
    if tally.wants("guarded") and task.backend.strides:
        odd = _together(
            task, call, {each.group: 7 for each in axes if each.group in wholes and each.is_generic}
        )
        for each in filter(None, (base.call, odd)):
            sample = _sample(each, "guarded", range(len(call.arrays)))
            tally.ask(replace(sample, detail=sample.detail + _GUARDS), partial(recheck, task))
    for variant, size in _RARE.items():
        each_axis(variant, size)
    return tally.outcome()


def _is_whole(base: Comparison, example: Comparison) -> bool:
    return all(ours.shape == theirs.shape for ours, theirs in zip(base.call.arrays, example.call.arrays))


def recheck(task: Task, sample: Sample, signed: bool = True) -> Outcome:
    sample = replace(sample, policy=Policy(resized=True, rare=sample.variant in _RARE))
    if sample.variant == "guarded":
        return _guarded(task, sample)
    outcome = judging.ask(task, sample, signed=signed and sample.variant != "long")
    # The faults of this size are gross.
    if sample.variant == "very-long" and controls.is_within(outcome.finding, allowances.SHORT_ROWS.size):
        return judging.excused(outcome, allowances.SHORT_ROWS, "it misses its bound only narrowly")
    if (
        sample.variant == "unequal-sizes"
        and outcome.finding
        and (why := doubts.equal_sizes(task, outcome.finding))
    ):
        return judging.excused(outcome, allowances.FIXED_SIZE, why)
    if sample.variant == "size-0" and controls.gave_no_value(outcome.finding):
        return judging.excused(
            outcome, allowances.NO_ANSWER, "a reduction over nothing gives NaN or an infinity"
        )
    return outcome


def free_sizes(comparison: Comparison) -> tuple[list[Group], list[Group]]:
    return dimensions(comparison.task, comparison.call)


class Axis:
    """A group of axes, to be varied while the others are short."""

    def __init__(self, base: Comparison, call: Call, group: Group, wholes: Sequence[Group]) -> None:
        self._base, self._task, self._call, self.group = base, base.task, call, group
        # Only whole groups are shortened, so that sizes which are equal stay so.
        self._others = [each for each in wholes if each.size != group.size]
        position, axis = group.axes[0]
        self.name = f"axis {axis} of {call.names[position]}"

    def _usable(self, sizes: Mapping[Group, int]) -> bool:
        """The short sizes must not be the reason for a refusal, or for a failure."""
        call = with_sizes(self._call, sizes, contract_of(self._task.call))
        return (
            call is not None
            and is_valid(self._task, call)
            and trying(self._task, call, Observation, self._task, call).error is None
        )

    def _shortened(self, lengths: Sequence[int]) -> dict[Group, int]:
        others = [each for each in self._others if not _may_be_components(self._call, each)]
        sizes = {
            each: max(size + size % 2, 4) if _is_last(self._call, each) else size
            for each, size in zip(others, [*lengths] * len(others))
            if size + 2 * _is_last(self._call, each) < each.size
        }
        if not sizes or self._usable(sizes):
            return sizes
        # A kernel may insist on one size, such as its head's, and take any of the others.
        return {each: size for each, size in sizes.items() if len(sizes) > 1 and self._usable({each: size})}

    @cached_property
    def _short(self) -> dict[Group, int]:
        return self._shortened(_SHORT)

    @cached_property
    def _shortest(self) -> dict[Group, int]:
        sizes = self._short | self._shortened([2])
        # The axes that only happen to be as long as this one.
        rest = [
            replace(each, axes=tuple(axis for axis in each.axes if axis not in self.group.axes))
            for each in equal_axes(self._call, contract_of(self._task.call))
            if each.size == self.group.size > 4 and each.axes != self.group.axes
        ]
        shorter = sizes | dict.fromkeys(rest, 4)
        return shorter if rest and self._usable(shorter) else sizes

    @cached_property
    def _spelt_out(self) -> Outcome | None:
        """The excused failure of an axis such as x, y, z, which only the function spells out."""
        if not (self._task.treatment.infers_contract and _may_be_components(self._call, self.group)):
            return None
        doubled = with_sizes(self._call, {self.group: 2 * self.group.size}, contract_of(self._task.call))
        if doubled is None:
            return None
        sample = _sample(doubled, "size-7", [position for position, _ in self.group.axes])
        outcome = watched(self._task.backend, sample, recheck, self._task, sample)
        why = f"the function is written for a size of {self.group.size}"
        if outcome.finding and allowances.FIXED_SIZE:
            return judging.excused(outcome, allowances.FIXED_SIZE, why)
        return None

    @property
    def is_generic(self) -> bool:
        return self._spelt_out is None

    @cached_property
    def _is_halved(self) -> bool:
        """Whether the reference cuts the axis in two, as a rotary embedding does: then it is even."""
        task = self._task
        if not task.treatment.infers_contract or self.group.size % 2 or not _is_last(self._call, self.group):
            return False
        if not is_valid(task, call := self._at(2 * _PRIME)):
            return False
        from harness.variants.torch_contexts import Slices

        with Slices() as slices:
            is_valid(task, call)
        return (2 * _PRIME, _PRIME) in slices.cuts

    def _at(self, size: int) -> Call | None:
        return with_sizes(self._call, {**self._short, self.group: size}, contract_of(self._task.call))

    def ask(self, tally: judging.Tally, variant: str, size: int) -> None:
        label = f"{variant} ({self.name})"
        if self._spelt_out:
            return tally.add(self.name, self._spelt_out)
        if (sizes := self._affordable(size)) is None:
            return tally.leave_out(label, "it would be too large")
        if tally.failed and size > 65 and self._growth.exceeds(size, _MOST_WORK, _MOST_OPERATIONS // 4):
            return tally.presume_failed(variant)
        outcome = Outcome("skipped", "no valid input has that size")
        for call in near(self._task, self._call, sizes, self.group):
            position, axis = self.group.axes[0]
            call = _of_one_sign(self._task, call) if variant == "long" else call
            sample = _sample(call, variant, [position for position, _ in self.group.axes])
            outcome = tally.asking(sample, partial(recheck, self._task))
            if outcome.status == "failed" and call.arrays[position].shape[axis] % 2 and self._is_halved:
                outcome = judging.excused(
                    outcome,
                    allowances.FIXED_SIZE,
                    "the reference cuts this axis in halves, so it must be even",
                )
            if outcome.status != "skipped":
                break
            if outcome.excused:
                tally.add(f"{variant} ({sample.detail})", outcome)
        if not outcome.excused:
            tally.add(label, outcome)
        if variant == "very-long" and outcome.status == "passed" and _may_stall(self._task, sample.call):
            sample = replace(sample, call=_of_one_sign(self._task, sample.call))
            tally.ask(
                replace(sample, detail=f"{sample.detail}, of one sign"),
                partial(recheck, self._task, signed=False),
            )
        return None

    def _affordable(self, size: int) -> dict[Group, int] | None:
        """The sizes of every axis."""
        if size > _LONG:
            plans = [({**self._shortest, self.group: each}, _MOST_WORK) for each in _VERY_LONG]
        elif self._affords(sizes := {**self._short, self.group: size}, _LIGHT_WORK):
            return sizes
        else:
            plans = [
                ({**self._shortest, self.group: size}, _LIGHT_WORK if size in _LESSER_SIZES else _MOST_WORK)
            ]
            plans += [
                ({**self._shortest, self.group: each}, _MOST_WORK) for each in _LESS_LONG if size == _LONG
            ]
        return next((sizes for sizes, work in plans if self._affords(sizes, work)), None)

    def _affords(self, sizes: Mapping[Group, int], work: int) -> bool:
        size = sizes[self.group]
        if size <= self.group.size:
            return True
        if input_elements(self._call, sizes) > _MOST_ELEMENTS:
            return False
        # The growth was measured while the other axes were less short.
        saved = math.prod(
            sizes[each] / self._short.get(each, each.size) for each in sizes if each != self.group
        )
        if size >= min(_LESSER_SIZES) and self._growth.exceeds(size, int(work / saved), _MOST_OPERATIONS):
            return False
        return size <= _LONG or self._seconds_when_long * size / _LONG <= _MOST_SECONDS

    @cached_property
    def _growth(self) -> Growth:
        def calls(size: int) -> Iterator[tuple[int, Call]]:
            position, axis = self.group.axes[0]
            if input_elements(self._call, {**self._short, self.group: size}) <= _MOST_ELEMENTS:
                for call in near(self._task, self._call, {**self._short, self.group: size}, self.group):
                    yield call.arrays[position].shape[axis], call

        return Growth(self._task, self._base.expectation.precision, calls)

    @cached_property
    def _seconds_when_long(self) -> float:
        """Of a second run, which compiles nothing."""
        sizes, seconds = {**self._shortest, self.group: _LONG + 1}, math.inf
        call = with_sizes(self._call, sizes, contract_of(self._task.call))
        for _ in range(2 if call is not None and is_valid(self._task, call) else 0):
            started = time.thread_time()
            trying(self._task, call, Observation, self._task, call)  # type: ignore[arg-type]
            if (seconds := time.thread_time() - started) < _MOST_SECONDS / 32:
                break
        return seconds


def _is_last(call: Call, group: Group) -> bool:
    return any(0 < axis == call.arrays[position].ndim - 1 for position, axis in group.axes)


def _may_be_components(call: Call, group: Group) -> bool:
    inner = any(axis > 0 for _, axis in group.axes)
    return (2 <= group.size <= 4 and _is_last(call, group)) or (group.size == 3 and inner)


def _together(task: Task, call: Call, sizes: Mapping[Group, int]) -> Call | None:
    """As many of these sizes at once as are valid. Those of features stay even, and all stay unequal."""
    kept: dict[Group, int] = {}
    found = None
    for at, (group, size) in enumerate(sizes.items()):
        wanted = kept | {group: size + 2 * at + (_is_last(call, group) and len(sizes) > 1 and size > 64)}
        if input_elements(call, wanted) <= _MOST_ELEMENTS // 16:
            trial = with_sizes(call, wanted, contract_of(task.call))
            kept, found = (wanted, trial) if is_valid(task, trial) else (kept, found)
    return found


def _past_a_block(task: Task, call: Call, axes: Sequence[Axis], wholes: Sequence[Group]) -> Call | None:
    """The longest axes at once, since a grid of tiles may go wrong only with several each way."""
    groups = [each.group for each in axes if each.group in wholes and each.group.size > 4 and each.is_generic]
    longest = sorted(groups, key=lambda each: -each.size)[:3]
    return _together(task, call, dict.fromkeys(longest, 65)) if len(longest) > 1 else None


def _guarded(task: Task, sample: Sample) -> Outcome:
    from harness.variants import guards, torch_contexts

    if not torch_contexts.applies(task):
        return Outcome("skipped", "only a torch function can be given guards")
    watch = guards.Guards()
    watched = torch_contexts.inside(torch_contexts.calling(task, watch.watching_inputs), watch, forward=True)
    # Only what the guards change is blamed on them.
    dense = with_tensors(replace(sample, detail=sample.detail.removesuffix(_GUARDS)), lambda _, x: x.copy())
    if not is_valid(task, dense.call):
        return Outcome("skipped", "the reference refuses it")
    plain = Comparison(task, dense)
    if plain.broken or plain.seen.error:
        return judging.ask(task, dense)
    sample = with_tensors(
        replace(plain.sample, detail=sample.detail),
        lambda at, each: None if at in sample.call.pinned else guards.guarded(each),
    )
    seen = judging.observe(watched, sample)
    if victim := watch.overrun():
        return verdicts.failure(replace(sample, detail=""), f"it wrote past the end of {victim}")
    if seen.repeats(plain.seen):
        return Outcome("passed")
    if not plain.once(judging.is_sound):
        return judging.ask(task, dense)
    return judging.ask_again(plain, sample, seen)


def _sample(call: Call, variant: str, positions: Sequence[int]) -> Sample:
    shown = [at for at in dict.fromkeys(positions) if at not in call.pinned][:3]
    detail = "with " + ", ".join(f"{call.names[at]} of shape {call.arrays[at].shape}" for at in shown)
    return Sample("shapes", call, None, variant, detail)


def _may_stall(task: Task, call: Call) -> bool:
    """A user's kernel that adds up whole tiles in half precision stalls only after hundreds of them."""
    return task.treatment.looks_inside and any(dtype_of(each).half for each in call.arrays)


def _of_one_sign(task: Task, call: Call) -> Call:
    """A long sum of mixed signs stays small, and hides an accumulator that is too narrow."""
    contract = contract_of(task.call)
    free = [
        at
        for at in call.wrt
        if at not in call.pinned and not contract.traits[at] and call.arrays[at].dtype.kind != "c"
    ]
    return contract.edited(call, free, lambda x: np.where(np.isfinite(x), np.abs(x), x)) or call
