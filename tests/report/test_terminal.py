import io

import pytest

from harness.report.overview import Overview
from harness.report.terminal import print_summary
from tests.report.records import hostile_record, large_record, record, result


@pytest.fixture(autouse=True)
def no_forced_colour(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def printed(run, baseline=None, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_summary(Overview(run, baseline), stream)
    return stream.buffer.getvalue().decode(encoding)


def test_the_table_counts_each_op_and_dtype():
    run = record(
        result(),
        result(case="wide"),
        result(case="masked", status="failed"),
        result(dtype="bfloat16", status="unsupported"),
        result("relu", dtype="bfloat16"),
    )
    rows = [line.split() for line in printed(run).splitlines()]
    assert rows[2:5] == [["op", "float32", "bfloat16"], ["relu", "-", "1"], ["softmax", "1F+2", "1U"]]


STRICT = {"environment": {"options": {"strict": True}}}
VERDICTS = {
    "PASSED: 1 passed, 1 known": record(result(), result(case="zero", status="known"), **STRICT),
    "INCOMPLETE: 1 passed, 1 known": record(result(), result("det", status="known"), **STRICT),
    "FAILED: 2 passed": record(result(), result("det", warnings=["float16 was refused"]), **STRICT),
    "PASSED: 1 passed, 1 inconclusive": record(result(), result("det", status="inconclusive")),
    "FAILED: 1 passed, 1 inconclusive": record(result(), result("det", status="inconclusive"), **STRICT),
    "FAILED: 1 passed": record(result(stale="was wrong"), **STRICT),
    "FAILED: 1 passed, 1 crashed": record(result(), result("det", status="crashed")),
    "INCOMPLETE: 1 passed (partial run)": record(result(), partial=True),
    "NOTHING VERIFIED: 1 unsupported": record(result(status="unsupported")),
    "NOTHING VERIFIED: no items": record(),
}


@pytest.mark.parametrize(("line", "run"), VERDICTS.items(), ids=VERDICTS)
def test_the_last_line_is_the_verdict(line, run):
    assert printed(run).splitlines()[-1] == line


def test_a_device_that_was_not_run_is_named_with_the_reason():
    assert "cuda: not run: no driver" in printed(record(result(), not_run={"cuda": "no driver"}))


def test_a_group_is_shown_once_by_its_saved_member_with_the_command_on_one_line():
    command = "harness replay " + "folder/" * 40 + "T.pt"
    members = [result(case=f"case{index}", status="failed", group="tail") for index in range(30)]
    members[7].saved, members[7].replay = "T.pt", command
    text = printed(record(*members))
    assert text.count("the gradient to x is wrong") == 1
    assert "softmax-case7-" in text
    assert f"\n  {command}\n" in text


def test_crashes_of_one_op_are_grouped_only_if_they_died_alike():
    deaths = {"a": "SIGSEGV", "b": "SIGSEGV", "c": "timed out"}
    run = record(*(result(case=case, status="crashed", message=how) for case, how in deaths.items()))
    assert "3 items, 2 likely causes" in printed(run)


@pytest.mark.parametrize(("status", "most_lines"), [("passed", 24), ("failed", 48)])
def test_the_summary_of_a_large_run_fits_a_screen(status, most_lines):
    run = large_record(5000)
    for each in run.results:
        each.status = status if each.status in ("failed", "crashed") else each.status
    assert len(printed(run).splitlines()) <= most_lines


def test_a_failure_of_a_stock_framework_is_called_a_new_finding():
    assert "new finding in stock torch" in printed(record(result(status="failed", backend="torch")))
    assert "new finding" not in printed(record(result(status="failed"), result(backend="torch")))


def test_the_table_fits_a_narrow_terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLUMNS": "80", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    rows = [line for line in printed(large_record(2000, ops=4)).splitlines() if line.startswith("op")]
    assert max(map(len, rows[:4])) <= 80


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_any_text_stays_text(encoding):
    text = printed(hostile_record(), encoding=encoding)
    assert "[bold]\\x00\\x1b[31m" in text
    assert not set(text) & set("\x00\x1b\r\u202e")
