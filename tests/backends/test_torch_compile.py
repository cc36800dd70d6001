import uuid
from unittest import mock

import pytest
import torch

from harness import engine, torch_private
from harness.backends import inductor_batches
from harness.backends.loading import load_backend
from harness.model.settings import Settings
from tests.backends.running import statuses, verdict
from tests.catalogue.inventory import CASES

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


def test_prepared_calls_share_one_run_of_the_compiler_and_each_is_judged():
    # A constant of its own, so that no earlier run has these kernels.
    tiny = 1e-30 * (1 + uuid.uuid4().int % 10**6)
    backend = listing(
        exp=lambda x: x.exp() + tiny, sin=lambda x: x.sin() + tiny, tanh=lambda x: x.tanh() * 1.01 + tiny
    )
    tasks = [
        engine.case_task(CASES[op], next(iter(CASES[op].cases)), dtype, backend, settings=Settings(QUICK))
        for op in backend.ops
        for dtype in ("float32", "float64")
    ]
    with mock.patch.object(torch_private, "load_pybinding", wraps=torch_private.load_pybinding) as builds:
        backend.prepare((task.fn, task.call) for task in tasks)
        assert not builds.called
        with mock.patch.object(torch_private.AsyncCompile, "cpp_pybinding", side_effect=AssertionError):
            assert [engine.run(task).status for task in tasks] == ["passed"] * 4 + ["failed"] * 2
    # Some backward may be in the batch of an earlier run.
    assert 1 <= builds.call_count <= 2


def test_a_kernel_that_does_not_compile_fails_alone():
    def kernel(body):
        header = f"#include <torch/csrc/inductor/cpp_prefix.h>\n// {uuid.uuid4()}\n"
        source = header + f'extern "C" void kernel(float* y, const int64_t n) {{ {body}; }}'
        return torch_private.AsyncCompile().cpp_pybinding(["float*", "const int64_t"], source)

    with inductor_batches.batched_kernels():
        sound, broken = kernel("y[1] = n"), kernel("y[1] = undeclared")
    sound(y := torch.zeros(2), 7)
    assert y.tolist() == [0, 7]
    with pytest.raises(torch_private.CppCompileError, match="undeclared"):
        broken(y, 7)
