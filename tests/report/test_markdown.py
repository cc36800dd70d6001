import re

from markdown_it import MarkdownIt

from harness.report import markdown
from harness.report.overview import Overview
from tests.report.records import hostile_record, large_record, record, result


def as_html(run, baseline=None):
    return MarkdownIt().enable("table").render(markdown.render(Overview(run, baseline)))


def test_one_bug_is_one_entry_with_its_replay_command():
    failures = [
        result(case=f"case{index}", status="failed", group="tail", replay=f"harness replay T_{index}.pt")
        for index in range(200)
    ]
    html = as_html(record(result("relu"), *failures))
    assert "<h2>Gradient harness: failed</h2>" in html
    assert html.count("<pre>") == html.count("harness replay") == 1
    assert "199 more items with the same likely cause" in html


def test_what_is_not_verified_is_listed_apart():
    others = [result(status, status=status) for status in ("known", "inconclusive", "unsupported")]
    html = as_html(record(result(stale="was off by 2"), *others))
    for status in ("known", "inconclusive", "unsupported"):
        assert re.search(f"<summary>{status}: 1 item</summary>.*the reason for {status}", html, re.I | re.S)
    assert re.search("Stale known issues.*was off by 2", html, re.S)


def test_changes_are_listed_only_with_a_baseline():
    run = record(result(status="failed"))
    assert "Newly failing: 1" in as_html(run, record(result()))
    assert "No change from the baseline" in as_html(run, run)
    assert "baseline" not in as_html(run)


def test_any_text_stays_inside_code():
    html = as_html(hostile_record(), record(result()))
    assert "@someone" in html
    outside = re.sub("<code.*?</code>", "", html, flags=re.S)
    assert [part for part in ("@someone", "script", "<img", "<a ", "7 * 7") if part in outside] == []
    # A pipe that split a cell would push the row's counts out of their columns.
    assert re.search(r"</code></td>\s*<td>1</td>\s*<td>1</td>\s*<td>2</td>", html)


def test_a_huge_run_fits_in_a_pull_request_comment():
    run = large_record(3000)
    for each in run.results:
        each.status, each.message = "failed", "wrong\n" + "detail " * 100
    text = markdown.render(Overview(run, large_record(3000)))
    assert len(text.encode()) < 65_536
    assert "Left out for length" in text
    assert text.count("```") % 2 == 0
