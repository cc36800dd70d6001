"""The defects in docs/findings-libraries.md, and expecting the failure that one of them causes."""

import re
from contextlib import contextmanager
from pathlib import Path

from tests.verdicts import raises_failure

PAGE = (Path(__file__).parents[2] / "docs/findings-libraries.md").read_text()
INTRODUCTION, *_sections = PAGE.split("\n### ")
FINDINGS = dict(section.split("\n", 1) for section in _sections)


@contextmanager
def finds(title, check, variant=None):
    """Only this check may fail, in this variant. With no variant, it is the example that fails."""
    assert title in FINDINGS
    with raises_failure() as raised:
        yield
    failed = {
        name: re.findall(r'in its variant "(.*?)"', outcome.message)
        for name, outcome in raised.value.result.checks.items()
        if outcome.status == "failed"
    }
    assert failed == {check: [variant] if variant else []}, f"{failed} failed: {raised.value}"
