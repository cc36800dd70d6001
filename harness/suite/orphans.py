"""Children that a kernel forked, and that outlive their worker."""

import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil


def kill_when_dead(worker: subprocess.Popen[bytes]) -> None:
    """A forked child holds the worker's pipe open, so that the controller would never see the worker die."""
    assert worker.stdout is not None
    pipe = f"pipe:[{os.fstat(worker.stdout.fileno()).st_ino}]"

    def watch() -> None:
        if worker.wait():
            _kill_holders(pipe)

    threading.Thread(target=watch, name="harness-orphans", daemon=True).start()


def _kill_holders(pipe: str) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            # The controller holds the other end, and so does a child of its own until it has started.
            if os.getpid() not in (process.pid, process.ppid()) and _holds(process.pid, pipe):
                process.kill()


def _holds(pid: int, pipe: str) -> bool:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(descriptor) == pipe:
                return True
    return False
