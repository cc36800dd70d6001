"""The summary that closes a run. It fits a screen, and leaves the rest to report.html."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import IO

from rich.console import Console
from rich.text import Text

from harness.report.comparison import FAILING
from harness.report.coverage import NO_NUMBERS
from harness.report.entry_text import in_ascii
from harness.report.groups import item_count, ops_of
from harness.report.matrix import Matrix, cell_parts, legend, tally
from harness.report.messages import describe, reason
from harness.report.overview import Overview
from harness.report.text import clipped, counted, first_few, printable, single_line

MAX_ROWS = 8
MAX_LISTED = 3
MAX_CAVEATS = 5
# Failures are given in full until they have taken this many lines, and then by their first line.
FAILURE_LINES = 12
MAX_HEADLINES = 5
MIN_OP_WIDTH = 16
LOG_WIDTH = 160

_STYLES = {
    "passed": "green",
    "failed": "bold red",
    "crashed": "bold red",
    "known": "cyan",
    "inconclusive": "yellow",
    "unsupported": "dim",
    NO_NUMBERS: "dim",
    "skipped": "dim",
}
_VERDICT_STYLES = {"PASSED": "bold green", "FAILED": "bold red"}
_SHORT_DTYPES = {"float": "f", "complex": "c", "int": "i"}


def print_summary(overview: Overview, file: IO[str] | None = None) -> None:
    console = plain_console(file)
    # A log or a pipe has no edge to wrap at.
    width = console.width if console.is_terminal else max(console.width, LOG_WIDTH)
    # Failures need the room.
    listed = 0 if overview.bugs else MAX_LISTED
    unverified = [
        *_reasons(overview, "unsupported", "Unsupported", min(listed, 1)),
        *_reasons(overview, "known", "Known issues", min(listed, 2)),
        *_reasons(overview, "inconclusive", "Inconclusive", min(listed, 2)),
        *_without_numbers(overview),
        *_omissions(overview),
        *_stale(overview),
    ]
    unicode = console.encoding.startswith("utf")
    for line in unverified:
        line.truncate(width, overflow="ellipsis" if unicode else "crop")
    tables = [line for matrix in overview.matrices for line in _table(matrix, width, len(overview.matrices))]
    entries = [[Text(text if unicode else in_ascii(text))] for text in overview.completed_entries]
    if entries:
        title = "Known issues with their symptoms filled in, to replace those in the file"
        entries.insert(0, [_heading(title)])
    closing = [*_changes(overview), *_closing(overview)]
    for lines in (tables, unverified, list(_bugs(overview)), *entries, closing):
        if lines:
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


def _table(matrix: Matrix, width: int, table_count: int) -> Iterator[Text]:
    """Every op if there are few, and otherwise the first that failed."""
    yield _heading(f"{matrix.title}: {tally(matrix.totals)}, in {counted(len(matrix.rows), 'op')}")
    shown, limit = matrix.rows, MAX_ROWS // table_count
    if len(shown) > limit:
        shown = {op: row for op, row in shown.items() if any(cell.keys() & FAILING for cell in row.values())}
    left_out, shown = len(shown) - limit, dict(islice(shown.items(), limit))
    if not shown or set(matrix.totals) == {"skipped"}:
        return
    names = [single_line(op) for op in shown]
    dtypes = [dtype for dtype in matrix.dtypes if any(dtype in row for row in shown.values())]
    longest = max(map(len, [*names, "op"]))
    # From the roomiest form to the tightest, until one fits.
    for short_header, most_parts in [(False, None), (True, None), (True, 1)]:
        header = [Text(_shortened(dtype) if short_header else single_line(dtype)) for dtype in dtypes]
        rows = [[_cell(row.get(dtype), most_parts) for dtype in dtypes] for row in shown.values()]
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

    yield line("op", header, "underline")
    yield from map(line, names, rows)
    if left_out > 0:
        yield Text(f"and {counted(left_out, 'more op')} that failed", "dim")
    tight = " Each cell shows only its gravest status." if most_parts else ""
    yield Text(legend(matrix.totals) + tight, "dim")


def _shortened(dtype: str) -> str:
    for word, letter in _SHORT_DTYPES.items():
        dtype = dtype.replace(word, letter)
    return single_line(dtype)


def _cell(counts: Counter[str] | None, most_parts: int | None) -> Text:
    if not counts:
        return Text("-", "dim")
    return Text("+").join(Text(text, _STYLES[status]) for status, text in cell_parts(counts)[:most_parts])


def _listing(title: str, entries: list[str], limit: int) -> Iterator[Text]:
    if entries:
        yield _heading(title)
        yield from (Text(f"  {single_line(entry)}") for entry in entries[:limit])


def _reasons(overview: Overview, status: str, title: str, limit: int) -> Iterator[Text]:
    reasons = overview.reasons(status)
    entries = [f"{ops_of(results, 3)} ({len(results)}): {why}" for why, results in reasons.items()]
    items = counted(overview.counts[status], "item")
    return _listing(f"{title}: {items} not verified, for {counted(len(entries), 'reason')}", entries, limit)


def _without_numbers(overview: Overview) -> Iterator[Text]:
    for why, results in overview.reasons(NO_NUMBERS).items():
        yield Text(single_line(f"In {counted(len(results), 'item')}, {why}: {ops_of(results, 3)}"), "dim")


def _omissions(overview: Overview) -> Iterator[Text]:
    for kind, found in overview.omissions.items():
        first, *others = found
        if kind == "warning" or not others:
            more = f" (and {len(others):,} more)" if others else ""
            names = f"{f'{first.what}: ' if first.what else ''}{first.why}{more}"
        else:
            names = first_few([f"{key.what} ({len(items):,})" for key, items in found.items()], 4)
        line = f"{kind.capitalize()}s in {counted(item_count(found), 'item')}: {names}"
        yield Text(single_line(line), {"warning": "yellow", "skipped check": "dim"}.get(kind, ""))
    if allowances := [f"{name} ({len(results):,})" for name, results in overview.allowances.items()]:
        yield Text(single_line(f"Allowances that passes rest on: {first_few(allowances, 4)}"), "dim")


def _stale(overview: Overview) -> Iterator[Text]:
    entries = [
        f"{results[0].id} ({counted(len(results), 'item')}): {why}" for why, results in overview.stale.items()
    ]
    return _listing(f"Stale known issues, which no longer fail and can go: {len(entries)}", entries, 2)


def _bugs(overview: Overview) -> Iterator[Text]:
    bugs = list(overview.bugs)
    if not bugs:
        return
    items = sum(len(bug.results) for bug in bugs)
    yield _heading(f"Failures: {counted(items, 'item')}, {counted(len(bugs), 'likely cause')}")
    room = FAILURE_LINES
    while bugs and room > 0:
        bug = bugs.pop(0)
        headline, *details = clipped(printable(describe(bug.results[0])), 6000).split("\n")
        yield Text(headline, "bold red")
        if bug.extent:
            yield Text(f"  and {single_line(bug.extent)}", "dim")
        if bug.onset:
            yield Text(f"  {bug.onset}")
        yield from map(Text, details)
        room -= len(details) + 2
    for bug in bugs[:MAX_HEADLINES]:
        first = bug.results[0]
        yield Text(single_line(f"{first.id}: {reason(first)} ({counted(len(bug.results), 'item')})"), "red")
    if bugs:
        left_out = len(bugs) - MAX_HEADLINES
        rest = f"{counted(left_out, 'more likely cause')}, and " if left_out > 0 else ""
        yield Text(f"report.html has {rest}every failure in full", "dim")
    yield from (Text(line, "cyan") for line in overview.advice)


def _changes(overview: Overview) -> Iterator[Text]:
    if overview.changes == {}:
        yield Text("No change from the baseline.")
    for kind, changes in (overview.changes or {}).items():
        entries = [f"{change.id}: {change.before} -> {change.after}" for change in changes]
        yield from _listing(f"Since the baseline, {kind}: {len(changes):,}", entries, 1)


def _closing(overview: Overview) -> Iterator[Text]:
    yield from (Text(single_line(caveat), "yellow") for caveat in overview.caveats[:MAX_CAVEATS])
    if left_out := overview.caveats[MAX_CAVEATS:]:
        yield Text(f"and {counted(len(left_out), 'more note')}, in report.html", "yellow")
    yield Text(f"{overview.verdict}: {overview.tally}", _VERDICT_STYLES.get(overview.verdict, "bold yellow"))
