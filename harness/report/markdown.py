"""summary.md, for a pull request or a CI job summary."""

import re
from collections.abc import Iterable, Iterator

from harness.model.result import STATUSES, Result
from harness.report.bugs import Bug
from harness.report.coverage import NO_NUMBERS
from harness.report.groups import item_count, ops_of
from harness.report.matrix import Matrix, cell_parts, in_words, legend
from harness.report.messages import describe
from harness.report.overview import Overview
from harness.report.text import clipped, counted, printable, single_line

# GitHub drops a job summary over 1 MiB, and refuses a comment over 65,536 characters.
MAX_BYTES = 60_000
MAX_LISTED = 20
# What the failures may take, so that the sections after them have room.
MAX_BUG_BYTES = 30_000
_UNVERIFIED = ("inconclusive", "known", "unsupported", NO_NUMBERS, "skipped")


def render(overview: Overview) -> str:
    environment = [[code(key), code(value)] for key, value in overview.environment.items()]
    blocks = [
        f"## Gradient harness: {overview.verdict.lower()}",
        f"**{overview.tally}.** Only items that passed by comparing numbers count as verified.",
        "\n".join(_bullets(overview.caveats)),
        _totals(overview),
        *_changes(overview),
        *_completed_entries(overview),
        *_bugs(overview.bugs),
        " ".join(overview.advice),
        _stale(overview),
        *_omissions(overview),
        *(_reasons(overview, status) for status in _UNVERIFIED),
        *map(_matrix, overview.matrices),
        _folded("Environment", _table(["", ""], environment)),
    ]
    return "\n\n".join(_within(MAX_BYTES, list(filter(None, blocks)), "section")) + "\n"


def code(text: str) -> str:
    """`text` as a code span: the one place where GitHub reads no markup, link, mention or emoji."""
    text = single_line(text)
    fence = _fence(text, 1)
    padding = " " if "`" in text or not text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _within(budget: int, blocks: list[str], noun: str) -> Iterator[str]:
    """Those whole blocks that fit, and a count of the others."""
    left_out = 0
    for block in blocks:
        size = len(block.encode()) + 2
        if size <= budget:
            budget -= size
            yield block
        else:
            left_out += 1
    if left_out:
        yield f"*Left out for length: {counted(left_out, noun)}. See report.html.*"


def _bullets(entries: list[str]) -> Iterator[str]:
    yield from (f"- {code(entry)}" for entry in entries[:MAX_LISTED])
    if len(entries) > MAX_LISTED:
        yield f"- and {len(entries) - MAX_LISTED:,} more"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["|".join(["", *(cell.replace("|", r"\|") for cell in row), ""]) for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def _short_table(header: list[str], rows: list[list[str]]) -> str:
    rest = f"\n\nand {len(rows) - MAX_LISTED:,} more" if len(rows) > MAX_LISTED else ""
    return _table(header, rows[:MAX_LISTED]) + rest


def _folded(title: str, body: str) -> str:
    return body and f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _totals(overview: Overview) -> str:
    statuses = [status for status in (*STATUSES, NO_NUMBERS) if overview.counts[status]]
    rows = [
        [code(matrix.title), str(len(matrix.rows)), *(f"{matrix.totals[status]:,}" for status in statuses)]
        for matrix in overview.matrices
    ]
    header = ["verified" if status == "passed" else in_words(status) for status in statuses]
    return _table(["backend", "ops", *header], rows)


def _changes(overview: Overview) -> Iterator[str]:
    if overview.changes == {}:
        yield "No change from the baseline."
    for kind, changes in (overview.changes or {}).items():
        rows = [[code(change.id), code(change.before), change.after] for change in changes]
        yield f"### {kind.capitalize()}: {len(changes):,}"
        yield _short_table(["item", "baseline", "now"], rows)


def _completed_entries(overview: Overview) -> Iterator[str]:
    if overview.completed_entries:
        yield "### Known issues with their symptoms filled in"
    for text in overview.completed_entries:
        yield _block("toml", text)


def _bugs(bugs: list[Bug]) -> Iterator[str]:
    if bugs:
        yield f"### Failures: {counted(len(bugs), 'likely cause')}"
        yield from _within(MAX_BUG_BYTES, list(map(_bug, bugs)), "likely cause")


def _bug(bug: Bug) -> str:
    text = clipped(printable(describe(bug.results[0])), 3000)
    if bug.extent:
        text += f"\n\nand {single_line(bug.extent)}"
    if bug.onset:
        text += f"\n{bug.onset}"
    return _block("text", text)


def _stale(overview: Overview) -> str:
    rows = [[code(results[0].id), str(len(results)), code(why)] for why, results in overview.stale.items()]
    table = _short_table(["no longer fails", "items", "entry"], rows)
    return table and f"### Stale known issues\n\n{table}"


def _extent(results: list[Result]) -> list[str]:
    """The columns "ops" and "items"."""
    return [code(ops_of(results)), f"{len(results):,}"]


def _omissions(overview: Overview) -> Iterator[str]:
    for kind, found in overview.omissions.items():
        rows = [[code(key.what or "-"), *_extent(items), code(key.why)] for key, items in found.items()]
        title = f"{kind.capitalize()}s: in {counted(item_count(found), 'item')}"
        yield _folded(title, _short_table(["check", "ops", "items", "reason, of the first"], rows))
    rows = [[code(name), *_extent(items)] for name, items in overview.allowances.items()]
    yield _folded("Allowances that passes rest on", _short_table(["allowance", "ops", "items"], rows))


def _reasons(overview: Overview, status: str) -> str:
    rows = [[*_extent(items), code(why)] for why, items in overview.reasons(status).items()]
    title = f"{in_words(status).capitalize()}: {counted(overview.counts[status], 'item')}"
    return _folded(title, _short_table(["ops", "items", "reason"], rows))


def _matrix(matrix: Matrix) -> str:
    """Only the ops that did not pass throughout."""
    rows = []
    for op, row in matrix.rows.items():
        statuses = {status for counts in row.values() for status in counts}
        if statuses - {NO_NUMBERS} != {"passed"}:
            cells = [cell_parts(row[dtype]) if dtype in row else [] for dtype in matrix.dtypes]
            rows.append([code(op), *("+".join(text for _, text in cell) for cell in cells)])
    if not rows or set(matrix.totals) == {"skipped"}:
        return ""
    table = _table(["op", *map(code, matrix.dtypes)], rows)
    body = f"On {code(matrix.title)}. {legend(matrix.totals)}\n\n{table}"
    return _folded(f"By op and dtype: {counted(len(rows), 'op')} not verified throughout", body)
