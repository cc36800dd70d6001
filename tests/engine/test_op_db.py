import pytest

from tests.engine.op_db import alarm, differentiable_ops

# A reference is given the elements of a view, not the storage around them.
BEYOND_ITS_LIMITS = {"as_strided.partial_views"}
PARTS = 16


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_pytorchs_own_samples_raise_no_false_alarm(part, verdicts_only):
    """A few samples of each op. `python -m tests.engine.op_db` runs them all, in some minutes."""
    ops = differentiable_ops()
    flagged = {info.full_name: message for info in ops[part::PARTS] if (message := alarm(info, most=4))}
    assert len(ops) > 400
    assert not {name: message for name, message in flagged.items() if name not in BEYOND_ITS_LIMITS}
