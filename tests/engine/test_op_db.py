import pytest

from tests.engine.op_db import alarm, differentiable_ops

# Read one by one; docs/check.md says what each is.
THEIRS = set()


@pytest.mark.slow
def test_only_pytorchs_own_faults_are_flagged_among_its_samples(monkeypatch):
    monkeypatch.setattr("harness.api.explain", lambda *_: None)
    ops = differentiable_ops()
    flagged = {info.full_name: message for info in ops if (message := alarm(info))}
    assert len(ops) > 400 and len(flagged) <= 0.02 * len(ops)
    assert not {name: message for name, message in flagged.items() if name not in THEIRS}
