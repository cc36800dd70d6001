"""One line on a terminal that says what a slow check is doing."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.judge.task import Task

QUIET_SECONDS = 3.0


@contextmanager
def shown(task: Task, doing: str) -> Iterator[None]:
    """The suite shows its own progress."""
    seconds = time.monotonic() - task.context.started
    if seconds < QUIET_SECONDS or not (task.treatment.is_interactive and sys.stderr and sys.stderr.isatty()):
        yield
        return
    line = f"{task.id}, {seconds:.0f} s: {doing}"[: shutil.get_terminal_size().columns - 1]
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
