"""`gradient`: every element of the backward's result for a random cotangent, in the example's dtype."""

from dataclasses import replace

from harness.judge import accounting, verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.confirmation import confirm
from harness.judge.observing import draw_cotangents
from harness.model.errors import listed
from harness.model.result import Outcome

_REDRAWS = 3


def run(comparison: Comparison) -> Outcome:
    if skip_reason := unless_gradients_compare(comparison):
        return skip_reason
    agreement = comparison.once(Comparison.compare_gradients)
    if failure := comparison.failure(agreement, "gradient"):
        return failure
    by_tensor, seed = agreement.by_subject, comparison.task.settings.seed
    # A gradient may be small by the luck of one cotangent, and random signs hide a sum that stalls.
    draws = [(seed, False)] if comparison.may_stall and not comparison.has_one_cotangent else []
    draws += [(seed + 1000 * draw, True) for draw in range(1, _REDRAWS + 1)]
    for other_seed, signed in draws:
        if signed and not any(stats.doubt for stats in by_tensor.values()):
            break
        drawn = draw_cotangents(comparison.seen.outputs, comparison.evaluation.tracked, other_seed, signed)
        other = comparison.with_cotangents(drawn)
        if skip_reason := unless_gradients_compare(other):
            return skip_reason
        agreement = other.compare_gradients()
        if failure := other.failure(agreement, "gradient"):
            return failure
        by_tensor |= {name: stats for name, stats in agreement.by_subject.items() if by_tensor[name].doubt}
    accounting.tick_off_example(comparison.task, by_tensor)
    outcome = verdicts.proven(by_tensor)
    if not comparison.oracle.independent:
        outcome = _confirmed(comparison, outcome)
    return outcome if outcome.status == "failed" else state_after_backward(comparison) or outcome


def state_after_backward(comparison: Comparison) -> Outcome | None:
    if (task := comparison.task.whole_step) is None:
        return None
    step = Comparison(task, replace(comparison.asked_as("gradient"), cotangents=None))
    if step.broken:
        return step.broken
    if not (failure := step.failure(step.compare_outputs(), "gradient")):
        return None
    assert failure.finding is not None
    names = task.fn.state_names
    wrong = [replace(mismatch, subject=names[mismatch.position]) for mismatch in failure.finding.mismatches]
    lines = ["a checkpointed forward runs again during the backward, and so do its updates"]
    lines = [] if comparison.sample.variant else lines
    headline = f"after the backward, {listed([mismatch.subject for mismatch in wrong])} is wrong"
    return verdicts.failure(step.sample, headline, verdicts.worst_element(wrong[0]), *lines)


def unless_gradients_compare(comparison: Comparison) -> Outcome | None:
    if comparison.broken:
        return comparison.broken
    if not comparison.differentiable:
        why = "no output has a gradient" if comparison.call.wrt else "no input takes a gradient"
        return Outcome("skipped", f"nothing is differentiable: {why}")
    return comparison.backward_problem()


def _confirmed(comparison: Comparison, outcome: Outcome) -> Outcome:
    """Agreeing with itself proves a function's gradient only as far as finite differences confirm it."""
    if not comparison.task.needs_differences:
        return Outcome("inconclusive", "there is no reference, and gradcheck is waived")
    confirmation = comparison.once(confirm).outcome
    if confirmation.status == "failed":
        return confirmation
    if confirmation.status != "passed":
        return Outcome("inconclusive", f"there is no reference, and {confirmation.message}")
    if outcome.status != "passed":
        return outcome
    sensitivity = max(outcome.sensitivity or 0.0, confirmation.sensitivity or 0.0) or None
    return replace(outcome, message=confirmation.message, sensitivity=sensitivity)
