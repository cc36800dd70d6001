"""`errors`: invalid input is refused."""

from harness.backends.liveness import is_assert, why_dead
from harness.judge import verdicts
from harness.judge.crash_context import DEVICE_LOST
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.dtypes import widen
from harness.model.errors import Refusal, UsageError, one_line
from harness.model.finding import Finding, Sample
from harness.model.result import Outcome


def recheck(task: Task, sample: Sample) -> Outcome:
    call = sample.call
    try:
        task.oracle.evaluate(call, [widen(array) for array in call.arrays])
    except Refusal as refusal:
        expected = refusal.error
    else:
        raise UsageError(f"{task.id}: the case is marked Invalid, but the reference accepts it")
    seen, why = Observation(task, call), f"the reference raises {one_line(expected)}"
    if dead := why_dead(task.backend, call.device, str(seen.error or "")):
        if not is_assert(dead):
            lines = [dead, "invalid input must be refused", why]
            return verdicts.failed(Finding(sample, DEVICE_LOST, lines=lines, fatal=True))
        # The message is kept, as it tells the caller that this process has lost its device.
        return Outcome("passed", dead)
    if seen.error is None:
        return verdicts.failure(sample, "invalid input was accepted", why)
    if call.op in task.backend.pinned_errors and not isinstance(seen.error, type(expected)):
        headline = f"invalid input raised {type(seen.error).__name__}, not {type(expected).__name__}"
        return verdicts.failure(sample, headline, one_line(seen.error), why)
    refused_as_such = not task.backend.is_unsupported(seen.error)
    return Outcome("passed" if refused_as_such else "unsupported", one_line(seen.error))
