"""The backend `mlx`, and a user's own MLX functions."""

import pytest

from harness.backends.loading import load_backend
from tests.backends.running import case_sets, is_known, statuses, verdict
from tests.extras import require

require("mlx")

import mlx.core as mx  # noqa: E402

from harness.backends.mlx import MlxBackend  # noqa: E402


@pytest.fixture(scope="module")
def stock():
    return load_backend("mlx")


def test_it_binds_at_least_200_ops_of_the_catalogue(stock):
    assert len(stock.ops) >= 200 and set(stock.ops) <= set(case_sets())


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.05, "failed")])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_custom_function_is_judged(dtype, factor, status):
    @mx.custom_function
    def sine(x):
        return mx.sin(x)

    sine.vjp(lambda x, g, y: factor * g * mx.cos(x))

    class Mine(MlxBackend):
        ops = {"sin": sine}

    result = verdict(Mine(), "sin", dtype=dtype, checks=("output", "gradient"))
    assert statuses(result) == {"output": "passed", "gradient": status}


def test_one_array_as_two_gradients_does_not_spoil_the_second_order(stock):
    assert verdict(stock, "add", "same_shape", "float64", ("second-order",)).status == "passed"


def test_targets_that_do_not_sum_to_one_are_translated(stock):
    assert (
        verdict(stock, "cross_entropy", "unnormalized_targets", checks=("output", "gradient")).status
        == "passed"
    )


def test_a_missing_kernel_is_unsupported_and_a_refusal_of_invalid_input_passes(stock):
    assert verdict(stock, "matmul", "square", "int32").status == "unsupported"
    assert verdict(stock, "inv", "not_square").status == "passed"


def test_a_live_fault_is_found(stock):
    if stock.versions()["mlx"] != "0.32.5":
        pytest.skip("it was confirmed in MLX 0.32.5")
    result = verdict(stock, "celu", "zeros", checks=("output", "gradient"))
    assert statuses(result) == {"output": "passed", "gradient": "failed"} and is_known(stock, result)
