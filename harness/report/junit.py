"""junit.xml, in the schema of Jenkins' xUnit plugin. It is green only if the run's exit code is 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.model.result import Result
from harness.report.coverage import (
    REFUSAL_ONLY,
    SHAPES_ONLY,
    checks_without_numbers,
    omissions,
    shortfall,
    why_no_numbers,
)
from harness.report.groups import grouped
from harness.report.messages import describe, reason
from harness.report.overview import Overview
from harness.report.text import printable

_TAGS = {"passed": None, "failed": "failure", "crashed": "error"}


def render(overview: Overview) -> str:
    root = Element("testsuites", name="gradient-harness")
    for name, results in grouped(overview.results, lambda item: f"{item.backend}.{item.device}").items():
        suite = SubElement(root, "testsuite", name=printable(name))
        for result in results:
            _add_case(suite, result)
    # What is wrong with the run as a whole, which no item would show.
    if problems := [line[0].lower() + line[1:] for line in overview.problems]:
        message = "\n\n".join(["\n".join(problems), *overview.completed_entries])
        marker = Result("run-is-complete", "run", "", "", "harness", "", "crashed", message=message)
        _add_case(SubElement(root, "testsuite", name="harness"), marker)
    for suite in root:
        _add_totals(suite)
        suite.set("skipped", str(len(suite.findall("*/skipped"))))
    if len(root) and overview.unverified:
        SubElement(root[0], "system-out").text = printable("\n".join(overview.unverified))
    _add_totals(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, result: Result) -> None:
    classname, name = printable(f"{result.backend}.{result.op}"), printable(result.id)
    case = SubElement(suite, "testcase", classname=classname, name=name, time=f"{result.seconds:.3f}")
    if tag := _TAGS.get(result.status, "skipped"):
        headline = reason(result) if tag != "skipped" else f"{result.status}: {reason(result)}"
        verdict = SubElement(case, tag, type=result.status, message=printable(headline))
        verdict.text = printable(describe(result))
    elif why := shortfall(result):
        SubElement(case, "skipped", type="unverified", message=printable(why))
    remarks = [*result.notes, *dict.fromkeys(map(str, omissions(result)))]
    if checks := checks_without_numbers(result):
        remarks.append(f"{', '.join(checks)}: {SHAPES_ONLY}")
    elif why_no_numbers(result) == REFUSAL_ONLY:
        remarks.append(REFUSAL_ONLY)
    if result.allowances:
        remarks.append(f"allowing for {', '.join(result.allowances)}")
    if result.stale:
        remarks.append(f"stale known issue: {result.stale}")
    if remarks:
        SubElement(case, "system-out").text = printable("\n".join(remarks))


def _add_totals(element: Element) -> None:
    cases = list(element.iter("testcase"))
    element.attrib |= {
        "tests": str(len(cases)),
        "failures": str(len(element.findall(".//failure"))),
        "errors": str(len(element.findall(".//error"))),
        "time": f"{sum(float(case.attrib['time']) for case in cases):.3f}",
    }
