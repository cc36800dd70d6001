"""`isolate=True`: whatever becomes of the other process, the caller gets a verdict."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

import harness
from harness.failures import store
from tests.pages import DOCS, blocks
from tests.suite.project import wait_for
from tests.verdicts import raises_failure


def segfault_unless(condition):
    def kernel(x):
        if not condition(x):
            ctypes.string_at(0)
        return x.tanh()

    return kernel


def failure_of(fn, **options):
    with raises_failure() as caught:
        harness.check(fn, torch.randn(4, 6), **{"reference": torch.tanh, "isolate": True} | options)
    return caught.value.result


def test_a_segfault_names_its_variant_and_saves_its_input(tmp_path):
    result = failure_of(segfault_unless(torch.Tensor.is_contiguous), error_dir=tmp_path, checks=["layout"])
    assert "SIGSEGV" in result.message and "in kernel" in result.message
    saved = store.load(result.saved).sample
    assert f'the layout check, in its variant "{saved.variant}"' in result.message
    assert not saved.call.arrays[0].flags.c_contiguous
    assert result.checks["layout"].status == "failed"


def test_a_saved_crash_is_replayed_in_another_process(tmp_path):
    kernel = segfault_unless(lambda x: x.shape == (4, 6))
    saved = failure_of(kernel, error_dir=tmp_path).saved
    with raises_failure(match="SIGSEGV"):
        harness.replay(saved, kernel, reference=torch.tanh)
    assert harness.replay(saved, lambda x: x.tanh(), reference=torch.tanh).status == "passed"


def test_a_closure_over_a_local_function_and_a_module_gets_the_same_result_apart(capfd):
    layer, scale = torch.nn.Linear(6, 3).requires_grad_(False), 3.0

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * scale

        @staticmethod
        def backward(ctx, g):
            print("backward ran")
            return g * scale

    arguments = (lambda x: layer(Scale.apply(x)), torch.randn(6, 4).t())
    options = {"reference": lambda x: layer(x * scale), "checks": ["output", "gradient", "layout"]}
    apart = harness.check(*arguments, **options, isolate=True)
    assert apart.status == "passed" and "backward ran" in capfd.readouterr().out
    assert apart == harness.check(*arguments, **options)


def test_a_wrong_value_keeps_its_evidence():
    result = failure_of(lambda x: x.tanh() * 1.01)
    assert result.finding.mismatches[0].wrong.any() and "still fails with" in result.message


def test_a_crash_while_shrinking_keeps_the_failure(tmp_path):
    kernel = segfault_unless(lambda x: x.shape == (4, 6))
    result = failure_of(lambda x: kernel(x) * 1.01, error_dir=tmp_path)
    assert "the output is wrong" in result.message.splitlines()[0] and "SIGSEGV" in result.message
    assert store.load(result.saved).call.arrays[0].shape == (4, 6)


@pytest.mark.slow
def test_a_hang_is_ended_with_all_that_it_forked(tmp_path):
    def kernel(x):
        if not x.is_contiguous():
            if child := os.fork():
                (tmp_path / "pid").write_text(str(child))
            time.sleep(600)
        return x.tanh()

    result = failure_of(kernel, isolate=4, error_dir=tmp_path, checks=["layout"])
    assert "still running after 4 s, during the layout check" in result.message and result.saved
    child = int((tmp_path / "pid").read_text())
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: psutil.Process(child).status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("leave", [lambda x: os._exit(0), lambda x: sys.exit(0)])
def test_a_kernel_that_exits_with_success_has_not_passed(leave):
    assert "exited with code 0" in failure_of(leave).message


def test_a_usage_error_stays_one():
    with pytest.raises(harness.UsageError, match="the reference fails on the example"):
        harness.check(torch.tanh, torch.randn(4), reference=lambda x: x[9], isolate=True)


def test_what_cannot_be_sent_is_a_usage_error():
    lock = threading.Lock()
    with pytest.raises(harness.UsageError, match=r"cannot be sent to another process.*lock"):
        harness.check(lambda x: lock and x, torch.randn(4), isolate=True)
    with pytest.raises(harness.UsageError, match="positive number of seconds"):
        harness.check(torch.tanh, torch.randn(4), isolate=-1)


@pytest.mark.slow
def test_a_module_that_is_not_on_the_path_is_found_with_the_ops_that_it_registers(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import harness, torch\n"
        "torch.library.define('mine::twice', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('mine::twice', 'CompositeImplicitAutograd', lambda x: x + x)\n"
        "@torch.library.custom_op('mine::copy', mutates_args=())\n"
        "def copy(x: torch.Tensor) -> torch.Tensor: return x.clone()\n"
        "def test_twice():\n"
        "    x = torch.randn(3)\n"
        "    fn, twice = lambda x: copy(torch.ops.mine.twice(x)), torch.ops.mine.twice.default\n"
        "    harness.check(fn, x, reference=twice, checks=['output'], isolate=True)\n"
    )
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "--import-mode=importlib", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


@pytest.mark.slow
def test_without_isolate_the_dump_says_which_variant_was_running():
    script = (
        "import ctypes, harness, torch\n"
        "kernel = lambda x: x.tanh() if x.is_contiguous() else ctypes.string_at(0)\n"
        "harness.check(kernel, torch.randn(4, 6), reference=torch.tanh)"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode < 0 and '<running the layout check, in its variant "' in finished.stderr


def test_a_gpu_fault_counts_even_if_the_inputs_are_on_the_cpu():
    def kernel(x):
        if not x.is_contiguous():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x.tanh()

    assert "the device was left unusable" in failure_of(kernel, isolate=False).message


def test_the_example_in_the_docs_runs():
    exec(blocks(DOCS / "devices.md")[0], {"__name__": "__main__"})
