from dataclasses import replace

import pytest

from harness.auditing import op_verdicts
from harness.failures import diagnose, shrink


@pytest.fixture
def explaining():
    """Failures are diagnosed and shrunk in full."""


@pytest.fixture(autouse=True)
def _brief_explanations(request, monkeypatch):
    """Explaining a failure costs many times as much as finding it, and is the same code as for `check`."""
    if "explaining" not in request.fixturenames:
        for module in (diagnose, shrink):
            monkeypatch.setattr(module, "BUDGET", replace(module.BUDGET, calls=0))


@pytest.fixture(autouse=True)
def formula_errors(monkeypatch):
    """A formula of ours that raises fails the test, even one that expects no pass."""
    errors, not_judged = [], op_verdicts.not_judged

    def noting(why, *args):
        errors.extend([why] if "own formula" in why else [])
        return not_judged(why, *args)

    monkeypatch.setattr(op_verdicts, "not_judged", noting)
    yield errors
    assert errors == []
