"""`harness.check` catches every faulty function from one ordinary example, and passes every sound one."""

import pytest
import torch

import harness
from tests.verdicts import raises_failure
from tests.zoo import FAULTY, SOUND
from tests.zoo.snapshot import as_recorded

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
# The one refuses the dtype, and the other overflows it.
UNPROVED = [("no_float64_kernel", torch.float64), ("huge_gradient", torch.float16)]
pytestmark = [pytest.mark.filterwarnings("error:.*is inconclusive"), pytest.mark.usefixtures("verdicts_only")]
# The check that must catch each kind of fault, with no help from the other checks' variants.
CHECK_OF = {"layout": "layout", "shape": "shapes", "state": "state", "values": "values"}
# The race goes wrong on every seventh call, whichever check makes that.
OF_A_CHECK = [entry for entry in FAULTY if entry.kind in CHECK_OF and entry.name != "race"]


def test_the_set_covers_every_kind():
    kinds = {"formula", "values", "layout", "shape", "size", "state", "precision"}
    assert {entry.kind for entry in FAULTY} == kinds
    assert len(FAULTY) >= 50 and len(SOUND) >= 20


@pytest.mark.parametrize("entry", FAULTY, ids=repr)
def test_fault_is_caught(entry):
    assert as_recorded(f"zoo/{entry.name}").status == "failed"


@pytest.mark.parametrize("entry", OF_A_CHECK, ids=repr)
def test_the_check_for_its_kind_catches_the_fault(entry):
    with raises_failure() as caught:
        entry.check(checks=[CHECK_OF[entry.kind]])
    assert caught.value.result.failed_checks == [CHECK_OF[entry.kind]]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("entry", [entry for entry in FAULTY if entry.alone], ids=repr)
def test_fault_is_caught_without_a_reference(entry):
    assert as_recorded(f"alone/{entry.name}").status == "failed"


def sound_in_each_dtype():
    return [
        pytest.param(entry, dtype, marks=[pytest.mark.slow, pytest.mark.sweep] * (dtype != torch.float32))
        for entry in SOUND
        for dtype in DTYPES
        if (entry.name, dtype) not in UNPROVED
    ]


@pytest.mark.parametrize(("entry", "dtype"), sound_in_each_dtype(), ids=str)
def test_sound_function_passes(entry, dtype):
    recorded = {entry.dtype: "zoo", torch.bfloat16: "bfloat16"}.get(dtype)
    assert (as_recorded(f"{recorded}/{entry.name}") if recorded else entry.check(dtype)).status == "passed"


@pytest.mark.parametrize(("name", "dtype"), UNPROVED, ids=str)
def test_a_dtype_that_shows_nothing_is_unproved(name, dtype):
    with pytest.raises(harness.Unproved):
        next(entry for entry in SOUND if entry.name == name).check(dtype)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("entry", [entry for entry in SOUND if entry.alone], ids=repr)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sound_function_passes_without_a_reference(entry, dtype):
    result = as_recorded(f"alone/{entry.name}") if dtype == entry.dtype else entry.check(dtype, alone=True)
    assert result.status == "passed"


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("entry", "dtype"), sound_in_each_dtype(), ids=str)
def test_the_example_of_a_sound_function_passes_on_twenty_seeds(entry, dtype):
    results = (entry.check(dtype, seed, checks=["output", "gradient"]) for seed in range(1, 20))
    assert {each.status for each in results} == {"passed"}
