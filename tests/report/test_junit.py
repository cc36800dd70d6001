from xml.etree import ElementTree

from harness.model.result import STATUSES
from harness.report import junit
from harness.report.overview import Overview
from harness.report.text import printable
from tests.report.records import HOSTILE, hostile_record, record, result


def parsed(run):
    return ElementTree.fromstring(junit.render(Overview(run)).encode())


def test_only_a_pass_is_a_plain_testcase():
    root = parsed(record(*(result(case=status, status=status) for status in STATUSES)))
    tags = {case.get("name").split("-")[1]: [child.tag for child in case] for case in root.iter("testcase")}
    unverified = dict.fromkeys(("known", "inconclusive", "unsupported", "skipped"), ["skipped"])  # noqa: RUF024
    assert tags == {"passed": [], "failed": ["failure"], "crashed": ["error"], **unverified}
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == ["7", "1", "1", "4"]


def test_only_what_jenkins_schema_allows_is_written():
    totals = {"name", "time", "tests", "failures", "errors"}
    allowed = {"testsuites": totals, "testsuite": totals | {"skipped"}, "system-out": set()}
    allowed |= {"testcase": {"name", "classname", "time"}}
    for element in parsed(hostile_record()).iter():
        assert set(element.attrib) == allowed.get(element.tag, {"type", "message"})


def test_a_run_that_does_not_pass_is_not_green():
    strict = {"environment": {"options": {"strict": True}}}
    for run in (record(result(status="unsupported")), record(result(warnings=["no dtype"]), **strict)):
        assert parsed(run).get("errors") == "1"


def test_a_failure_ends_with_its_replay_command():
    failure = parsed(record(result(status="failed", replay="harness replay T.pt"))).find(".//failure")
    assert failure.get("message") == "the gradient to x is wrong"
    assert failure.text.endswith("21 of 3093 elements\n  harness replay T.pt")


def test_each_backend_and_device_is_a_suite():
    root = parsed(record(result(), result(case="other"), result(device="cuda")))
    assert {suite.get("name"): suite.get("tests") for suite in root} == {"Mine.cpu": "2", "Mine.cuda": "1"}


def test_a_partial_run_is_not_green():
    assert parsed(record(result())).get("errors") == "0"
    assert "partial" in parsed(record(result(), partial=True)).find(".//error").get("message")


def test_any_text_stays_text():
    root = parsed(hostile_record())
    assert printable(HOSTILE) in root.find(".//failure").text
    assert not {element.tag for element in root.iter()} & {"script", "img"}
