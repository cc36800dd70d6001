"""The verdict on a variant with values of its own. They are our idea, so it fails only if it is a fair test.

The control is the reference, run in the working dtypes. It costs nothing while variants pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation
from harness.judge.own_errors import natively
from harness.judge.task import Task
from harness.model import allowances
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.result import Outcome, Reason
from harness.variants import excuses
from harness.variants.excuses import excused
from harness.variants.judging import has_no_value, judge, tensor_names
from harness.variants.validity import skip_reason

# The reference fails from this share of the bound on.
_NEARLY_FAILS = 0.5


def compare(task: Task, sample: Sample, controlled: bool = True) -> Outcome:
    """Unless it is `controlled`, the values are the user's own, and nothing excuses a failure on them."""
    why = skip_reason(task, sample.call)
    # Autograd refuses a write into an input that takes a gradient, and that is no fault of the variant's.
    if task.on_variant and not (why and skip_reason(task, sample.call.with_wrt(()))):
        task.on_variant(sample.call)
    if why:
        return Outcome("skipped", why)
    try:
        comparison = Comparison(task, sample)
        outcome = _controlled(comparison) if controlled else judge(comparison)
    except Refusal as refusal:
        refused = Outcome("skipped", f"{Reason.REFUSED}: {refusal}")
        return _forward_failure(task, sample, controlled) or refused
    if outcome.status == "unsupported" and comparison.broken and task.treatment.looks_inside:
        return _forward_failure(task, sample, controlled) or outcome
    watches_writes = "state" in task.settings.checks and "mutation" not in task.settings.skip
    if watches_writes and outcome.status == "passed" and (victim := comparison.seen.overwritten()):
        return verdicts.failure(comparison.sample, f"{victim} was overwritten")
    return outcome


def _forward_failure(task: Task, sample: Sample, controlled: bool) -> Outcome | None:
    """A side may refuse only its backward, or only to record a graph, as when it writes into an input."""
    if not sample.call.wrt:
        return None
    outcome = compare(task, replace(sample, call=sample.call.with_wrt(()), cotangents=None), controlled)
    return outcome if outcome.status == "failed" else None


def _controlled(comparison: Comparison) -> Outcome:
    task = comparison.task
    if has_no_value(comparison.arrays, comparison.evaluation.outputs):
        return Outcome("skipped", Reason.NO_VALUE.value)
    # The reference's very bits cannot fail, but only a bound shows whether they prove anything.
    if not (comparison.broken or _may_tick_off(comparison)) and _repeats_the_reference(task, comparison.seen):
        return Outcome("passed")
    outcome = excused(
        task,
        judge(comparison),
        (excuses.UNREAD_INPUT, excuses.GRAPH_EDGES, excuses.ORDER_OF_TIES, excuses.STORED_ZERO),
    )
    if not (outcome.finding and outcome.finding.mismatches):
        return outcome
    left = _unexplained(comparison, outcome)
    if left.excused and outcome.finding.mismatches[0].kind == "output":
        # The gradients are still to be judged.
        of_gradients = judge(comparison, outputs=False)
        if of_gradients.finding and of_gradients.finding.mismatches:
            left = _unexplained(comparison, of_gradients)
    return excused(task, left, [excuses.OVERFLOWS_ANYWAY, excuses.STOCK_HALF_SUM, excuses.OTHER_CONSTANTS])


def _may_tick_off(comparison: Comparison) -> bool:
    seen, ledger = comparison.seen, comparison.task.ledger
    named = zip(tensor_names(seen.call, len(seen.outputs)), (*seen.outputs, *(seen.gradients or ())))
    return any(ledger.is_open(name) and tensor is not None and widen(tensor).any() for name, tensor in named)


def _repeats_the_reference(task: Task, seen: Observation) -> bool:
    if task.context.repeats_reference:
        native = natively(task, seen.call, seen.cotangents)
        task.context.repeats_reference = native is not None and seen.repeats(native)
    return task.context.repeats_reference


def _unexplained(comparison: Comparison, outcome: Outcome) -> Outcome:
    """The failure, without the tensors that the control or an overflow explains."""
    task, finding = comparison.task, outcome.finding
    assert finding is not None
    if allowances.OVERFLOW and _spreads_an_overflow(comparison, finding):
        why = "an output is beyond its dtype's range, and others may depend on it"
        return excuses.as_excused(outcome, allowances.OVERFLOW, why)
    wrong = beyond_the_reference(task, finding) if allowances.CONTROL else finding.mismatches
    if len(wrong) == len(finding.mismatches):
        return outcome
    if wrong:
        return verdicts.wrong_values(finding.sample, wrong)
    why = f"the reference itself is as wrong on it in {task.dtype}"
    return excuses.as_excused(outcome, allowances.CONTROL, why)


def beyond_the_reference(task: Task, finding: Finding) -> Sequence[Mismatch]:
    """The wrong tensors that the reference itself, run in the working dtypes, gets far less wrong."""
    sample, gradients = finding.sample, finding.kind == "gradient"
    if (native := natively(task, sample.call, sample.cotangents if gradients else None)) is None:
        return finding.mismatches
    tensors = dict(zip(sample.call.wrt, native.gradients or ()) if gradients else enumerate(native.outputs))
    return [wrong for wrong in finding.mismatches if not _as_wrong(tensors.get(wrong.position), wrong)]


def _spreads_an_overflow(comparison: Comparison, finding: Finding) -> bool:
    """As a running product does. A reference that can run in the working dtypes shows that by itself."""
    expectation, oracle = comparison.expectation, comparison.task.oracle
    return (
        oracle.independent
        and not hasattr(oracle, "fn")
        and finding.has_no_value(finding.mismatches[0].kind)
        and any(expectation.undefined.mask(at) is not None for at in range(expectation.output_count))
    )


def _as_wrong(native: Array | None, mismatch: Mismatch) -> bool:
    if native is None or native.shape != np.shape(mismatch.expected):
        return False
    if not dtype_of(native).inexact:
        return bool((native != mismatch.expected).any())

    def worst(values: Array, where: Array) -> float:
        shares = np.abs(values - mismatch.expected) / np.maximum(mismatch.bound, np.finfo(np.float64).tiny)
        return float(np.max(np.where(np.isnan(shares), np.inf, shares), where=where, initial=0))

    control = worst(widen(native), np.abs(mismatch.expected) <= dtype_of(native).largest / 4)
    candidate = worst(mismatch.actual, mismatch.wrong)
    return control > _NEARLY_FAILS and candidate <= allowances.CONTROL.size * control
