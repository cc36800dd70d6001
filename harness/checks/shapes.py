"""`shapes`: each size at 0, at 1, either side of a block, and long."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from harness.inputs import variants
from harness.inputs.dimensions import accepts, cut_down, dimensions
from harness.inputs.resizing import Group, with_sizes
from harness.judge.comparison import Comparison
from harness.judge.noise import Noise
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of, widen
from harness.model.finding import Policy, Sample
from harness.model.result import Outcome

_SIZES = (0, 1, 2, 7, 63, 64, 65, 257)
_SIZES_TOGETHER = (1, 7, 65)
_LONG = 4099
VARIANTS = ("cut-down", *(f"size-{size}" for size in _SIZES), "long")
# While one size is varied the others are short, and unequal, so that they cannot be mistaken for each other.
_SHORT = (3, 5, 4, 2)
_MOST_DIMENSIONS = 8
_MOST_ELEMENTS = 1 << 19
_PRIME = 61


def run(example: Comparison) -> Outcome:
    task, tally = example.task, variants.Tally(example.task)
    base = example.once(variants.reduced)
    call = base.call if base is not example else cut_down(task.oracle, example.call, variants.REDUCED_SIZE)
    if call is not base.call:
        tally.ask(_sample(call, "cut-down", range(len(call.arrays))), partial(recheck, task))
    wholes, parts = base.once(free_sizes) if call is base.call else dimensions(task.oracle, call)
    finest = [each for each in wholes if not any(part.size == each.size for part in parts)] + parts
    for group in [*wholes, *parts][:_MOST_DIMENSIONS]:
        others = [each for each in finest if not set(each.axes) & set(group.axes)]
        resizer = Resizer(base, call, group, others)
        for size in (*_SIZES, _LONG) if group in finest else _SIZES_TOGETHER:
            variant = "long" if size == _LONG else f"size-{size}"
            if not tally.wants(variant):
                continue
            if size > group.size and not resizer.affords(size):
                tally.leave_out(f"{variant} ({resizer.name})", "it would be too large")
            else:
                resizer.ask(tally, variant, size)
    return tally.outcome()


def recheck(task: Task, sample: Sample) -> Outcome:
    return variants.ask(task, replace(sample, policy=Policy(resized=True)), signed=sample.variant != "long")


def free_sizes(comparison: Comparison) -> tuple[list[Group], list[Group]]:
    return dimensions(comparison.task.oracle, comparison.call)


class Resizer:
    def __init__(self, base: Comparison, call: Call, group: Group, others: Sequence[Group]) -> None:
        self._base, self._call, self._group = base, call, group
        position, axis = group.axes[0]
        self.name = f"axis {axis} of {call.names[position]}"
        shorter = {each: size for each, size in zip(others, _SHORT * len(others)) if size < each.size}
        # The short sizes must not be the reason for a refusal.
        short_call = with_sizes(call, shorter) if shorter else None
        usable = short_call is not None and accepts(base.task.oracle, short_call)
        usable = usable and variants.observe(base.task, Sample("shapes", short_call or call)).error is None
        self._others = shorter if usable else {}
        self._intermediates: list[int] | None = None

    def at(self, size: int) -> Call | None:
        return with_sizes(self._call, {**self._others, self._group: size})

    def ask(self, tally: variants.Tally, variant: str, size: int) -> None:
        task, outcome = self._base.task, Outcome("skipped", "an index would have nothing to point at")
        # An op that splits the axis in two takes only even sizes.
        for each in (size, 2 * size) if size % 2 else (size,):
            if call := self.at(each):
                call = _of_one_sign(call) if variant == "long" else call
                outcome = recheck(
                    task, _sample(call, variant, [position for position, _ in self._group.axes])
                )
            if outcome.status != "skipped":
                break
        tally.add(f"{variant} ({self.name})", outcome)

    def affords(self, size: int) -> bool:
        """Judged from a run at a prime size, whose powers show in the sizes of the intermediate results."""
        if self._input_elements(size) > 4 * _MOST_ELEMENTS:
            return False
        if size <= 65:
            return True
        if self._intermediates is None:
            self._intermediates = self._sizes_at(_PRIME) or self._sizes_at(2 * _PRIME)
        # A reference that loops along the axis in Python would take seconds.
        if size == _LONG and len(self._intermediates) > 8 * _PRIME:
            return False
        powers = (sum(count % _PRIME**power == 0 for power in (1, 2, 3)) for count in self._intermediates)
        grown = (
            count * (size / _PRIME) ** power for count, power in zip(self._intermediates, powers) if power
        )
        return max(grown, default=0) <= _MOST_ELEMENTS * (4 if size < _LONG else 1)

    def _input_elements(self, size: int) -> int:
        """Of the largest input. A group may hold several of its axes, as a cube's sides."""
        sizes = {
            axis: new for group, new in {**self._others, self._group: size}.items() for axis in group.axes
        }
        return max(
            math.prod(sizes.get((position, axis), old) for axis, old in enumerate(array.shape))
            for position, array in enumerate(self._call.arrays)
        )

    def _sizes_at(self, size: int) -> list[int]:
        call, noise = self.at(size), Noise(0, 0.0, self._base.expectation.precision)
        if call is None:
            return []
        try:
            outputs = self._base.task.oracle.evaluate(
                call.with_wrt(()), list(map(widen, call.arrays)), noise
            ).outputs
        except Exception:
            return []
        return [*noise.sizes, *(array.size for array in (*call.arrays, *outputs))]


def _sample(call: Call, variant: str, positions: Sequence[int]) -> Sample:
    shown = list(dict.fromkeys(positions))[:3]
    detail = "with " + ", ".join(f"{call.names[at]} of shape {call.arrays[at].shape}" for at in shown)
    return Sample("shapes", call, None, variant, detail)


def _of_one_sign(call: Call) -> Call:
    """A long sum of mixed signs stays small, and hides an accumulator that is too narrow."""
    arrays = list(call.arrays)
    for index in set(call.wrt) - set(call.pinned):
        array = arrays[index]
        if not dtype_of(array).complex and (array > 0).any():
            arrays[index] = np.asarray(np.where(np.isfinite(array), np.abs(array), array))
    return call.with_arrays(arrays)
