"""Progress on stderr: a bar on a terminal, and now and then a line in a log."""

import time

from rich import progress
from rich.console import Console

from harness.report.matrix import tally
from harness.report.text import counted
from harness.suite.recording import Recorder

BAR_SECONDS = 0.2
LOG_SECONDS = 10.0


def pace(done: int, resumed: int, total: int, seconds: float) -> str:
    """Such as "600 of 3,000 after 20 s, about 80 s left". Items from a checkpoint took no time."""
    line = f"{done:,} of {total:,} after {_duration(seconds)}"
    if done <= resumed:
        return line
    return f"{line}, about {_duration(seconds * (total - done) / (done - resumed))} left"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Progress:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._bar: progress.Progress | None = None
        self._started: float | None = None
        self._due = 0.0

    def update(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + (BAR_SECONDS if self._console.is_interactive else LOG_SECONDS)
        if self._started is None:
            self._started = now
            self._begin()
            return
        counts = self._recorder.counts
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=counts.total(), description=tally(counts))
        else:
            resumed, total = len(self._recorder.resumed_ids), self._recorder.total or 0
            self._console.print(
                f"{pace(counts.total(), resumed, total, now - self._started)}: {tally(counts)}"
            )

    def _begin(self) -> None:
        total, resumed = self._recorder.total or 0, len(self._recorder.resumed_ids)
        line = f"Checking {counted(total, 'item')}"
        if self._recorder.options.resume:
            line += f", of which the checkpoint holds {resumed:,}" if resumed else "; there is no checkpoint"
        self._console.print(line)
        if self._console.is_interactive:
            self._bar = progress.Progress(
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(compact=True),
                "{task.description}",
                console=self._console,
                transient=True,
                refresh_per_second=4,
                # The default of 30 s sees only a few items of a backend that compiles.
                speed_estimate_period=600,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=total, completed=resumed)
            self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
