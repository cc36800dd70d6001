"""A pass rests on what was compared, and an error that no nearby gradient explains fails."""

import pytest
import torch
from torch.nn import functional

import harness
from harness.backends.torch import TorchBackend
from harness.engine import case_task, run
from tests.catalogue.inventory import CASES
from tests.judge.kernels import judged, randn, with_backward_times
from tests.zoo.entries import custom


def block(x, qkv, up, down, activation):
    q, k, v = (functional.layer_norm(x, x.shape[-1:]) @ qkv).chunk(3, -1)
    x = x + (q @ k.mT / 32**0.5).softmax(-1) @ v
    return x + activation(functional.layer_norm(x, x.shape[-1:]) @ up) @ down


@pytest.mark.parametrize("activation", [functional.silu, functional.relu], ids=["silu", "relu"])
@pytest.mark.parametrize(
    ("dtype", "factor", "status"),
    [(torch.bfloat16, 1, "passed"), (torch.bfloat16, 0, "failed"), (torch.float32, 1.01, "failed")],
)
def test_a_transformer_block(activation, dtype, factor, status):
    weights = [
        randn(*shape, dtype=dtype, seed=sum(shape)) / shape[0] ** 0.5
        for shape in ((32, 96), (32, 128), (128, 32))
    ]
    result = judged(
        lambda *inputs: block(*inputs, with_backward_times(factor, activation)),
        randn(2, 16, 32, dtype=dtype),
        *weights,
        reference=lambda *inputs: block(*inputs, activation),
        checks=["gradient"],
    )
    assert result.status == status


def test_an_overflowed_output_does_not_vouch_for_its_gradient():
    def squares(x):
        return (x * x).sum()

    x = 100 * randn(6, 32, dtype=torch.float16)
    wrong = judged(custom(squares, lambda g, x: -7 * g * x), x, reference=squares)
    assert wrong.failed_checks == ["gradient"]
    sound = judged(custom(squares, lambda g, x: 2 * g * x), x, reference=squares)
    assert (sound.status, sound.checks["gradient"].status) == ("inconclusive", "passed")


@pytest.mark.parametrize("fn", [torch.exp, torch.sum])
def test_an_empty_example_proves_nothing(fn):
    assert judged(lambda x: 2 * fn(x), torch.ones(0, 4), reference=fn).status == "inconclusive"


@pytest.mark.parametrize(
    ("dtype", "factor", "status"),
    [(torch.float64, 1, "passed"), (torch.float64, 42, "failed"), (torch.float32, 42, "inconclusive")],
)
def test_eigenvalues_are_told_apart_as_far_as_their_dtype_can(dtype, factor, status):
    basis = torch.linalg.qr(randn(4, 4, dtype=torch.float64))[0]
    matrix = basis * torch.tensor([1, 2, 3, 1e6]) @ basis.T
    fn = with_backward_times(factor, torch.linalg.eigvalsh)
    assert judged(fn, matrix.to(dtype), reference="eigvalsh").status == status


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("sign", "status"), [(1, "passed"), (-1, "failed")])
def test_a_tangent_that_is_wrong_in_one_dtype(dtype, sign, status):
    def tangent(t, x):
        return t * x.cos() * (sign if x.dtype == dtype else 1)

    fn = custom(torch.sin, lambda g, x: g * x.cos(), tangent)
    assert (
        judged(fn, randn(6, 32, dtype=dtype), reference=torch.sin, checks=["forward-mode"]).status == status
    )


@pytest.mark.parametrize(("name", "fn"), [("sin", torch.sin), ("inv", torch.linalg.inv)])
def test_rounded_differences_do_not_overrule_the_reference(name, fn):
    class Narrow(TorchBackend):
        ops, dtypes = {name: fn}, ("float32",)

    cases = CASES[name]
    valid = (each for each in cases.cases if "float32" in cases.dtypes(each))
    assert "failed" not in {run(case_task(cases, each, "float32", Narrow())).status for each in valid}


def test_inconclusive_is_an_error_unless_strict_is_off():
    with pytest.warns(UserWarning, match="no elements"):
        harness.check(torch.exp, torch.ones(0), reference="exp", strict=False)
    with pytest.raises(harness.Unproved, match="no elements"):
        harness.check(torch.exp, torch.ones(0), reference="exp")
    assert harness.check(torch.exp, torch.ones(3), reference="exp").status == "passed"
