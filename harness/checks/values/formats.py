"""A step in a coarser format than the call has, which costs only a few of half precision's own roundings.

Each element then stays within its bound. So the function's ops must show such a step, and its error over a
whole tensor must be several times that of the reference in the same dtypes.
"""

from typing import Any

import numpy as np
import torch

from harness.checks.shapes.axes import LONG, RESIZED, Axes, resized
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import observe
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model.dtypes import FLOAT32_ROUNDOFF, dtype_of, widen
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.oracles.op_log import ROUNDOFFS, OpLog, is_inexact, op_name, tensors_in
from harness.variants import torch_contexts
from harness.variants.controls import compare
from harness.variants.variant import Trial, Trials, variant

_HALVES = (torch.float16, torch.bfloat16)
_COUNTING = (torch.int32, torch.int64, torch.float32, torch.float64)
_AFFORDABLE, _PAST_BFLOAT16 = 129, 521
_TIMES_THE_CONTROL = 3.0


def _largest(op: Any, args: Any, kwargs: Any) -> float:
    """Of the numbers that an op may turn into half precision."""
    if op_name(op) == "arange":
        return float(max(map(abs, args[:2])))
    operands = (x for x in tensors_in(args) if op_name(op) == "_to_copy" or not is_inexact(x))
    return max((float(x.abs().max()) for x in operands if x.numel() and x.dtype in _COUNTING), default=0.0)


def coarse_step(task: Task, sample: Sample, least: float) -> str | None:
    """In words, if the function takes one. Whole numbers count from `least` on."""
    observe(torch_contexts.inside(task, log := OpLog(_largest), forward=True), sample)
    counting: set[Any] = set()
    # A count of elements, as a mean divides by, loses no more than any other number.
    tallies: set[Any] = set()
    for entry in log.entries:
        integers = {x.memory for x in entry.operands if x.dtype in (torch.int32, torch.int64)}
        of_integers = bool(integers - tallies)
        for result in () if entry.is_view else entry.results:
            is_tally = entry.name in ("sum", "bincount") or (integers and not of_integers)
            (tallies.add if is_tally else tallies.discard)(result.memory)
        counts = entry.name == "arange" or (
            of_integers and torch.Tag.pointwise in getattr(entry.op, "tags", ())
        )
        counts |= entry.name == "_to_copy" and (of_integers or entry.operands[0].memory in counting)
        for result in filter(is_inexact, () if entry.is_view else entry.results):
            name = str(result.dtype).removeprefix("torch.")
            if ROUNDOFFS.get(result.dtype, 0.0) > sample.call.roundoff:
                return f"passes values through {name}"
            if counts and result.dtype in _HALVES and np.prod(result.shape) > 1 and entry.note >= least:
                return f"holds whole numbers in {name}"
            (counting.add if counts else counting.discard)(result.memory)
    return None


def _beside_the_control(task: Task, sample: Sample) -> Outcome:
    outcome = compare(task, sample)
    if not (outcome.status == "passed" or outcome.excused):
        return outcome
    comparison = Comparison(task, sample)
    seen, expectation = comparison.seen, comparison.expectation
    native = natively(task, sample.call, seen.cotangents)
    if (
        native is None
        or native.error
        or not (step := coarse_step(task, comparison.sample, 1 / sample.call.roundoff))
    ):
        return outcome
    expectation.refine(2)
    tensors = ([*run.outputs, *(run.gradients or ())] for run in (seen, native))
    for index, (actual, control, expected) in enumerate(zip(*tensors, expectation.values)):
        if actual is None or control is None or not dtype_of(actual).inexact:
            continue
        # What lies outside its bound was waived, or is another subgradient.
        if (abs(widen(actual) - expected) > expectation.bound(index)).any():
            continue
        error, usual = (float(np.linalg.norm(widen(tensor) - expected)) for tensor in (actual, control))
        # The fewer the elements, the luckier the control may be.
        least = (
            expectation.roundoff(index)
            * float(np.linalg.norm(expected))
            * (1 + 3 / max(expected.size, 1) ** 0.5)
        )
        if error > task.settings.slack * max(_TIMES_THE_CONTROL * usual, least) > 0:
            errors = f"its error is {error:.2g} in norm, and the reference's {usual:.2g} in the same dtypes"
            headline = f"{comparison.subject(index)} is imprecise"
            return verdicts.failure(comparison.sample, headline, f"the function {step}", errors)
    return outcome


@variant("coarse-steps", RESIZED, judge=_beside_the_control)
def coarse_steps(base: Comparison) -> Trials:
    """If a half-precision function's ops use a coarser format, or large whole numbers in its own, it may
    be at most 3 times as far off as the reference in the same dtypes. Needs a reference."""
    task = base.task
    suspect = task.call.roundoff > FLOAT32_ROUNDOFF and not task.settings.precision
    if not (suspect and task.oracle.independent and torch_contexts.can_look_inside(task)):
        return
    if not coarse_step(task, base.sample, 2):
        return
    yield Trial(base.call)
    # Whole numbers are exact up to 256 in bfloat16.
    for axis in base.once(Axes).all[:4] if "shapes" not in task.settings.skip else ():
        sizes = axis.affordable(LONG)
        # With such a step in sight, a length well past that is worth more than its usual cost.
        if not sizes and (sizes := axis.affordable(_AFFORDABLE)):
            sizes[axis.group] = _PAST_BFLOAT16
        if sizes and (call := axis.axes.valid_at(sizes)):
            yield resized(call, [position for position, _ in axis.group.axes])
