"""Each check, run alone, fails a planted fault and passes a sound alternative."""

import pytest
import torch
from torch.nn import functional

import harness
from harness.backends.torch import StockTorch, TorchBackend
from harness.model.settings import CHECKS
from tests.backends.running import verdict
from tests.catalogue.inventory import CASES, valid_cases
from tests.variants.faulty import FAULTY as HIDDEN
from tests.verdicts import raises_failure
from tests.zoo import FAULTY, SOUND

ENTRIES = {entry.name: entry for entry in FAULTY + SOUND + HIDDEN}
stock = StockTorch().ops["set_value"]
PAIRS = {
    "output": ("tanh_gelu_for_exact", "online_softmax"),
    "gradient": ("softmax_missing_term", "first_of_tied_maxima"),
    "gradcheck": ("sin_off_by_a_thousandth", "tanh_from_output"),
    "torch-gradcheck": ("square_missing_two", "sigmoid_from_output"),
    "forward-mode": ("wrong_jvp", "stock_gelu"),
    "second-order": ("second_derivative_is_zero", "tanh_from_output"),
    "layout": ("cotangent_assumed_dense", "fused_swiglu"),
    "values": ("prod_divides_by_input", "relu_slope_one_at_zero"),
    "shapes": ("last_block_dropped", "online_softmax"),
    "state": ("shared_workspace", "atomics"),
    "modes": ("fast_path_without_grad", "stock_gelu"),
}


def backend_of(**kernels):
    return type("Mine", (TorchBackend,), {"ops": kernels})()


def test_no_check_is_left_out():
    assert {*PAIRS, "errors", "forms", "higher-order"} == set(CHECKS)


@pytest.mark.parametrize("check", PAIRS)
def test_a_check_alone(check):
    faulty, sound = (ENTRIES[name] for name in PAIRS[check])
    with raises_failure() as raised:
        faulty.check(torch.float64, checks=[check], order=1)
    assert raised.value.result.checks[check].status == "failed"
    assert sound.check(torch.float64, checks=[check]).checks[check].status == "passed"


@pytest.mark.parametrize(
    ("kernel", "status"),
    [(lambda x, *, dim: x.softmax(dim % x.ndim), "failed"), (lambda x, *, dim: x.softmax(dim), "passed")],
)
def test_errors(kernel, status):
    assert verdict(backend_of(softmax=kernel), "softmax", "axis_out_of_range").status == status


def not_reversed(x, value, **where):
    """The gradient to the value is read in the order of memory, whatever the sign of the steps."""
    if torch.is_tensor(value) and value.ndim and any(int(step) < 0 for step in where.get("steps") or ()):
        flipped = value.flip(-1)
        value = value.detach() + (flipped - flipped.detach())
    return stock(x, value, **where)


def not_summed(x, value, **where):
    """Only the first place that a broadcast value was written to sends its gradient back."""
    if not torch.is_tensor(value) or not value.numel():
        return stock(x, value, **where)
    numbers = torch.arange(1.0, value.numel() + 1).view(value.shape)
    source = stock(torch.zeros(x.shape), numbers, **where).long().flatten()
    first = (functional.one_hot(source).cumsum(0).gather(1, source[:, None]) == 1).view(x.shape)
    return torch.where(first, stock(x, value, **where), stock(x, value.detach(), **where))


def not_zeroed(x, value, **where):
    return stock(x.detach(), value, **where) + (x - x.detach())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [not_reversed, not_summed, not_zeroed])
def test_planted_faults_of_set_value_fail_in_the_gradient_alone(kernel):
    results = [
        verdict(backend_of(set_value=kernel), "set_value", case, checks=("output", "gradient"))
        for case in valid_cases("set_value")
        if "float32" in CASES["set_value"].dtypes(case)
    ]
    right_forward = [result for result in results if result.checks["output"].status == "passed"]
    assert any(result.status == "failed" and result.finding.mismatches for result in right_forward)


def test_sizes_that_grow_together_are_left_out_before_they_fill_the_memory():
    seen = []

    def symmetrised(x):
        seen.append(x.numel())
        return x + x.permute(1, 2, 3, 4, 0)

    result = harness.check(symmetrised, torch.randn([3] * 5), checks=["shapes"])
    assert result.status == "passed" and max(seen) == 7**5
    assert any("too large" in each for each in result.checks["shapes"].not_checked.values())
