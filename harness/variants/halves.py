"""Inputs on which a quantiser rounds exact halves. With steps that are powers of two, nothing else rounds."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Mismatch, Sample
from harness.model.result import Outcome
from harness.variants import arguments, controls
from harness.variants.contract import contract_of
from harness.variants.indexing import Made
from harness.variants.validity import is_valid

# Smaller differences, as a share of the largest element, are left to the bound.
_ROUNDOFFS, _LEAST_SHARE = 8, 1e-3


def _rounded(task: Task, call: Call) -> list[bool]:
    """For each call of `round` in the reference, whether it met an exact half."""
    if not (task.treatment.looks_inside and task.oracle.independent):
        return []
    from harness.variants import torch_contexts

    if not torch_contexts.applies(task):
        return []
    with torch_contexts.Roundings() as roundings:
        is_valid(task, call)
    return roundings.met_halves


def on_half_steps(task: Task, call: Call, floating: Sequence[int]) -> Iterator[Made]:
    real = [at for at in floating if not dtype_of(call.arrays[at]).complex]
    if not _rounded(task, call):
        return
    contract = contract_of(task.call)
    scales = [at for at in real if widen(call.arrays[at]).min() > 0]
    numbers = {
        path: float(_power_of_two(np.asarray(value)))
        for path, value in arguments.plain_arguments(call).items()
        if type(value) is float and value >= 1e-3 and not value.is_integer()
    }
    call = arguments.with_arguments(call, numbers)
    call = contract.edited(call, scales, _power_of_two) or call
    steps = [*numbers.values(), *(float(widen(call.arrays[at]).min()) for at in scales), 1.0]
    data = [at for at in real if at not in scales]
    for step in sorted({min(each, 1 / each) for each in steps}):
        made = contract.edited(call, data, partial(_on_a_grid, step / 2))
        if made and any(_rounded(task, made)):
            yield made, f"values halfway between multiples of {step:g}"
            return


def _power_of_two(x: Array) -> Array:
    return np.asarray(2.0 ** np.round(np.log2(x)))


def _on_a_grid(step: float, x: Array) -> Array:
    return np.asarray(np.round(x / step) * step)


def rounds_another_way(task: Task, sample: Sample) -> Outcome | None:
    """The bound lets a value at a jump take either side. Here no rounding error can have moved it."""
    comparison = Comparison(task, sample)
    native = controls.natively(task, sample.call, None)
    if comparison.broken or native is None or not any(_rounded(task, sample.call)):
        return None
    mismatches = []
    tensors = zip(comparison.seen.outputs, native.outputs, comparison.evaluation.outputs)
    for at, (actual, theirs, expected) in enumerate(tensors):
        share = max(_ROUNDOFFS * dtype_of(actual).roundoff, _LEAST_SHARE) * dtype_of(actual).inexact
        bound = np.full(expected.shape, task.settings.slack * share * np.abs(expected * 1.0).max(initial=0))
        off, theirs_off = (np.abs(widen(each) * 1.0 - expected) > bound for each in (actual, theirs))
        if off.any() and not theirs_off.any():
            mismatches.append(
                Mismatch("output", at, comparison.subject(at), widen(actual), expected, bound, off)
            )
    return (
        verdicts.wrong_values(sample, mismatches, ["`round` takes a half to the even integer"])
        if mismatches
        else None
    )
