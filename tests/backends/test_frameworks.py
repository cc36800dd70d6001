"""JAX, MLX and both Paddle graphs really run, on every family that they bind."""

import functools

import pytest

from harness.backends.loading import load_backend
from harness.model.settings import LEVELS
from tests.backends.running import case_sets, families, is_known, is_known_to_crash, verdict
from tests.catalogue.inventory import valid_cases
from tests.extras import require

MODULES = {"jax": "jax", "mlx": "mlx", "paddle": "paddle", "paddle-static": "paddle"}
every_backend = pytest.mark.parametrize("name", MODULES)
both_graphs = pytest.mark.parametrize("name", ["paddle", "paddle-static"])


@functools.cache
def backend(name):
    require(MODULES.get(name, name))
    return load_backend(name)


@pytest.mark.parametrize("name", [*MODULES, "tinygrad"])
def test_it_binds_at_least_130_ops_of_the_catalogue(name):
    assert len(backend(name).ops) >= 130 and set(backend(name).ops) <= set(case_sets())


@pytest.mark.slow
@every_backend
def test_an_op_of_every_family_passes_or_is_known(name):
    statuses = {}
    for family, members in families().items():
        for op in sorted(set(members) & set(backend(name).ops))[:2]:
            case = valid_cases(op)[0]
            dtypes = members[op].dtypes(case)
            dtype = "float32" if "float32" in dtypes else dtypes[0]
            if is_known_to_crash(backend(name), op, case, dtype):
                continue
            result = verdict(backend(name), op, case, dtype, LEVELS["quick"])
            assert result.status != "failed" or is_known(backend(name), result), result.message
            statuses.setdefault(family, set()).add(result.status)
    # MLX has no backward for its linear algebra.
    share = 0.8 if name == "mlx" else 0.9
    assert sum("passed" in each for each in statuses.values()) >= share * len(statuses) > 25


@both_graphs
@pytest.mark.parametrize(
    ("op", "case"),
    [("set_value", "inserted_after_step"), ("set_value", "row_over_everything"), ("prod", "one_zero")],
)
def test_paddles_live_faults_are_found(name, op, case):
    if backend(name).versions()["paddle"] != "3.3.1":
        pytest.skip("these faults were confirmed in Paddle 3.3.1")
    result = verdict(backend(name), op, case, checks=LEVELS["quick"])
    assert (result.checks["output"].status, result.checks["gradient"].status) == ("passed", "failed")
    assert is_known(backend(name), result)


@both_graphs
def test_combinations_passes_with_its_exception_classes(name):
    results = [
        verdict(backend(name), "combinations", case)
        for case in case_sets()["combinations"].cases
        if "float32" in case_sets()["combinations"].dtypes(case)
    ]
    assert {result.status for result in results} == {"passed"}
    assert any("errors" in result.checks for result in results)


def test_a_double_backward_that_raises_does_not_spoil_the_next_check():
    result = verdict(backend("paddle"), "scatter", "square", "float64", ("second-order", "layout"))
    assert result.checks["layout"].status == "passed"
