import pytest
import torch

from harness.backends.loading import load_backend
from tests.backends.running import statuses, verdict

pytestmark = pytest.mark.slow
QUICK = ("output", "gradient")


def listing(**ops):
    return type("Mine", (type(load_backend("torch-compile")),), {"ops": ops})()


@pytest.mark.parametrize("op", ["softmax", "layer_norm", "matmul", "set_value"])
def test_stock_ops_pass_compiled(op):
    assert verdict(load_backend("torch-compile"), op, checks=QUICK).status == "passed"


def test_it_is_the_compiled_code_that_is_judged():
    backend = listing(exp=lambda x: x.exp() * (2 if torch.compiler.is_compiling() else 1))
    assert "the output is wrong" in verdict(backend, "exp", checks=QUICK).message


def test_the_pullback_repeats_and_higher_modes_are_unsupported():
    checks = (*QUICK, "state", "forward-mode", "second-order")
    result = verdict(load_backend("torch-compile"), "exp", dtype="float64", checks=checks)
    assert list(statuses(result).items()) == [
        ("output", "passed"),
        ("gradient", "passed"),
        ("forward-mode", "unsupported"),
        ("second-order", "unsupported"),
        ("state", "passed"),
    ]


def test_an_op_with_a_graph_break_is_not_passed_in_the_compilers_name():
    backend = listing(exp=lambda x: torch._dynamo.graph_break() or x.exp())
    assert verdict(backend, "exp", checks=QUICK).status == "unsupported"


def test_a_disabled_compiler_passes_nothing():
    with torch.compiler.set_stance("force_eager"):
        result = verdict(load_backend("torch-compile"), "exp", checks=QUICK)
    assert result.status == "unsupported"
    assert "no compiled graph ran" in result.message


def test_a_failure_of_the_compiler_is_reported_by_its_cause():
    result = verdict(load_backend("torch-compile"), "fused_sgd", checks=QUICK)
    assert result.status == "unsupported"
    assert "aten::_fused_sgd_" in result.message
