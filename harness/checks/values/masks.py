"""Masks with other rows hidden, and logits that hold -inf."""

from functools import partial
from typing import Any

import numpy as np

from harness.checks.values.inputs import LONG_ROW, Inputs, value_variant
from harness.checks.values.options import with_options
from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants import excuses
from harness.variants.contract import Contract
from harness.variants.controls import compare
from harness.variants.indexing import MASKING, mask_levels
from harness.variants.matrices import Diagonal
from harness.variants.traits import InEveryRow, Sorted, is_constant
from harness.variants.variant import EXTREME, RARE, Trial, Trials

# A total is wrong from this share of the gradient's norm on.
_ROUNDOFFS, _LEAST_SHARE = 16, 0.02


def _has_masked_row(array: Array) -> bool:
    real = dtype_of(array).inexact and not dtype_of(array).complex and array.ndim and array.size
    return bool(real and (widen(array) <= MASKING).all(-1).any())


def _with_totals(task: Task, sample: Sample) -> Outcome:
    """A row that is all -1e9 rounds its scores away, so any weights pass the bound. They must add up."""
    outcome = compare(task, sample)
    suspect = outcome.status == "passed" and any(map(_has_masked_row, sample.call.arrays))
    return (_lost_total(task, sample) if suspect else None) or outcome


def _lost_total(task: Task, sample: Sample) -> Outcome | None:
    """Fails a gradient whose sum is off, where the reference's is the same in both precisions."""
    comparison = Comparison(task, sample)
    seen = comparison.seen
    native = natively(task, sample.call, seen.cotangents) if seen.gradients else None
    if native is None or not native.gradients or not seen.gradients:
        return None
    expectation, pairs = comparison.expectation, zip(seen.gradients, native.gradients)
    for index, (actual, control) in enumerate(pairs, expectation.output_count):
        if actual is None or control is None:
            continue
        expected = expectation.values[index]
        room = max(_ROUNDOFFS * expectation.roundoff(index), _LEAST_SHARE) * np.linalg.norm(expected)
        # Only a gradient that rounding scrambles has escaped the bound.
        for axis in range(expected.ndim) if np.linalg.norm(widen(control) - expected) > room else ():
            off, control_off = (np.linalg.norm((widen(g) - expected).sum(axis)) for g in (actual, control))
            if control_off < room / 8 and off > room * task.settings.slack:
                sums = f"its sums along axis {axis} are off by {off:.3g}"
                line = f"{sums}, and the reference's by {control_off:.1g}"
                return verdicts.failure(sample, f"{comparison.subject(index)} is wrong", line)
    return None


@value_variant("masks", EXTREME, judge=_with_totals, excuses=[excuses.EMPTY_ROW, excuses.EMPTY_INNER_ROW])
@with_options
def masks(inputs: Inputs) -> Trials:
    """A mask hides the start of a row, or all of it. The gradients of a row of -1e9 must still add up."""
    for at in range(len(inputs.call.arrays)):
        if mask_levels(inputs.contract, inputs.call, at):
            yield from _hiding(inputs.contract, inputs.call, at, is_long=False)
            if longer := inputs.with_long_rows(at):
                yield from _hiding(inputs.contract, longer, at, is_long=True)


def _hiding(contract: Contract, call: Call, at: int, is_long: bool) -> Trials:
    mask, loose = call.arrays[at], contract.without(at, InEveryRow, Diagonal)
    # An example that masks nothing does not say whether padding may come first.
    parts: dict[str, Any] = {"the start of some rows": np.s_[::2, : 3 * mask.shape[-1] // 4]}
    if is_constant(mask):
        parts = {"the end of some rows": np.s_[::2, -(mask.shape[-1] // 3 or 1) :]}
    if not is_long:
        parts["a whole row"] = np.s_[-1]
    for level in mask_levels(contract, call, at):
        shown = bool(level) if mask.dtype.kind == "b" else f"{level:g}"
        for words, where in parts.items():
            detail = f"with {words} of {call.names[at]} set to {shown}"
            hidden = loose.edited(call, [at], partial(_in_rows, where, level))
            yield Trial(hidden, f"{detail}, in rows of {LONG_ROW}" if is_long else detail)


@value_variant("left-padding", EXTREME, excuses=[excuses.SOME_EMPTY_ROWS, excuses.EMPTY_INNER_ROW])
def left_padding(inputs: Inputs) -> Trials:
    """A mask hides the first three quarters of some rows, if the function is right with one hidden."""
    for at in range(len(inputs.call.arrays)):
        loose, name = inputs.contract.without(at, Sorted, InEveryRow), inputs.call.names[at]
        for level in mask_levels(inputs.contract, inputs.call, at):
            if not inputs.passes("left-padding", loose.edited(inputs.call, [at], partial(_padded, level, 1))):
                continue
            for call in filter(None, (inputs.call, inputs.with_long_rows(at))):
                width = call.arrays[at].shape[-1]
                detail = f"with the first {3 * width // 4} of {width} in some rows of {name} set to {level:g}"
                yield Trial(loose.edited(call, [at], partial(_padded, level, 3 * width // 4)), detail)


def _padded(level: float, count: int, x: Array) -> Array:
    shown = x.max() if level <= MASKING else 1 - level
    return _in_rows(np.s_[::2], np.where(np.arange(x.shape[-1]) < count, level, shown), x)


def _in_rows(where: Any, value: Any, x: Array) -> Array:
    x.reshape(-1, x.shape[-1])[where] = value
    return x


@value_variant("masked", RARE, excuses=[excuses.INFINITE_ANYWAY])
@with_options
def masked(inputs: Inputs) -> Trials:
    """Logits start with a run of -inf, or a whole row is -inf."""
    for at in inputs.varied:
        array = inputs.call.arrays[at]
        if not (array.ndim and array.shape[-1] > 1 and not dtype_of(array).complex and inputs.is_logits(at)):
            continue
        trial = inputs.edited([at], _with_masked_run, "a leading run of -inf in {}")
        if trial.call is None:
            continue
        outputs, gradients = inputs.reference_on(list(map(widen, trial.call.arrays)))
        # Keys ignore a shift too, but an infinite one leaves some gradient without a value.
        if outputs and not any(np.isnan(tensor).any() for tensor in outputs + gradients):
            yield trial
            forward = inputs.call.with_wrt(())
            yield inputs.edited([at], partial(_in_rows, 0, -np.inf), "a whole row of -inf in {}", forward)
            if longer := inputs.with_long_rows(at):
                words = f"{3 * LONG_ROW // 4} leading -inf in rows of {LONG_ROW} in {{}}"
                yield inputs.edited([at], _with_masked_run, words, longer)


def _with_masked_run(x: Array) -> Array:
    return _in_rows(np.s_[::2, : 3 * x.shape[-1] // 4], -np.inf, x)
