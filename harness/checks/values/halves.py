"""Inputs on which a quantiser rounds exact halves. With steps that are powers of two, nothing else rounds."""

from functools import partial
from typing import Any

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome
from harness.oracles.op_log import OpLog, op_name
from harness.variants import torch_contexts
from harness.variants.arguments import plain_arguments, with_arguments
from harness.variants.controls import compare
from harness.variants.validity import is_valid
from harness.variants.variant import Trial, Trials

# Smaller differences, as a share of the largest element, are left to the bound.
_ROUNDOFFS, _LEAST_SHARE = 8, 1e-3


def _meets_a_half(op: Any, args: Any, _: Any) -> bool | None:
    return bool((args[0] % 1 == 0.5).any()) if op_name(op) == "round" else None


def _rounded(task: Task, call: Call) -> list[bool]:
    """For each call of `round` in the reference, whether it met an exact half."""
    if not (task.oracle.independent and torch_contexts.can_look_inside(task)):
        return []
    with OpLog(_meets_a_half) as log:
        is_valid(task, call)
    return log.notes


def _rounding_exactly(task: Task, sample: Sample) -> Outcome:
    """The bound lets a value at a jump take either side. Here no rounding error can have moved it."""
    if (outcome := compare(task, sample)).status != "passed":
        return outcome
    comparison, native = Comparison(task, sample), natively(task, sample.call, None)
    if comparison.broken or native is None or not any(_rounded(task, sample.call)):
        return outcome
    wrong = []
    tensors = zip(comparison.seen.outputs, native.outputs, comparison.evaluation.outputs)
    for at, (actual, control, expected) in enumerate(tensors):
        share = max(_ROUNDOFFS * dtype_of(actual).roundoff, _LEAST_SHARE) if dtype_of(actual).inexact else 0.0
        bound = np.full(expected.shape, task.settings.slack * share * np.abs(expected * 1.0).max(initial=0))
        off, control_off = (np.abs(widen(output) * 1.0 - expected) > bound for output in (actual, control))
        if off.any() and not control_off.any():
            wrong.append(Mismatch("output", at, comparison.subject(at), widen(actual), expected, bound, off))
    advice = ["`round` takes a half to the even integer"]
    return verdicts.wrong_values(sample, wrong, advice) if wrong else outcome


@value_variant("halves", judge=_rounding_exactly)
def halves(inputs: Inputs) -> Trials:
    """A quantiser's inputs lie exactly halfway between two steps."""
    task, call, contract = inputs.task, inputs.call, inputs.contract
    if not _rounded(task, call):
        return
    real = [at for at in inputs.floating if not dtype_of(call.arrays[at]).complex]
    scales = [at for at in real if widen(call.arrays[at]).min() > 0]
    fractions = {path: n for path, n in plain_arguments(call, [float]).items() if not n.is_integer()}
    numbers = {path: float(_power_of_two(np.asarray(n))) for path, n in fractions.items() if n >= 1e-3}
    call = with_arguments(call, numbers)
    call = contract.edited(call, scales, _power_of_two) or call
    steps = [*numbers.values(), *(float(widen(call.arrays[at]).min()) for at in scales), 1.0]
    data = [at for at in real if at not in scales]
    for step in sorted({min(step, 1 / step) for step in steps}):
        made = contract.edited(call, data, partial(_on_a_grid, step / 2))
        if made and any(_rounded(task, made)):
            yield Trial(made, f"with values halfway between multiples of {step:g}")
            return


def _power_of_two(x: Array) -> Array:
    return np.asarray(2.0 ** np.round(np.log2(x)))


def _on_a_grid(step: float, x: Array) -> Array:
    return np.asarray(np.round(x / step) * step)
