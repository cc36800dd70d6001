"""The zoo gets the same verdicts on a device as on the CPU."""

import pytest
import torch

from tests.verdicts import raises_failure
from tests.zoo import FAULTY, SOUND

pytestmark = pytest.mark.usefixtures("verdicts_only")


@pytest.mark.parametrize("entry", FAULTY, ids=repr)
def test_fault_is_caught(entry, device):
    with raises_failure() as caught:
        entry.check(devices=[device])
    assert "same device" not in str(caught.value)
    assert torch.ones(1, device=device).item() == 1


# That one is written in NumPy.
@pytest.mark.parametrize("entry", [each for each in SOUND if each.name != "sequential_sum"], ids=repr)
def test_sound_function_passes(entry, device):
    assert entry.check(devices=[device]).status == "passed"
    assert torch.ones(1, device=device).item() == 1
