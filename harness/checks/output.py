"""`output`: values, shape, dtype and device."""

from harness.checks import verdicts
from harness.checks.trial import Trial
from harness.model.result import Outcome


def run(trial: Trial) -> Outcome:
    if trial.broken:
        return trial.broken
    comparison = trial.once(Trial.compare_outputs)
    if objection := trial.objection(comparison, "output"):
        return objection
    if not trial.oracle.independent and trial.oracle.repeats(trial.call):
        return Outcome("skipped", "there is no reference, and no wider dtype to compare with")
    outcome = verdicts.proven(trial.proofs(comparison))
    if not trial.oracle.independent and outcome.status == "passed":
        outcome.message = "against the function itself in a wider dtype"
    return outcome
