"""How a worker's end is told: from its log, or from a result that has killed its device."""

from harness.model.result import Result
from harness.process.crash_logs import LOG_NAME, Watchdog, cause_of_death, read_log

__all__ = ["LOG_NAME", "Watchdog", "cause_of_death", "poisoning", "read_log"]


def poisoning(result: Result) -> str | None:
    """The error that has left the device unusable for this process, if the result tells of one."""
    from harness.backends.liveness import sticky_error

    texts = [result.message]
    for outcome in result.checks.values():
        texts += [outcome.message, *outcome.refused.values()]
    return sticky_error("\n".join(texts))
