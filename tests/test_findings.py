"""Each finding still shows the value that its page gives, and each built-in known issue is such a finding."""

import json
import math
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from docs.tools.findings import counted
from harness.backends import known_issues
from harness.backends.loading import load_backend
from tests.catalogue.inventory import CASES
from tests.extras import require

ROOT = Path(__file__).parents[1]
KNOWN = {file.stem: file for file in sorted((ROOT / "harness/backends/known").glob("*.toml"))}
NUMBER = re.compile(r"(\d+\.\d+(?:e[-+]?\d+)?)")


class Finding(NamedTuple):
    backend: str
    title: str
    text: str
    snippet: str

    def is_reason_of(self, issue):
        # A reason may begin with its finding's title.
        title, _, rest = issue.reason.partition(": ")
        if title in {each.title for each in findings(self.backend)}:
            return title == self.title and rest[-60:] in self.text
        return (rest or title)[-60:] in self.text


def page_of(backend):
    name = {"torch": "findings", "paddle-static": "findings-paddle"}.get(backend, f"findings-{backend}")
    return (ROOT / f"docs/{name}.md").read_text() if known_issues.read(KNOWN[backend]) else ""


def blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@cache
def findings(backend):
    sections = (each.partition("\n") for each in page_of(backend).split("\n### ")[1:])
    return [
        Finding(backend, title, " ".join(text.replace("\\", "").split()), blocks(text)[0])
        for title, _, text in sections
    ]


def runs_on(finding):
    if finding.backend.startswith("paddle"):
        return "paddle-static" if "static graph only" in finding.text else "paddle"
    return finding.backend


@cache
def shown(backend):
    """What each finding's snippet prints, by its title."""
    shared = blocks(page_of(backend))[0] + ("STATIC = True" if backend == "paddle-static" else "")
    own = [each for each in findings(backend) if runs_on(each) == backend]
    printed = subprocess.check_output(
        [sys.executable, "-P", Path(__file__).with_name("findings_runner.py")],
        input=json.dumps([shared, *(each.snippet for each in own)]),
        text=True,
    )
    return dict(zip((each.title for each in own), json.loads(printed.splitlines()[-1]), strict=True))


def agree(printed, documented):
    """Only the last digits of a float64 may differ, and an error's message may be cut short."""
    if re.match(r"\w+(Error|Exception): ", documented):
        return printed.startswith(documented)
    if documented.startswith("the process dies"):
        return printed.startswith("the process dies")
    ours, theirs = NUMBER.split(printed), NUMBER.split(documented)
    return ours[::2] == theirs[::2] and all(
        math.isclose(float(a), float(b), rel_tol=1e-13) for a, b in zip(ours[1::2], theirs[1::2])
    )


def test_a_mended_value_does_not_agree():
    assert agree("[0.8017811485877232, nan]", "[0.8017811485877235, nan]")
    for mended, documented in [
        ("0.16666666666666666", "0.1666666716337204"),
        ("[0.0, 6.0]", "[0.0, nan]"),
        ("[-1.0]", "[1.0]"),
        ("[1.0, 0.0]", "RuntimeError: invalid gradient"),
        ("[1.0]", "the process dies of SIGSEGV"),
    ]:
        assert not agree(mended, documented)


def test_defects_are_counted_by_kind_and_conventions_are_not():
    page = "# In\n## Wrong gradients\n### a\n### b\n## Crashes\n### c\n## Notes\n## Conventions\n### d\n"
    assert counted(page) == {"wrong derivatives": 2, "errors and crashes": 1}
    with pytest.raises(ValueError, match="no column counts the findings under 'Notes'"):
        counted(page.replace("## Notes\n", "## Notes\n### e\n"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "finding",
    [each for backend in KNOWN for each in findings(backend) if runs_on(each) == backend],
    ids=lambda finding: f"{finding.backend}: {finding.title}",
)
def test_a_finding_shows_its_value_without_the_harness(finding):
    require(finding.backend.partition("-")[0])
    versions = load_backend(finding.backend).versions()
    entries = [each for each in known_issues.read(KNOWN[finding.backend]) if finding.is_reason_of(each)]
    here = [each for each in entries if each.holds_for(versions) and each.fits_hardware("cpu")]
    if entries and not here:
        pytest.skip("it needs another version or other hardware")
    printed = shown(finding.backend)[finding.title]
    documented = finding.snippet.splitlines()[-1].removeprefix("# ")
    # A write out of bounds kills the process or not, as the heap happens to lie.
    if printed.startswith("the process dies") and any(each.crashes for each in here):
        return
    if not agree(printed, documented) and here and all(each.intermittent for each in here):
        pytest.skip(f"it is intermittent, and printed {printed}")
    assert agree(printed, documented), printed


@pytest.mark.parametrize("backend", KNOWN)
def test_each_known_issue_is_pinned_names_its_cases_and_is_a_finding(backend):
    for issue in known_issues.read(KNOWN[backend]):
        # A variant may reach a fault from any case.
        by_variant = issue.pins and all(pin.variant for pin in issue.pins)
        assert (issue.pins or issue.crashes) and (by_variant or "*" not in issue.case), issue.label
        assert all(not pin.is_vague and (pin.message or pin.kind) for pin in issue.pins), issue.label
        ops = {op: each for op, each in CASES.items() if known_issues._matches(op, issue.op)}
        assert any(
            issue.names(op, case, dtype) and issue.fits_device("cpu")
            for op, each in ops.items()
            for case in each.cases
            for dtype in each.dtypes(case)
        ), issue.label
        assert any(each.is_reason_of(issue) for each in findings(backend)), issue.label
