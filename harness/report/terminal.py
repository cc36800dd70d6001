"""The summary that closes a run. The table comes first, so that the failures stay on the screen."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import IO

from rich.console import Console
from rich.text import Text

from harness.report.overview import Matrix, Overview, cell_parts, describe, legend, ops_of, tally
from harness.report.results_file import RunRecord
from harness.report.text import clipped, counted, printable, single_line

MAX_BUGS = 25
MAX_CAVEATS = 12
MAX_LISTED = 8
ROWS_PER_HEADER = 40
MIN_OP_WIDTH = 16
LOG_WIDTH = 140

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "crashed": "bold red",
    "known": "cyan",
    "inconclusive": "yellow",
    "unsupported": "dim",
    "skipped": "dim",
}
_VERDICT_STYLES = {"PASSED": "bold green", "FAILED": "bold red"}
_SHORT_DTYPES = {"float": "f", "complex": "c", "int": "i"}


def print_summary(record: RunRecord, baseline: RunRecord | None = None, file: IO[str] | None = None) -> None:
    overview = Overview(record, baseline)
    console = plain_console(file)
    # A log or a pipe has no edge to wrap at.
    width = console.width if console.is_terminal else max(console.width, LOG_WIDTH)
    sections = [
        *(_table(matrix, width) for matrix in overview.matrices),
        _reasons(overview, "unsupported", "Unsupported"),
        _reasons(overview, "known", "Known issues"),
        _reasons(overview, "inconclusive", "Inconclusive"),
        _stale(overview),
        _bugs(overview),
        _changes(overview),
        _closing(overview),
    ]
    for section in sections:
        if lines := list(section):
            show(console, Text("\n").join([Text(), *lines]))


def plain_console(file: IO[str] | None = None) -> Console:
    # Soft wrapping leaves a replay command on one line, to be copied.
    return Console(file=file or sys.stdout, soft_wrap=True, highlight=False)


def show(console: Console, text: Text, end: str = "\n") -> None:
    """Print `text`, spelling out what the stream's encoding cannot hold."""
    with console.capture() as captured:
        console.print(text, end=end)
    console.file.write(captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding))
    console.file.flush()


def _heading(text: str) -> Text:
    return Text(single_line(text), "bold")


def _table(matrix: Matrix, width: int) -> Iterator[Text]:
    yield _heading(f"{matrix.title}: {tally(matrix.totals)}")
    if set(matrix.totals) == {"skipped"}:
        return
    names = [single_line(op) for op in matrix.rows]
    longest = max(map(len, [*names, "op"]))
    # From the roomiest form to the tightest, until one fits.
    for short_header, most_parts in [(False, None), (True, None), (True, 1)]:
        header = [Text(_shortened(dtype) if short_header else single_line(dtype)) for dtype in matrix.dtypes]
        rows = [
            [_cell(row.get(dtype), most_parts) for dtype in matrix.dtypes] for row in matrix.rows.values()
        ]
        gap = 1 if most_parts else 2
        widths = [gap + max(cell.cell_len for cell in column) for column in zip(header, *rows)]
        if longest + sum(widths) <= width:
            break
    name_width = min(longest, max(MIN_OP_WIDTH, width - sum(widths)))

    def line(name: str, cells: list[Text], style: str = "") -> Text:
        text = Text(clipped(name, name_width), style)
        text.align("left", name_width)
        for cell, cell_width in zip(cells, widths):
            text.append(" " * (cell_width - cell.cell_len)).append_text(cell)
        return text

    for index, (name, cells) in enumerate(zip(names, rows)):
        if index % ROWS_PER_HEADER == 0:
            yield line("op", header, "underline")
        yield line(name, cells)
    yield Text(legend(matrix.totals), "dim")
    if most_parts:
        yield Text("Each cell shows only its gravest status.", "dim")


def _shortened(dtype: str) -> str:
    for word, letter in _SHORT_DTYPES.items():
        dtype = dtype.replace(word, letter)
    return single_line(dtype)


def _cell(counts: Counter[str] | None, most_parts: int | None) -> Text:
    if not counts:
        return Text("-", "dim")
    return Text("+").join(Text(text, _STYLES[status]) for status, text in cell_parts(counts)[:most_parts])


def _listing(title: str, entries: list[str]) -> Iterator[Text]:
    if entries:
        yield _heading(title)
        yield from (Text(f"  {single_line(entry, 240)}") for entry in entries[:MAX_LISTED])
    if len(entries) > MAX_LISTED:
        yield Text(f"  and {len(entries) - MAX_LISTED:,} more, in report.html", "dim")


def _reasons(overview: Overview, status: str, title: str) -> Iterator[Text]:
    entries = [
        f"{ops_of(results, 3)} ({len(results)}): {why}" for why, results in overview.reasons(status).items()
    ]
    return _listing(f"{title}: {counted(overview.counts[status], 'item')}, not verified", entries)


def _stale(overview: Overview) -> Iterator[Text]:
    entries = [
        f"{results[0].id} ({counted(len(results), 'item')}): {why}" for why, results in overview.stale.items()
    ]
    return _listing("Stale known issues: these no longer fail, so their entries can go", entries)


def _bugs(overview: Overview) -> Iterator[Text]:
    bugs = overview.bugs
    if not bugs:
        return
    items = sum(len(bug.results) for bug in bugs)
    yield _heading(f"Failures: {counted(items, 'item')}, {counted(len(bugs), 'likely cause')}")
    for bug in bugs[:MAX_BUGS]:
        headline, *details = clipped(printable(describe(bug.results[0])), 6000).split("\n")
        yield Text()
        yield Text(headline, "bold red")
        if bug.extent:
            yield Text(f"  and {single_line(bug.extent)}", "dim")
        yield from map(Text, details)
    if len(bugs) > MAX_BUGS:
        yield Text(f"\nand {len(bugs) - MAX_BUGS:,} more likely causes, in report.html", "bold red")


def _changes(overview: Overview) -> Iterator[Text]:
    if overview.changes == {}:
        yield Text("No change from the baseline.")
    for kind, changes in (overview.changes or {}).items():
        entries = [f"{change.id}: {change.before} -> {change.after}" for change in changes]
        yield from _listing(f"Since the baseline, {kind}: {len(changes):,}", entries)


def _closing(overview: Overview) -> Iterator[Text]:
    yield from (Text(single_line(caveat), "yellow") for caveat in overview.caveats[:MAX_CAVEATS])
    if len(overview.caveats) > MAX_CAVEATS:
        yield Text(
            f"and {counted(len(overview.caveats) - MAX_CAVEATS, 'more note')}, in report.html", "yellow"
        )
    yield Text(f"{overview.verdict}: {overview.tally}", _VERDICT_STYLES.get(overview.verdict, "bold yellow"))
