"""One line on a terminal that says what a slow check is doing."""

import shutil
import sys
import time
from weakref import WeakKeyDictionary

from harness.judge.task import Task

QUIET_SECONDS = 3.0
_started: WeakKeyDictionary[object, float] = WeakKeyDictionary()


def show(task: Task, doing: str) -> None:
    """With nothing to say, it clears the line. The suite shows its own progress."""
    if not (task.treatment.is_interactive and sys.stderr and sys.stderr.isatty()):
        return
    seconds = time.monotonic() - _started.setdefault(task.call, time.monotonic())
    if seconds >= QUIET_SECONDS:
        line = f"{task.id}, {seconds:.0f} s: {doing}" if doing else ""
        print(
            f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True
        )
