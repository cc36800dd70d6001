"""`output`: values, shape, dtype and device."""

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.model.result import Outcome


def run(comparison: Comparison) -> Outcome:
    if comparison.broken:
        return comparison.broken
    agreement = comparison.once(Comparison.compare_outputs)
    if objection := comparison.objection(agreement, "output"):
        return objection
    if not comparison.oracle.independent and comparison.oracle.repeats(comparison.call):
        return Outcome("skipped", "there is no reference, and no wider dtype to compare with")
    outcome = verdicts.proven(comparison.proofs(agreement))
    if not comparison.oracle.independent and outcome.status == "passed":
        outcome.message = "against the function itself in a wider dtype"
    return outcome
