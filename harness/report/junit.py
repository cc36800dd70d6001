"""junit.xml. Only a verified item is a plain testcase; one that proves nothing is marked as skipped."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.model.result import Result
from harness.report.overview import Overview, describe, grouped, reason
from harness.report.text import printable

_TAGS = {"passed": None, "failed": "failure", "crashed": "error"}


def render(overview: Overview) -> str:
    root = Element("testsuites", name="gradient-harness")
    for name, results in grouped(overview.results, lambda each: f"{each.backend}.{each.device}").items():
        suite = SubElement(root, "testsuite", name=printable(name))
        for result in results:
            _add_case(suite, result)
        _add_totals(suite, results)
    results = overview.results
    if overview.record.partial:
        # JUnit cannot say "partial", and a viewer would show an interrupted run as green.
        why = "; ".join(overview.record.gaps) or "the run stopped before its end"
        marker = Result("run-is-complete", "run", "", "", "harness", "", "crashed", message=f"partial: {why}")
        suite = SubElement(root, "testsuite", name="harness")
        _add_case(suite, marker)
        _add_totals(suite, [marker])
        results = [*results, marker]
    _add_totals(root, results)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, result: Result) -> None:
    classname, name = printable(f"{result.backend}.{result.op}"), printable(result.id)
    case = SubElement(suite, "testcase", classname=classname, name=name, time=f"{result.seconds:.3f}")
    if tag := _TAGS.get(result.status, "skipped"):
        headline = reason(result) if tag != "skipped" else f"{result.status}: {reason(result)}"
        verdict = SubElement(case, tag, type=result.status, message=printable(headline))
        verdict.text = printable(describe(result))
    remarks = result.notes + ([f"stale known issue: {result.stale}"] if result.stale else [])
    if remarks:
        SubElement(case, "system-out").text = printable("\n".join(remarks))


def _add_totals(element: Element, results: list[Result]) -> None:
    tags = Counter(_TAGS.get(result.status, "skipped") for result in results)
    element.attrib |= {
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
