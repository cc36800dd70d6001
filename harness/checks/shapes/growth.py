"""How the work of a call grows with one size, so that no variant costs minutes or gigabytes."""

from functools import cache
from typing import Any

import numpy as np

from harness.judge.observing import draw_cotangents
from harness.model.allowances import Allowance
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import Refusal
from harness.oracles.op_log import WIDER, SizeLog
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision
from harness.oracles.rounding.rules import rule_of
from harness.oracles.torch_callable import TorchOracle
from harness.variants.dimensions import Resizer, Sizes, largest_tensor
from harness.variants.resizing import Group
from harness.variants.torch_contexts import can_look_inside
from harness.variants.validity import probe, probing, skip_reason

# Of one input.
MOST_ELEMENTS = 1 << 19
# Whole blocks, at which the work of a blocked kernel is a polynomial too.
_MEASURED = (64, 128, 256)
# A loop over larger blocks than 64 looks quadratic at those sizes, and linear at these.
_FURTHER = (512, 1024)
# How many elements of a mask, or of a backward's results, count as one of a forward's.
_CHEAPER = 16


class _Counting(Noise):
    """Adds no error, and notes the element count of each intermediate result."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(0, 0.0, precision)
        self.sizes: list[int] = []

    def stored(self, result: Array, *_: Any, **__: Any) -> Array:
        self.sizes.append(result.size)
        return result

    def as_a_whole(self, array: Array) -> Array:
        return self.stored(array)

    def grants(self, allowance: Allowance) -> bool:
        return False


def _extrapolated(points: dict[int, Array], size: int) -> Array:
    """Along the parabola through the last three."""
    curves = np.polyfit(list(points)[-3:], list(points.values())[-3:], 2).clip(min=0)
    return np.asarray(np.array([size**2, size, 1]) @ curves)


class Growth:
    """Of both sides: a scan may be linear in the reference, and quadratic in the function."""

    def __init__(self, resizer: Resizer, precision: Precision, group: Group, others: Sizes) -> None:
        """With `group`, while the `others` have these sizes."""
        self._resizer, self._task, self._precision = resizer, resizer.task, precision
        self._group, self._others, self._at = group, others, cache(self._measure)

    def exceeds(self, size: int, elements: int, operations: int) -> bool:
        """Whether a forward at `size` would make more elements than this, or take more operations."""
        limits, points = np.array([elements, elements, operations, operations]), {}
        for target in _MEASURED:
            if point := self._at(target):
                points[point[0]] = work = point[1]
                if (work * (size / point[0]) ** 2 <= limits).all():
                    return False
                if (work > limits).any():
                    return True
                if len(points) == 2:
                    # The work grows at least as fast from here on.
                    (shorter, less), (longer, more) = points.items()
                    if (more + (more - less) * (size - longer) / max(longer - shorter, 1) > limits).any():
                        return True
        if len(points) < len(_MEASURED):
            return bool(points)
        beyond = _extrapolated(points, size) > limits
        for target in _FURTHER:
            only_operations = beyond[2:].any() and not beyond[:2].any()
            if only_operations and 4 * target < size and (point := self._at(target)):
                points[point[0]] = point[1]
                beyond = _extrapolated(points, size) > limits
        return bool(beyond.any())

    def _measure(self, target: int) -> tuple[int, Array] | None:
        """A valid size near the target, and the work there."""
        resizer, (position, axis) = self._resizer, self._group.axes[0]
        for size in (target, target + 1):
            sizes = {**self._others, self._group: size}
            for call in resizer.near(sizes, self._group) if resizer.elements(sizes) <= MOST_ELEMENTS else ():
                if (work := self._work(call)) is not None:
                    return call.arrays[position].shape[axis], work
        return None

    def _work(self, call: Call) -> Array | None:
        """Each side's elements, then each side's operations. The larger of two lines would look curved."""
        task = self._task
        noise = None if isinstance(task.oracle, TorchOracle) else _Counting(self._precision)
        if skip_reason(task, call):
            return None
        try:
            with SizeLog() as log:
                found = probing(task, call, task.oracle.evaluate, call, list(map(widen, call.arrays)), noise)
        except Refusal:
            return None
        computed = (result for result in log.results if rule_of(result[0]) != "exact")
        rounded = (size for _, dtype, size in computed if dtype in WIDER.values())
        reference = [*(noise.sizes if noise else rounded), largest_tensor(call)]
        reference += [output.size for output in found.outputs]
        # A mask is quick to make, but must fit in memory. Masked numbers are reduced in every noisy run.
        sizes = (size if dtype.is_floating_point else size // _CHEAPER for _, dtype, size in log.results)
        reference.append(max(sizes, default=0))
        elements, operations = self._of_the_function(call)
        # An operation of the reference is dearer, as it is run with rounding errors too.
        steps = max(len(reference), log.ops / 8)
        return np.array([elements, sum(reference), operations / 8, steps], float)

    def _of_the_function(self, call: Call) -> tuple[int, int]:
        """The elements of the forward's results, and the count of operations with those of the backward."""
        task = self._task
        if not can_look_inside(task):
            return 0, 0
        with SizeLog() as log:
            seen = probe(task, call)
            elements = sum(size for *_, size in log.results)
            if seen.error is None and call.wrt and task.wants_gradients:
                probing(task, call, seen.pull, draw_cotangents(seen.outputs, None, 0))
        # A backward usually makes a few times as much as its forward, and sometimes far more.
        return max(elements, sum(size for *_, size in log.results) // _CHEAPER), len(log.results)
