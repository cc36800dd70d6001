"""From a Task to a Result: the one driver behind `check`, the suite, replay and bench."""

from harness.engine.driver import check_named, concluded, recheck, session, variants_of
from harness.engine.op_tasks import case_task, op_task, run
from harness.judge.task import Task

__all__ = [
    "Task",
    "case_task",
    "check_named",
    "concluded",
    "op_task",
    "recheck",
    "run",
    "session",
    "variants_of",
]
