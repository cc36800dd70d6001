"""Excuses for variants with special values."""

from dataclasses import replace

import numpy as np

from harness.judge.bounds import typical_size
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, dtype_of, widen
from harness.model.finding import Finding
from harness.oracles.op_log import OpLog
from harness.variants import indexing, ops_seen, sparsity, torch_contexts
from harness.variants.excuses.rule import excuse, when
from harness.variants.judging import is_sound, judge
from harness.variants.validity import alike, outputs_on

_NUDGE, _AT_A_POLE = 2.0**-30, 2.0**40
_OF_LOGARITHMS = ("logsumexp", "logaddexp", "logcumsumexp", "_logcumsumexp")
# The error is in roundoffs: a few of 1, times an input of a few dozen.
_SATURATING, _SATURATION_ERROR = ("sigmoid", "tanh", "erf"), 256


@excuse(allowances.NO_ANSWER)
def NO_ANSWER(task: Task, finding: Finding) -> str | None:
    """For every input outside the example's contract."""
    return when(
        finding.has_no_value(), "the example shows no such input, and the function has no value on it"
    )


@excuse(allowances.NO_ANSWER)
def INFINITE_ANYWAY(task: Task, finding: Finding) -> str | None:
    """Masking a label's own logit makes the loss infinite. The gradients still show how -inf is handled."""
    finite = (np.isfinite(mismatch.expected[mismatch.wrong]).any() for mismatch in finding.mismatches)
    is_autograds = finding.has_no_value("gradient") and not task.has_own_backward
    if is_autograds and _takes_logarithms(task, finding) > 1:
        return "autograd gives NaN for a logarithm of zero, in whichever order of sums meets one"
    if not finding.has_no_value() or any(finite) or _loses_a_logarithm_of_zero(task, finding):
        return None
    gradients = judge(Comparison(task, finding.sample), outputs=False)
    return when(gradients.status == "passed", "the reference is infinite there")


def _takes_logarithms(task: Task, finding: Finding) -> int:
    """How many sums the reference takes among logarithms."""
    log = task.oracle.log_of(finding.sample.call) if task.oracle.independent else OpLog()
    return sum(entry.name in _OF_LOGARITHMS for entry in log.entries)


def _loses_a_logarithm_of_zero(task: Task, finding: Finding) -> bool:
    """For one sum of logarithms, -inf is an ordinary value. A chain of them may be rescaled instead."""
    negative = all((mismatch.expected[mismatch.wrong] < 0).all() for mismatch in finding.mismatches)
    return negative and _takes_logarithms(task, finding) == 1


@excuse(allowances.OVERFLOW)
def OVERFLOWS_ANYWAY(task: Task, finding: Finding) -> str | None:
    """For NaN or infinity, where the control cannot show that the reference does no better."""
    if not (task.treatment.infers_contract and (finding.has_no_value() or finding.has_no_value("gradient"))):
        return None
    sizes = np.concatenate([abs(mismatch.expected[mismatch.wrong]) for mismatch in finding.mismatches])
    if ((sizes > _AT_A_POLE) & np.isfinite(sizes)).all():
        return "the value is as good as infinite"
    now = natively(task, finding.sample.call, None)
    usual = natively(task, task.call, None) if now and now.error else None
    return when(usual and not usual.error, f"the reference refuses it in {task.dtype}")


@excuse(allowances.NAN_CONVENTION)
def DROPS_EVERY_NAN(task: Task, finding: Finding) -> str | None:
    """`where(x > 0, x, 0)` is a ReLU. This does not excuse a maximum along an axis, or `fmax`."""
    wrong, call = finding.mismatches, finding.sample.call
    if not (wrong and all(np.array_equal(m.wrong, np.isnan(m.expected)) for m in wrong)):
        return None
    reduces = all(m.wrong.shape != x.shape for m in wrong for x in call.arrays)
    on_purpose = not ops_seen.of_the_function(task, finding.sample).isdisjoint(["fmax", "fmin", "nan_to_num"])
    return when(
        not ((reduces or on_purpose) and ops_seen.only_takes_extremes(task, call)),
        "the function drops NaN wherever it lies",
    )


@excuse(allowances.NAN_CONVENTION)
def ORDER_OF_NAN(task: Task, finding: Finding) -> str | None:
    selects = ops_seen.selects(task, finding.sample.call)
    return when(selects, "the reference sorts its values, and NaN has no place among them")


@excuse(allowances.EMPTY_ROW)
def EMPTY_ROW(task: Task, finding: Finding) -> str | None:
    """A reference gives a row with nothing in it some value. That binds the function only if it was meant."""
    if finding.kind != "output":
        return None
    first = finding.mismatches[0]
    blank = not np.nan_to_num(first.actual[first.wrong]).any()
    arbitrary = np.ndim(first.expected) > 1 and first.expected[first.wrong].all()
    # PyTorch's own attention gives zeros, whether or not its caller has thought of it.
    by_default = getattr(task.oracle, "attends", False) and finding.has_no_value()
    why = "the two sides have other conventions for a row with nothing in it"
    return when(blank and (arbitrary or by_default), why)


@excuse(allowances.EMPTY_ROW)
def SOME_EMPTY_ROWS(task: Task, finding: Finding) -> str | None:
    """Behind padding, a window may leave some queries no key. It cannot leave a whole sequence none."""
    wrong = [mismatch.wrong for mismatch in finding.mismatches[:1] if np.ndim(mismatch.wrong)]
    whole = any(mask.reshape(len(mask), -1).all(1).any() for mask in wrong)
    return None if whole else EMPTY_ROW.reason(task, finding)


@excuse(allowances.EMPTY_ROW)
def EMPTY_INNER_ROW(task: Task, finding: Finding) -> str | None:
    """Deep in a model, the convention changes all that follows. So both sides are given the same."""
    arrays = finding.sample.call.arrays
    is_additive = any(dtype_of(x).inexact and (widen(x).real <= indexing.MASKING).any() for x in arrays)
    if is_additive or not (finding.mismatches and torch_contexts.can_look_inside(task)):
        return None
    with torch_contexts.EmptyRowsAreZero() as mode:
        agrees = is_sound(Comparison(task, finding.sample))
    return when(mode.met_one and agrees, "the two sides have other conventions for a query that sees no key")


@excuse(allowances.SATURATED)
def SATURATED(task: Task, finding: Finding) -> str | None:
    """In a far tail, `y * (1 - y)` is the usual backward of a sigmoid, and zero."""
    sample = replace(finding.sample, cotangents=None) if finding.kind == "output" else finding.sample
    errors = (abs(mismatch.actual - mismatch.expected).max() for mismatch in finding.mismatches)
    slight = finding.mismatches and all(
        error <= _SATURATION_ERROR * min(task.call.roundoff, FLOAT32_ROUNDOFF) for error in errors
    )
    ops = " and ".join(sorted(ops_seen.of_the_function(task, sample).intersection(_SATURATING)))
    if slight and any(0 < typical_size([x]) < 1e-5 for x in sample.call.arrays):
        return "it is off by a rounding of 1, as `exp(x) - 1` is"
    return when(ops and slight, f"its {ops} has rounded to the limit")


@excuse(allowances.UNIT_LENGTH)
def UNIT_LENGTH(task: Task, finding: Finding) -> str | None:
    """If its forward normalises the input, its backward must too."""
    why = "the function takes the input to be normalised, as it is in the example"
    return when(finding.kind != "gradient", why)


@excuse(allowances.TIE)
def ORDER_OF_TIES(task: Task, finding: Finding) -> str | None:
    """A top k may take the first or the last of equal elements, and all that it selects then differs."""
    call = finding.sample.call
    selects = finding.kind == "output" and ops_seen.selects(task, call)
    for step in (_NUDGE, -_NUDGE) if selects else ():
        nudged = [_tilted(widen(x), step) if dtype_of(x).inexact else x for x in call.arrays]
        outputs = outputs_on(task, call.with_arrays(nudged)) or ()
        others = [replace(wrong, expected=outputs[wrong.position]) for wrong in finding.mismatches if outputs]
        if others and all(replace(other, wrong=np.isfinite(other.expected)).is_within(2) for other in others):
            return "the function takes the first or the last of equal elements, and the reference another"
    return None


def _tilted(x: Array, step: float) -> Array:
    """Of equal elements, the later ones become slightly the greater, or with a negative step the smaller."""
    return np.asarray(x + step * np.maximum(abs(x), 1e-3) * np.linspace(0, 1, x.size).reshape(x.shape))


@excuse(allowances.OWN_CONSTANTS)
def OTHER_CONSTANTS(task: Task, finding: Finding) -> str | None:
    """With no reference, the function in float64 stands for one. It cannot if its limits go by dtype."""
    if task.oracle.independent or not (finding.mismatches and torch_contexts.can_look_inside(task)):
        return None
    if any((np.isnan(each.actual) & each.wrong).any() for each in finding.mismatches):
        return None
    call, native, wide = finding.sample.call, OpLog(), OpLog()
    with wide:
        outputs_on(task, call)
    if not task.oracle.run_natively(call, native):
        return None
    own, widened = (
        {n for entry in log.entries for n in entry.args if type(n) is float} for log in (native, wide)
    )
    numbers = [n for n in own - widened if not np.isclose(n, list(widened), 1e-6, 0).any()]
    return when(numbers, f"it uses {min(numbers, default=0):g} in {task.dtype}, and not in float64")


@excuse(allowances.STORED_ZERO)
def STORED_ZERO(task: Task, finding: Finding) -> str | None:
    """A dense reference finds the pattern as `A.to_dense() != 0`, so it jumps and the function does not."""
    call = finding.sample.call
    if finding.kind != "output" or not (nearly := sparsity.without_zeros(call)):
        return None
    at_zero, beside = Observation(task, call), Comparison(task, replace(finding.sample, call=nearly))
    steady = alike(at_zero.outputs, beside.seen.outputs, 8 * call.roundoff)
    return when(steady and is_sound(beside), "the reference takes a stored zero for no entry")
