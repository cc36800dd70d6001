"""`gradient`: the VJP for a random signed cotangent, every element, in the working dtype."""

from dataclasses import replace

from harness.checks import gradcheck, verdicts
from harness.checks.observing import draw_cotangents
from harness.checks.trial import Trial
from harness.model.dtypes import dtype_of
from harness.model.result import Outcome

_REDRAWS = 3
# A sum kept in half precision stalls from about this many terms on.
_LONG_SUM = 256


def run(trial: Trial) -> Outcome:
    if obstacle := obstacle_to_gradients(trial):
        return obstacle
    comparison = trial.once(Trial.compare_gradients)
    if objection := trial.objection(comparison, "gradient"):
        return objection
    proofs, seed = trial.proofs(comparison), trial.task.settings.seed
    # A gradient may be small by the luck of one cotangent, and random signs hide a sum that stalls.
    draws = [(seed, False)] * _may_stall(trial) + [
        (seed + 1000 * each, True) for each in range(1, _REDRAWS + 1)
    ]
    for other_seed, signed in draws:
        if signed and not any(each.weak for each in proofs.values()):
            break
        other = trial.with_cotangents(
            draw_cotangents(trial.seen.outputs, trial.evaluation.tracked, other_seed, signed)
        )
        if obstacle := obstacle_to_gradients(other):
            return obstacle
        comparison = other.compare_gradients()
        if objection := other.objection(comparison, "gradient"):
            return objection
        proofs |= {name: each for name, each in other.proofs(comparison).items() if proofs[name].weak}
    outcome = verdicts.proven(proofs)
    return outcome if trial.oracle.independent else _confirmed(trial, outcome)


def obstacle_to_gradients(trial: Trial) -> Outcome | None:
    if trial.broken:
        return trial.broken
    if not trial.differentiable:
        why = "no output has a gradient" if trial.call.wrt else "no input takes a gradient"
        return Outcome("skipped", f"nothing is differentiable: {why}")
    return trial.backward_problem()


def _may_stall(trial: Trial) -> bool:
    outputs = trial.seen.outputs
    half = any(dtype_of(each).half for each in (*outputs, *trial.call.arrays))
    return half and any(output.size >= _LONG_SUM for output in outputs)


def _confirmed(trial: Trial, outcome: Outcome) -> Outcome:
    """Agreeing with itself proves a function's gradient only as far as finite differences confirm it."""
    if not trial.task.needs_differences:
        return Outcome("inconclusive", "there is no reference, and gradcheck is waived")
    confirmation = trial.once(gradcheck.confirm).outcome
    if confirmation.status == "failed":
        return confirmation
    if confirmation.status != "passed":
        return Outcome("inconclusive", f"there is no reference, and {confirmation.message}")
    if outcome.status != "passed":
        return outcome
    sensitivity = max(outcome.sensitivity or 0.0, confirmation.sensitivity or 0.0) or None
    return replace(outcome, message=confirmation.message, sensitivity=sensitivity)
