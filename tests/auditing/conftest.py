from dataclasses import replace

import pytest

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
