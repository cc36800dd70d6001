"""Stock ops plus a user's overrides: the kernels really run, in each form, and only during an item."""

import pytest
import torch
import torch.nn.functional as F

from harness import UsageError
from harness.backends.aten import AtenBackend
from tests.backends.running import verdict

CHECKS = ("output", "gradient", "forms")
aten = torch.ops.aten


def overriding(overrides, **more):
    return type("Mine", (AtenBackend,), {"overrides": overrides, **more})()


def silu_backward(g, x, factor=1):
    x, s = x.double(), torch.sigmoid(x.double())
    return (factor * g * s * (1 + x * (1 - s))).to(g.dtype)


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.01, "failed")])
def test_an_overridden_backward_is_judged_and_then_put_back(factor, status):
    result = verdict(overriding({"silu_backward": lambda g, x: silu_backward(g, x, factor)}), "silu")
    assert result.status == status
    assert result.notes == ["ran the overridden kernel aten::silu_backward"] * (status == "passed")
    assert aten.silu_backward(torch.ones(1), torch.zeros(1)) == 0.5


def writes(value):
    def kernel(x, *others, out=None, **options):
        return (x if out is None else out).copy_(value(x, *others, **options))

    return kernel


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("addcmul", "addcmul_", torch.addcmul),
        ("addcdiv", "aten::addcdiv_", torch.addcdiv),
        ("lerp", aten.lerp_.Tensor, torch.lerp),
        ("exp", "exp.out", torch.exp),
        ("square", "square_", torch.square),
    ],
)
def test_in_place_and_out_forms_are_run(op, name, value):
    sound = verdict(overriding({name: writes(value)}), op, checks=CHECKS)
    assert (sound.status, sound.checks["forms"].status, len(sound.notes)) == ("passed", "passed", 1)
    wrong = verdict(overriding({name: writes(lambda *_, **__: torch.tensor(42))}), op, checks=CHECKS)
    assert wrong.status == "failed" and f"through aten::{op}" in wrong.message


def test_the_out_form_of_a_backward_is_run():
    def kernel(g, x, *, grad_input):
        return grad_input.copy_(silu_backward(g, x, 2))

    result = verdict(overriding({"silu_backward.grad_input": kernel}), "silu", checks=CHECKS)
    assert "the gradient to x is wrong through aten::silu_backward.grad_input" in result.message


def ignores_strides(x, *, out):
    out.as_strided([out.numel()], [1]).copy_(x.exp().flatten())
    return out


def only_dense(x, *, out):
    assert out.is_contiguous()
    return out.copy_(x.exp())


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, *, out: x.exp(), "got nan"),
        (ignores_strides, "into a strided tensor"),
        (lambda x, *, out: 1 / 0, "aten::exp.out raised ZeroDivisionError"),
        (only_dense, ""),
    ],
)
def test_an_out_form_must_write_its_argument_and_may_refuse_strides(kernel, words):
    result = verdict(overriding({"exp.out": kernel}), "exp", checks=CHECKS)
    assert words in result.message and result.status == ("failed" if words else "passed")


def test_kernels_that_the_user_registers_are_found():
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("hardswish", lambda x: x * F.relu6(x + 3) / 5, "CPU")
        assert "aten::hardswish" in overriding(None).kernels
        assert verdict(overriding(["hardswish"]), "hardswish", checks=CHECKS).status == "failed"
    finally:
        library._destroy()
    with pytest.raises(UsageError, match="only torch has kernels for it"):
        overriding(["hardswish"])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"silu_backwards": abs}, "did you mean 'aten::silu_backward'"),
        ({"lerp_": abs}, "name one: aten::lerp_.Scalar, aten::lerp_.Tensor"),
        ({"silu": "silu"}, "not a function"),
        ({}, "overrides no ATen kernel"),
    ],
)
def test_a_mistaken_override_is_refused(overrides, words):
    with pytest.raises(UsageError, match=words):
        overriding(overrides)


MINE = """
import torch
from harness.backends.aten import AtenBackend

class Mine(AtenBackend):
    overrides = {"silu_backward": lambda g, x: g * x.sigmoid() * (1 + x * (1 - x.sigmoid())), %s}
    %s
"""
CASES = """
from harness.catalogue.activations import silu_cases, relu_cases
from harness.catalogue.gated_units import swiglu_cases
"""


def run(project, *options, more="", line=""):
    project.write("mine.py", MINE % (more, line))
    project.write("few_cases.py", "import harness" + CASES)
    return project.run(
        "few_cases.py", "--backend", "mine.py:Mine", "--dtype", "float32", "--level", "quick", *options
    )


@pytest.mark.parametrize(
    "name", ["aten::silu_backward", pytest.param("silu_backward", marks=pytest.mark.slow)]
)
def test_an_aten_name_selects_the_cases_that_reach_it(project, name):
    code, text = run(project, "--op", name)
    assert code == 0 and "ran the overridden kernel aten::silu_backward" in text
    assert {each["op"] for each in project.record()["results"]} == {"silu", "swiglu"}


@pytest.mark.parametrize(
    ("options", "line", "words"),
    [
        ((), "dispatch_key = 'CUDA'", "aten::silu_backward: 0 calls; it is registered under CUDA"),
        (("--op", "relu"), "", "aten::silu_backward: 0 calls; the cases and checks that were selected"),
        (("--op", "aten::gelu"), "", "no selected case reaches the ATen op aten::gelu"),
        (("--op", "aten::sillu"), "", "did you mean 'aten::silu'"),
    ],
)
def test_a_run_that_would_call_no_kernel_is_refused(project, options, line, words):
    code, text = run(project, *options, line=line)
    assert code == 2 and words in text


@pytest.mark.slow
def test_the_whole_suite_must_reach_every_kernel(project):
    project.write("mine.py", MINE % ("'_cudnn_rnn': abs", ""))
    code, text = project.run("--backend", "mine.py:Mine", "--", "-k", "hardswish and float32")
    assert code == 2 and "aten::_cudnn_rnn: 0 calls; no case reaches it" in text


def test_kernels_that_are_waived_or_not_selected_are_named_in_the_report(project):
    code, text = run(project, more="'_cudnn_rnn': abs, 'gelu': abs", line="untested = ['_cudnn_rnn']")
    assert code == 0 and "aten::_cudnn_rnn: not run: Mine lists it" in text
    assert "aten::gelu: not run: overridden, but" in text
