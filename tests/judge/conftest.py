import pytest


@pytest.fixture(autouse=True)
def _verdicts_only(monkeypatch):
    monkeypatch.setattr("harness.frontends.torch_check.explain", lambda *_, **__: None)
