"""What a process leaves behind when it dies, and when it must be made to."""

import faulthandler
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

LOG_NAME = "stderr"
_LOG_BYTES = 1 << 16
_OUTPUT_LINES = 6
_STACK_LINES = 10


class Watchdog:
    """Keeps the running item's stderr in a file, and adds the stack if the process dies or hangs.

    faulthandler's timer is a thread in C, so it also ends native code that holds the GIL.
    """

    def __init__(self, folder: Path, timeout: float, take_stderr: bool) -> None:
        self._log = os.open(folder / LOG_NAME, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._timeout = timeout
        self._take_stderr = take_stderr
        if take_stderr:
            faulthandler.enable(self._log)

    def __enter__(self) -> None:
        if os.fstat(self._log).st_size:
            os.ftruncate(self._log, 0)
        if self._take_stderr:
            self._take_stderr = False
            os.dup2(self._log, 2)
        faulthandler.enable(self._log)
        self.allow()

    def allow(self, extra_seconds: float = 0) -> None:
        """Start the clock again."""
        if self._timeout:
            faulthandler.dump_traceback_later(self._timeout + extra_seconds, exit=True, file=self._log)

    def __exit__(self, *exception: object) -> None:
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()


def cause_of_death(exit_code: int | None) -> str:
    if exit_code is None:
        return "the worker was lost"
    if exit_code >= 0:
        return f"the process exited with code {exit_code}"
    if -exit_code == signal.SIGKILL:
        return "the process was killed (SIGKILL), most likely for running out of memory"
    name = next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")
    return f"the process died of {name} ({signal.strsignal(-exit_code)})"


class Log(NamedTuple):
    timed_out: bool
    # Python's own word for the signal, for a host that cannot tell how its process ended.
    fatal_error: str
    # The end of stderr, and the stack.
    lines: list[str]


def read_log(folder: Path) -> Log:
    try:
        with (folder / LOG_NAME).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return Log(False, "", [])
    output, marker, dump = [
        *re.split(r"(Fatal Python error: |Timeout \([\d:.]+\)!)", text, maxsplit=1),
        "",
        "",
    ][:3]
    lines = [f"stderr: {line[:300]}" for line in output.splitlines() if line.strip()][-_OUTPUT_LINES:]
    if frames := _kernel_frames(dump):
        lines += ["stack, most recent call first:", *(f"  {frame}" for frame in frames)]
    fatal_error = dump.partition("\n")[0] if marker.startswith("Fatal") else ""
    return Log(marker.startswith("Timeout"), fatal_error, lines)


def _kernel_frames(dump: str) -> list[str]:
    """The frames of the thread that died, or else of the one that ran the check, down to the harness's."""
    threads, ours = dump.split("\n\n"), str(Path(__file__).parents[1]) + os.sep
    chosen = [each for each in threads if "Current thread" in each and "File" in each]
    # The main thread comes last. It waits there while an accelerator's backward runs on another.
    chosen += [each for each in reversed(threads) if ours in each]
    frames = re.findall(r"^ +(File .*)", chosen[0], re.MULTILINE) if chosen else []
    first_of_ours = next((index for index, frame in enumerate(frames) if ours in frame), len(frames))
    return [frame for frame in frames[: first_of_ours or 1] if "<frozen" not in frame][:_STACK_LINES]
