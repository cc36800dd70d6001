"""What a pass left out shows in every report."""

import io
import re
from dataclasses import replace

import pytest

from harness import Outcome
from harness.report import junit, markdown, page
from harness.report.overview import Overview
from harness.report.terminal import print_summary
from tests.report.records import on_empty_tensors, partly_checked, record, result


def terminal(overview):
    print_summary(overview, file=(text := io.StringIO()))
    return text.getvalue()


@pytest.mark.parametrize("render", [terminal, markdown.render, junit.render])
def test_refusals_warnings_allowances_and_checks_that_did_not_run_are_shown(render):
    whole, partly = (render(Overview(record(each))) for each in (result(), partly_checked()))
    for words in (
        *("the cache was not compared", "second-order", "no double backward", "layout/transposed"),
        *("needs contiguous", "state/flags", "torch-gradcheck", "ties"),
        *("xcused variant", "values/zeros", "singular-point"),
    ):
        assert (words in partly, words in whole) == (True, False), words


def test_a_pass_of_the_errors_check_alone_verifies_nothing():
    refusal = result()
    refusal.checks = {"errors": Outcome("passed")}
    assert Overview(record(refusal)).exit_code == 2
    assert Overview(record(refusal, result(case="other"))).exit_code == 0


@pytest.mark.parametrize("render", [terminal, markdown.render, junit.render, page.render])
def test_a_pass_on_empty_tensors_says_so_and_is_not_counted_as_verified(render):
    empty = on_empty_tensors(case="empty")
    # As an earlier release stored it.
    stored = replace(empty, shapes_only=[])
    for each, expected in [(empty, True), (stored, True), (result(case="other"), False)]:
        overview = Overview(record(result(), each))
        assert ("shapes checked, no number compared" in render(overview)) == expected
        assert overview.counts["passed"] == 2 - expected


def test_junit_shows_no_pass_for_empty_tensors_or_a_warning():
    run = record(result(), on_empty_tensors(case="empty"), result(case="warned", warnings=["no cache"]))
    assert junit.render(Overview(run)).count("<skipped") == 2


@pytest.mark.parametrize("render", [terminal, markdown.render, junit.render, page.render])
@pytest.mark.parametrize("status", ["known", "unsupported", "skipped", "inconclusive", "passed"])
def test_an_op_with_no_verified_item_is_named(render, status):
    symptoms = [{"tensor": "output"}] * (status == "known")
    run = record(result(), on_empty_tensors("det", "empty"), result("det", status=status, symptoms=symptoms))
    assert bool(re.search(r"No numbers were \w+ for det", render(Overview(run)))) == (status != "passed")


def test_stored_results_that_an_entry_without_symptoms_excused_do_not_pass():
    note = "its known-issues entry has no `symptoms`, so it excuses any failure of the checks that it names"
    for notes, code in [([note], 2), ([], 0)]:
        assert Overview(record(result(), result(case="nan", status="known", notes=notes))).exit_code == code


@pytest.mark.parametrize(
    ("status", "required", "options", "code"),
    [
        ("unsupported", [], {}, 0),
        ("unsupported", [], {"strict": True}, 2),
        ("unsupported", ["det"], {}, 2),
        ("inconclusive", ["det"], {"check": ["gradient"]}, 2),
        ("skipped", ["det"], {}, 2),
        ("skipped", ["det"], {"check": ["gradient"]}, 0),
        ("known", ["det"], {}, 0),
    ],
)
def test_a_required_op_with_no_compared_numbers_keeps_the_run_from_passing(status, required, options, code):
    items = result(), on_empty_tensors("det", "empty"), result("det", status=status)
    overview = Overview(record(*items, required={"Mine": required}, environment={"options": options}))
    assert (overview.exit_code, "<error" in junit.render(overview)) == (code, code != 0)
