"""The tensors of one call as obligations: listed from the example, and met by any comparison."""

from collections.abc import Mapping

from harness.judge.comparison import Comparison
from harness.judge.elements import ErrorStats
from harness.judge.task import Task

_REMEDY = "give an example on which it has ordinary values"


def owe_tensors(example: Comparison) -> None:
    """Every output and gradient that the checks are about."""
    task, outputs = example.task, len(example.seen.outputs)
    if example.broken or not task.treatment.stands_alone:
        return
    indices = list(range(outputs)) if "output" in task.settings.checks and task.oracle.knows_outputs else []
    if "gradient" in task.settings.checks and example.seen.gradients is not None:
        indices += range(outputs, outputs + len(example.call.wrt))
    reason = "it is empty or zero on the example and on every variant, where any multiple of it would pass"
    for index in indices:
        task.ledger.owe(example.subject(index), _REMEDY, reason, task.settings)


def tick_off(task: Task, by_tensor: Mapping[str, ErrorStats]) -> None:
    """For tensors, by name, that are within their bounds."""
    for subject, stats in by_tensor.items():
        if stats.could_have_failed:
            task.ledger.meet(subject)


def tick_off_example(task: Task, by_tensor: Mapping[str, ErrorStats]) -> None:
    """What the example itself leaves in doubt stays owed, whatever a variant shows."""
    tick_off(task, by_tensor)
    for subject, stats in by_tensor.items() if task.treatment.stands_alone else ():
        reasons = {
            "it overflows its dtype": 2 * stats.overflowing > stats.size,
            "it underflows its dtype": 2 * stats.underflowing > stats.size,
            "a wrong one might have passed on this example": stats.doubt,
        }
        reason = next((words for words, holds in reasons.items() if holds), None)
        if reason and subject in task.ledger.subjects:
            task.ledger.meet(subject)
            task.ledger.owe(subject, _REMEDY, reason, task.settings, key=(subject, "on the example"))
