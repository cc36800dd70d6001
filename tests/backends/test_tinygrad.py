"""The backend `tinygrad`, and a user's own tinygrad functions. Every kernel is compiled, so these are few."""

import os
import subprocess
import sys

import numpy as np
import pytest

from harness.backends.loading import load_backend
from harness.model.settings import LEVELS
from tests.backends.running import case_sets, is_known, statuses, verdict
from tests.extras import missing, require

tinygrad = require("tinygrad")

from harness.backends import tinygrad as module  # noqa: E402

QUICK = LEVELS["quick"]


@pytest.fixture(scope="module")
def stock():
    backend = load_backend("tinygrad")
    if problem := backend.device_problem("cpu"):
        missing(problem)
    return backend


def test_it_binds_at_least_150_ops_that_have_a_gradient():
    assert sum(case_sets()[op].op.differentiable for op in load_backend("tinygrad").ops) >= 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "case", "dtype"),
    [
        ("add", "same_shape", "float16"),
        ("sum", "zero_dim", "float32"),
        ("argmax", None, "float32"),
        ("split", "sections", "float64"),
        ("select_scatter", None, "float32"),
        ("layer_norm", None, "float32"),
        ("dropout", None, "float32"),
    ],
)
def test_a_sound_op_passes(stock, op, case, dtype):
    result = verdict(stock, op, case, dtype, QUICK)
    assert result.status == "passed", result.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "failing"),
    [
        (lambda x: x * x, []),
        (lambda x: x * x.detach(), ["gradient", "second-order"]),
        (lambda x: x.detach() * (2 * x - x.detach()), ["second-order"]),
    ],
)
def test_a_users_function_is_judged(stock, kernel, failing):
    class Mine(module.TinygradBackend):
        ops = {"square": kernel}

    result = verdict(Mine(), "square", dtype="float64", checks=(*QUICK, "second-order"))
    assert result.checks["output"].status == "passed" and result.failed_checks[:1] == failing[:1]
    assert failing or set(statuses(result).values()) == {"passed"}


@pytest.mark.slow
def test_a_live_fault_is_found(stock):
    if stock.versions()["tinygrad"] != "0.14.0":
        pytest.skip("it was confirmed in tinygrad 0.14.0")
    result = verdict(stock, "selu", "large", checks=QUICK)
    assert statuses(result) == {"output": "passed", "gradient": "failed"} and is_known(stock, result)


@pytest.mark.slow
def test_bfloat16_is_unsupported_if_the_compiler_lacks_it(stock, monkeypatch):
    monkeypatch.setattr(module, "_compiler_error", lambda source="": source and "no such type")
    for op in ("neg", "full"):
        result = verdict(stock, op, dtype="bfloat16", checks=QUICK)
        assert result.status == "unsupported" and "clang older than 15" in result.message


@pytest.mark.slow
def test_a_missing_compiler_is_named_though_the_kernels_are_cached(stock):
    code = "import harness.backends.tinygrad as t; print(t.TinygradBackend().device_problem('cpu'))"
    environment = os.environ | {"CC": "no-such-clang"}
    problem = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "need clang" in problem and "no-such-clang" in problem


@pytest.mark.slow
def test_a_session_leaves_tinygrads_settings_as_they_were(stock):
    with tinygrad.Context(DEV="PYTHON", PARALLEL=3):
        with stock.session("cpu"):
            assert module.to_tensor(np.ones(2)).device == "CPU"
        assert (tinygrad.Device.DEFAULT, tinygrad.helpers.PARALLEL.value) == ("PYTHON", 3)
