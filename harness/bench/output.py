"""The table, printed a row at a time, and bench.json."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.text import Text

from harness.bench.jobs import PHASES, Job, Row
from harness.bench.timing import Timing
from harness.report.files import write_text
from harness.report.matrix import tally
from harness.report.messages import describe, reason
from harness.report.results_file import strict_json
from harness.report.terminal import plain_console, show
from harness.report.text import printable, single_line

FORMAT = 1
NAME = "bench.json"
# A time whose interquartile range is more than this share of it is marked.
NOISY = 0.2


class Table:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self.console = plain_console()
        self.rows: list[Row] = []
        self.width = max(len(_label(job)) for job in jobs)

    def say(self, text: str, style: str = "", end: str = "\n") -> None:
        show(self.console, Text(printable(text), style), end)

    def header(self) -> None:
        columns = "".join(f"{phase:>11} {'torch':>10} {'ratio':>7}" for phase in PHASES)
        self.say(f"\n{'op':<{self.width}} {columns}  largest input", "bold")

    def start(self, job: Job) -> None:
        """Named before it runs, so that a kernel which hangs or takes the process down is on the screen."""
        self.say(f"{_label(job):<{self.width}} ", end="")

    def add(self, row: Row) -> None:
        self.rows.append(row)
        result = row.result
        if result.status != "passed":
            style = "bold red" if result.status == "failed" else "yellow"
            self.say(f" {result.status}, not timed: {single_line(reason(result))}", style)
            return
        cells = (_cells(row.times.get(phase), row.torch_times.get(phase)) for phase in PHASES)
        largest = max(row.shapes, key=math.prod, default=[])
        self.say(f"{''.join(cells)}  {' x '.join(map(str, largest))}".rstrip())

    def close(self, remarks: Sequence[str]) -> None:
        failures = [describe(row.result) for row in self.rows if row.result.status == "failed"]
        for text in filter(None, ["\n".join([*self._notes(), *remarks]), *failures]):
            self.say(f"\n{text}")
        self.say(f"\n{tally(Counter(row.result.status for row in self.rows))}", "bold")

    def _notes(self) -> Iterator[str]:
        timings = [timing for row in self.rows for timing in (*row.times.values(), *row.torch_times.values())]
        if timings:
            yield "Times are medians. A ratio under 1 is faster than eager torch."
        if any(map(_noisy, timings)):
            yield f"~ marks a time whose interquartile range is over {NOISY:.0%} of it."
        yield from (f"{row.result.id}: {note}" for row in self.rows for note in row.result.notes)


def _label(job: Job) -> str:
    case = f"-{job.case}" if len(job.case_set.cases) > 1 else ""
    return single_line(f"{job.op}{case} {job.dtype}")


def _noisy(timing: Timing) -> bool:
    return timing.iqr > NOISY * timing.median


def _cells(own: Timing | None, eager: Timing | None) -> str:
    ratio = f"{own.median / eager.median:.2f}x" if own and eager else "-"
    return f"{_duration(own):>11} {_duration(eager):>10} {ratio:>7}"


def _duration(timing: Timing | None) -> str:
    if timing is None:
        return "-"
    return f"{'~' if _noisy(timing) else ''}{timing.median * 1e3:.{3 if timing.median < 0.1 else 0}f} ms"


def write(environment: dict[str, Any], rows: Sequence[Row], partial: bool, folder: Path) -> None:
    results = [
        row.result.to_json() | {key: value for key, value in asdict(row).items() if key != "result"}
        for row in rows
    ]
    document = {"format": FORMAT, "environment": environment, "partial": partial, "results": results}
    write_text(folder / NAME, f"{strict_json(document)}\n")
