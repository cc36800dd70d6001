"""The defects in docs/findings-libraries.md, and expecting the failure that one of them causes."""

import re
from contextlib import contextmanager
from pathlib import Path

from tests.verdicts import raises_failure

PAGE = (Path(__file__).parents[2] / "docs/findings-libraries.md").read_text()
INTRODUCTION, *_sections = PAGE.split("\n### ")
FINDINGS = dict(section.split("\n", 1) for section in _sections)
EXAMPLE = "the example"


def failing_variant(outcome):
    match = re.search(r'in its variant "(.*?)"', outcome.message)
    return match[1] if match else EXAMPLE


@contextmanager
def finds(title, **expected):
    """Exactly these checks must fail, each in the variant that is given for it."""
    assert title in FINDINGS
    with raises_failure() as raised:
        yield
    checks = raised.value.result.checks
    failed = {name: failing_variant(checks[name]) for name in checks if checks[name].status == "failed"}
    assert failed == expected, f"{failed} failed, not {expected}"
