"""What a pass left out shows in every report."""

import io

import pytest

from harness import Outcome
from harness.report import junit, markdown
from harness.report.overview import Overview
from harness.report.terminal import print_summary
from tests.report.records import partly_checked, record, result


def terminal(overview):
    print_summary(overview.record, file=(text := io.StringIO()))
    return text.getvalue()


@pytest.mark.parametrize("render", [terminal, markdown.render, junit.render])
def test_refusals_warnings_allowances_and_checks_that_did_not_run_are_shown(render):
    whole, partly = (render(Overview(record(each))) for each in (result(), partly_checked()))
    for words in (
        *("the cache was not compared", "second-order", "no double backward", "layout/transposed"),
        *("needs contiguous", "state/flags", "torch-gradcheck", "ties"),
    ):
        assert (words in partly, words in whole) == (True, False), words


def test_a_pass_of_the_errors_check_alone_verifies_nothing():
    refusal = result()
    refusal.checks = {"errors": Outcome("passed")}
    assert Overview(record(refusal)).exit_code == 2
    assert Overview(record(refusal, result(case="other"))).exit_code == 0
