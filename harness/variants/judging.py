"""Judging variants of the example. They are our idea, so each must be valid, and fair to the function."""

from contextlib import suppress
from dataclasses import replace

from harness.judge import accounting, verdicts
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.finite_differences.confirmation import confirm
from harness.judge.observing import Observation, gradient_name, output_name
from harness.judge.task import Task
from harness.model import allowances
from harness.model.allowances import Allowance
from harness.model.dtypes import dtype_of, widen
from harness.model.finding import Finding, Mismatch, Sample
from harness.model.result import Outcome
from harness.variants import controls
from harness.variants.dimensions import REDUCED_SIZE, cut_down
from harness.variants.tally import Tally
from harness.variants.validity import obstacle, trying

__all__ = ["Tally", "ask", "ask_again", "excused", "is_sound", "judge", "observe", "reduced", "smaller"]


def judge(comparison: Comparison, differences: bool = True, outputs: bool = True) -> Outcome:
    """Outputs and gradients in one verdict. A weak pass is still a pass here."""
    if comparison.broken:
        return comparison.broken
    task = comparison.task
    objection = (
        None
        if "output" in task.settings.skip or not outputs
        else comparison.objection(comparison.once(Comparison.compare_outputs), "output")
    )
    if objection is None and comparison.seen.cotangents is not None:
        objection = comparison.backward_problem() or comparison.objection(
            comparison.once(Comparison.compare_gradients), "gradient"
        )
        if objection is None and differences and task.needs_differences:
            confirmation = comparison.once(confirm).outcome
            objection = confirmation if confirmation.status == "failed" else None
    if objection is None and (differences or not task.needs_differences):
        for agreement in comparison.agreements:
            accounting.tick_off(task, comparison.proofs(agreement))
    return objection or Outcome("passed", allowances=comparison.allowances)


def ask(task: Task, sample: Sample, signed: bool = True, controlled: bool = True) -> Outcome:
    """The verdict on a variant with values of its own. If `controlled`, it fails only if it is fair."""
    why = obstacle(task, sample.call)
    # Autograd refuses a write into an input that takes a gradient, and that is no fault of the variant's.
    if task.on_variant and not (why and obstacle(task, sample.call.with_wrt(()))):
        task.on_variant(sample.call)
    if why:
        return Outcome("skipped", why)
    try:
        comparison = Comparison(task, sample, signed=signed)
        if controlled and controls.has_no_value(comparison.arrays, comparison.evaluation.outputs):
            return Outcome("skipped", "the reference has no value on it")
        # The reference's very bits cannot fail, but only a bound shows whether they prove anything.
        quick = controlled and not (comparison.broken or _may_tick_off(comparison))
        same = quick and controls.repeats_the_reference(task, comparison.seen)
        outcome = Outcome("passed") if same else judge(comparison)
        if controlled and outcome.status == "failed":
            return _controlled(comparison, outcome)
    except ReferenceRefuses as refusal:
        # It may be only the backward that refuses.
        forward = replace(sample, call=sample.call.with_wrt(()), cotangents=None)
        if sample.call.wrt and (outcome := ask(task, forward, signed, controlled)).status == "failed":
            return outcome
        return Outcome("skipped", f"the reference refuses it: {refusal}")
    watched = "state" in task.settings.checks and "mutation" not in task.settings.skip
    if watched and outcome.status == "passed" and (victim := comparison.seen.overwritten()):
        return verdicts.failure(comparison.sample, f"{victim} was overwritten")
    return outcome


def _may_tick_off(comparison: Comparison) -> bool:
    seen = comparison.seen
    names = [output_name(at, len(seen.outputs)) for at in range(len(seen.outputs))]
    names += [gradient_name(seen.call, at) for at in seen.call.wrt]
    return any(
        comparison.task.ledger.is_open(name) and tensor is not None and widen(tensor).any()
        for name, tensor in zip(names, (*seen.outputs, *(seen.gradients or ())))
    )


def _controlled(comparison: Comparison, outcome: Outcome) -> Outcome:
    task, finding = comparison.task, outcome.finding
    if why := controls.unread_input(task, comparison.call):
        return excused(outcome, allowances.UNREAD_INPUT, why)
    if why := controls.repeated_edges(task, comparison.call):
        return excused(outcome, allowances.REPEATS, why)
    if finding is None or not finding.mismatches:
        return outcome
    reason = allowances.CONTROL, f"the reference itself is as wrong on it in {task.dtype}"

    def unexplained(finding: Finding | None) -> list[Mismatch]:
        nonlocal reason
        if not (finding and finding.mismatches):
            return []
        if allowances.OVERFLOW and _spread_from_an_overflow(comparison, finding):
            reason = allowances.OVERFLOW, "an output is beyond its dtype's range, and others may depend on it"
            return []
        return controls.beyond_the_reference(task, finding)

    wrong = unexplained(finding)
    if not wrong and finding.mismatches[0].kind == "output":
        wrong = unexplained(finding := judge(comparison, outputs=False).finding)
    if finding is None or not wrong:
        return excused(outcome, *reason)
    if finding is not outcome.finding or len(wrong) < len(finding.mismatches):
        outcome = verdicts.wrong_values(finding.sample, wrong)
    if wrong[0].kind == "gradient" and (kernels := _stock_kernels_to_blame(comparison)):
        return excused(outcome, allowances.STOCK_HALF_SUM, f"PyTorch's own {kernels} sums in half precision")
    return outcome


def _spread_from_an_overflow(comparison: Comparison, finding: Finding) -> bool:
    """As in a running product. A reference that can run in the working dtypes shows that by itself."""
    expectation = comparison.expectation
    return (
        comparison.task.oracle.independent
        and not hasattr(comparison.task.oracle, "fn")
        and controls.gave_no_value(finding, finding.mismatches[0].kind)
        and any(expectation.undefined(at) is not None for at in range(expectation.output_count))
    )


def _stock_kernels_to_blame(comparison: Comparison) -> str | None:
    """That is a fault, but not the user's: it fails only if their own example shows it."""
    task, sample = comparison.task, comparison.sample
    grown = any(ours.size > theirs.size for ours, theirs in zip(sample.call.arrays, task.call.arrays))
    if (
        not task.treatment.looks_inside
        or not (grown or sample.policy.resized)
        or not any(dtype_of(each).half for each in sample.call.arrays)
    ):
        return None
    from harness.variants import torch_contexts

    if not torch_contexts.applies(task):
        return None
    mode = torch_contexts.StockBackwardInFloat32()
    seen = observe(torch_contexts.inside(task, mode), sample)
    repaired = mode.kernels and judge(comparison.judging(sample, seen), differences=False).status == "passed"
    return ", ".join(sorted(mode.kernels)) if repaired else None


def observe(task: Task, sample: Sample) -> Observation:
    seen = Observation(task, sample.call)
    wanted = seen.error is None and sample.call.wrt
    return seen.pull(sample.cotangents) if wanted and sample.cotangents is not None else seen


def ask_again(base: Comparison, sample: Sample, seen: Observation | None = None) -> Outcome:
    """The verdict on another run of the values of `base`."""
    seen = seen or observe(base.task, sample)
    if seen.repeats(base.seen) and base.once(is_sound):
        return Outcome("passed")
    try:
        return judge(base.judging(sample, seen), differences=seen.call.wrt != base.call.wrt)
    except ReferenceRefuses as refusal:
        return Outcome("skipped", f"the reference refuses it: {refusal}")


def is_sound(comparison: Comparison) -> bool:
    return judge(comparison, differences=False).status == "passed"


def reduced(example: Comparison) -> Comparison:
    """The example or, if that is large, a cut-down copy on which both sides agree."""
    return smaller(example, REDUCED_SIZE)


def smaller(example: Comparison, limit: int) -> Comparison:
    """Its arrays are on the host. Those of a large example on a device are cut down before they move."""
    task = example.task
    call = example.call if "shapes" in task.settings.skip else cut_down(task, example.call, limit)
    with suppress(ReferenceRefuses):
        if call is not example.call:
            comparison = trying(task, call, Comparison, task, Sample(example.sample.check, call).on_host())
            valued = not controls.has_no_value(comparison.arrays, comparison.evaluation.outputs)
            if valued and comparison.once(is_sound):
                return comparison
    whole = example.sample.on_host()
    return example if whole is example.sample else Comparison(task, whole)


def excused(outcome: Outcome, allowance: Allowance, why: str) -> Outcome:
    """A failure that the variant is no fair test of. It stands if the allowance is withheld."""
    if not (allowance and outcome.finding):
        return outcome
    message = f"{allowance.name}: {why}: {outcome.headline}"
    variant = outcome.finding.sample.variant
    return Outcome("skipped", message, excused={variant: message}, allowances=[allowance.name])
