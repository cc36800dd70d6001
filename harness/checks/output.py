"""`output`: values, shape, dtype and device."""

import numpy as np

from harness.judge import accounting, verdicts
from harness.judge.comparison import Comparison
from harness.model.dtypes import widen
from harness.model.errors import listed
from harness.model.result import Outcome


def run(comparison: Comparison) -> Outcome:
    if comparison.broken:
        return comparison.broken
    agreement, oracle = comparison.once(Comparison.compare_outputs), comparison.oracle
    if failure := comparison.failure(agreement, "output") or _spoilt_state(comparison):
        return failure
    if not oracle.knows_outputs and oracle.repeats(comparison.call):
        return Outcome("skipped", "there is no reference, and no wider dtype to compare with")
    by_tensor = agreement.by_subject
    accounting.tick_off_example(comparison.task, by_tensor)
    outcome = verdicts.proven(by_tensor)
    if not oracle.knows_outputs and outcome.status == "passed":
        outcome.message = "against the function itself in a wider dtype"
    return outcome


def _spoilt_state(comparison: Comparison) -> Outcome | None:
    """All that can be asked of a buffer with no reference."""
    if comparison.oracle.knows_outputs:
        return None
    state, outputs = comparison.task.finite_state, enumerate(comparison.seen.outputs)
    names = [state[at] for at, output in outputs if at in state and not np.isfinite(widen(output)).all()]
    headline = f"the call leaves NaN or infinity in {listed(names)}"
    return verdicts.failure(comparison.asked_as("output"), headline) if names else None
