import numpy as np
import pytest

from harness.backends.loading import load_backend
from harness.backends.self_check import self_check
from tests.backends.running import statuses, verdict
from tests.extras import require

jax = require("jax")
JaxBackend = require("harness.backends.jax").JaxBackend
QUICK = ("output", "gradient")
# JAX reads the variable when it first touches a device, which a user's file may do as it is imported.
SPY = """
import os
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
from harness.backends.jax import JaxBackend

class Mine(JaxBackend):
    ops = {"neg": lambda x: -x}
"""


def listing(**ops):
    return type("Mine", (JaxBackend,), {"ops": ops})()


def test_every_dtype_arrives_as_it_was_sent():
    backend = load_backend("jax")
    assert self_check(backend, "cpu", backend.dtypes) is None


def test_an_item_leaves_the_configuration_as_it_was():
    before = dict(jax.config.values)
    assert verdict(load_backend("jax"), "exp", dtype="float64", checks=QUICK).status == "passed"
    assert dict(jax.config.values) == before
    assert jax.numpy.asarray(np.ones(1)).dtype == np.float32


def test_a_function_only_ever_runs_traced():
    seen = []
    backend = listing(exp=lambda x: seen.append(x) or jax.numpy.exp(x))
    assert verdict(backend, "exp", checks=QUICK).status == "passed"
    assert {isinstance(x, jax.core.Tracer) for x in seen} == {True}


def test_complex_derivatives_of_both_orders_follow_the_harness_convention():
    found = statuses(verdict(load_backend("jax"), "tanh", dtype="complex128"))
    assert {found[name] for name in ("gradient", "forward-mode", "second-order")} == {"passed"}
    assert found["layout"] == "unsupported"


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_a_custom_vjp_is_judged_and_has_no_forward_mode(factor, status):
    exp = jax.custom_vjp(lambda x: jax.numpy.exp(x))
    exp.defvjp(lambda x: (jax.numpy.exp(x),) * 2, lambda y, g: (factor * g * y,))
    result = verdict(listing(exp=exp), "exp", checks=(*QUICK, "forward-mode"))
    assert result.status == status
    assert statuses(result)["forward-mode"] in ("unsupported", "skipped")


@pytest.mark.parametrize("device", ["cpu:99", "cpu:x", "no-such-device"])
def test_a_missing_device_has_a_reason(device):
    assert f"JAX finds no device {device}" in load_backend("jax").device_problem(device)


def test_a_run_defaults_to_quick_and_says_so(project):
    code, text = project.run("--backend", "jax", "--op", "exp", "--dtype", "float32")
    assert code == 0
    assert "defaults to quick" in text
    assert {tuple(each["checks"]) for each in project.record()["results"]} == {QUICK}


def test_a_worker_does_not_preallocate_the_gpu(project, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    project.write("mine.py", SPY)
    code, text = project.run("--backend", "mine.py:Mine", "--op", "neg", "--dtype", "float32")
    assert code == 0, text
