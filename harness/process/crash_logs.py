"""What a process leaves behind when it dies, and when it must be made to."""

import faulthandler
import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from traceback import FrameSummary, format_list
from typing import NamedTuple

LOG_NAME = "stderr"
_LOG_BYTES = 1 << 16
_OUTPUT_LINES = 6
_STACK_LINES = 10
_MOST_FRAMES = 12
_HARNESS = str(Path(__file__).parents[1]) + os.sep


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
    name = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
    return f"the process died of {name} ({signal.strsignal(-exit_code)})"


class Log(NamedTuple):
    # The seconds after which it was ended as hung, or 0.
    timed_out: float
    # Python's own word for the signal, for a host that cannot tell how its process ended.
    fatal_error: str
    # The end of stderr, and the stack.
    lines: list[str]


def read_log(folder: Path) -> Log:
    output, marker, dump = _read(folder)
    lines = [f"stderr: {line[:300]}" for line in output.splitlines() if line.strip()][-_OUTPUT_LINES:]
    frames = [frame for frame in _users_frames(_frames(dump)) if "<frozen" not in frame.filename]
    if frames:
        lines.append("stack, most recent call first:")
    for frame in frames[::-1][:_STACK_LINES]:
        lines.append(f'  File "{frame.filename}", line {frame.lineno} in {frame.name}')
    fatal_error = dump.partition("\n")[0] if marker.startswith("Fatal") else ""
    clock = re.findall(r"[\d.]+", marker)
    return Log(sum(float(part) * unit for part, unit in zip(clock, (3600, 60, 1))), fatal_error, lines)


def read_stack(folder: Path) -> list[FrameSummary]:
    """The stack that was dumped into the log, outermost first."""
    return _frames("".join(_read(folder)))


def _read(folder: Path) -> list[str]:
    """The end of the log in three parts: the output, the words with which a dump begins, and that dump."""
    text = ""
    with suppress(OSError), (folder / LOG_NAME).open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    return [*re.split(r"(Fatal Python error: |Timeout \([\d:.]+\)!)", text, maxsplit=1), "", ""][:3]


def _frames(dump: str) -> list[FrameSummary]:
    """Of the thread that died, or else of the one that ran the check."""
    threads = dump.split("\n\n")
    chosen = [thread for thread in threads if "Current thread" in thread and "File" in thread]
    # The main thread comes last. It waits there while an accelerator's backward runs on another.
    chosen += [thread for thread in reversed(threads) if _HARNESS in thread]
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', chosen[0]) if chosen else []
    return [FrameSummary(path, int(line), name) for path, line, name in reversed(found)]


def _users_frames(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Those below the harness's own, or else the last."""
    own = [at for at, frame in enumerate(frames) if frame.filename.startswith(_HARNESS)]
    return list((frames[own[-1] + 1 :] if own else frames) or frames[-1:])


def stack_text(frames: Sequence[FrameSummary]) -> str:
    """The user's frames, as a traceback shows them."""
    shown = _users_frames(frames)
    del shown[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
    # From tuples, which leave out the carets under each line.
    return "".join(format_list([(at.filename, at.lineno or 0, at.name, at.line) for at in shown]))
