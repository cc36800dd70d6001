"""The catalogue is complete: every op has cases, and they exercise every argument."""

import ast
from collections import Counter
from pathlib import Path

import pytest

from harness import catalogue, reference
from harness.model.case import Invalid
from tests.catalogue.inventory import (
    CASE_SETS,
    CASES,
    OPS,
    REFUSALS,
    differ,
    evaluate,
    every_op,
    gradients,
    options,
    outputs_of,
    random_cotangents,
    valid_cases,
    wide_call,
    wide_calls,
    with_argument,
)

FRAMEWORKS = {"torch", "jax", "jaxlib", "paddle", "tinygrad", "triton", "tensorflow"}
# Momentum only updates the running statistics, which are not outputs.
NO_EFFECT_ON_RESULTS = {("batch_norm", "momentum"), ("instance_norm", "momentum")}


def test_there_are_at_least_370_ops_and_330_have_gradients():
    assert len(OPS) >= 370 and sum(op.differentiable for op in OPS.values()) >= 330


@pytest.mark.parametrize("name", sorted(OPS | CASES))
def test_op_has_one_set_of_cases(name):
    assert Counter(case_set.op.name for case_set in CASE_SETS)[name] == 1
    assert CASES[name].op is OPS.get(name), "two ops share this name"
    assert valid_cases(name)


@every_op
def test_cases_run_in_every_dtype(name):
    case_set = CASES[name]
    assert not [case for case in case_set.cases if not case_set.dtypes(case)], "these cases never run"
    assert {dtype for case in valid_cases(name) for dtype in case_set.dtypes(case)} == set(case_set.op.dtypes)


@every_op
def test_reference_refuses_invalid_cases(name):
    case_set, accepted = CASES[name], []
    for case in (key for key, each in case_set.cases.items() if isinstance(each, Invalid)):
        for dtype in case_set.dtypes(case):
            call = wide_call(name, case, dtype)
            try:
                evaluate(case_set.op, call)
            except REFUSALS:
                continue
            accepted.append(f"{name}-{case}-{dtype}")
    assert not accepted


@every_op
def test_every_argument_changes_a_result(name):
    op, calls = CASES[name].op, wide_calls(name).values()
    idle = [
        parameter
        for parameter, values in options(name).items()
        if (name, parameter) not in NO_EFFECT_ON_RESULTS
        # A reference's floating results are always wide.
        and parameter not in ("dtype", "out_dtype")
        and not any(_matters(op, call, parameter, value) for call in calls for value in values)
    ]
    assert not idle, f"no case of {name} gives {idle} a value that changes its outputs or gradients"


def _matters(op, call, parameter, value):
    expected = _everything(op, call)
    try:
        return differ(expected, _everything(op, with_argument(op, call, parameter, value)))
    except (*REFUSALS, AttributeError):
        return True


def _everything(op, call):
    result = evaluate(op, call)
    return outputs_of(result) + (gradients(op, call, result, random_cotangents(result)) if call.wrt else [])


@pytest.mark.parametrize("package", [reference, catalogue], ids=["reference", "cases"])
def test_no_framework_is_imported(package):
    paths = sorted(Path(package.__path__[0]).glob("*.py"))
    offending = [
        f"{path.name} imports {module}"
        for path in paths
        for module in _imports(path)
        if module.partition(".")[0] in FRAMEWORKS or module.startswith("harness.backends")
    ]
    assert paths and not offending


def _imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
