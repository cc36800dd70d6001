"""An example that does not fit is refused before it is run in float64."""

import pytest
import torch
import torch.nn.functional as F

import harness
from harness.adapters import memory


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 25)


def distances(a, b):
    return (a[:, None] - b).square().sum(-1).mean()


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize(
    ("fn", "shapes"), [(distances, [(128, 64)] * 2), (F.scaled_dot_product_attention, [(1, 2, 512, 4)] * 3)]
)
def test_small_inputs_with_large_intermediate_results_are_refused(fn, shapes, has_reference):
    with pytest.raises(harness.UsageError, match=r"too large.*intermediate results.*smaller batch"):
        harness.check(lambda *xs: fn(*xs), *map(torch.randn, shapes), reference=fn if has_reference else None)


def test_results_that_are_let_go_do_not_add_up():
    x = torch.ones(1 << 14)
    with memory.Meter("cpu") as meter:
        for _ in range(100):
            x = (x + 1).view(-1)
    assert meter.peak == 2 * 8 * len(x)
