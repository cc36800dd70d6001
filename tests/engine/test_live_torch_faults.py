"""Faults that torch 2.13 has. The harness must agree with the right value, so a fixed torch passes too."""

import math
from typing import Any, NamedTuple

import pytest
import torch
from torch.nn import functional

import harness


class Fault(NamedTuple):
    fn: Any
    x: torch.Tensor
    # The gradient of the output's sum.
    right: list


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


FIRST, LOOKUPS = torch.tensor([0]), torch.zeros(1024, dtype=torch.long)
FAULTS = {
    "det": Fault(torch.linalg.det, doubles([[1, 2], [2, 4]]), [[4, -2], [-2, 1]]),
    "interpolate": Fault(
        lambda x: functional.interpolate(x, scale_factor=1.25), doubles([[[1, 2, 3]]]), [[[2, 1, 0]]]
    ),
    "scatter_reduce": Fault(
        lambda src: src.new_zeros(1).scatter_reduce(0, FIRST, src, "amax", include_self=False),
        doubles([4, 4, 1]),
        [1, 0, 0],
    ),
    "ctc_loss": Fault(
        lambda x: functional.ctc_loss(x, torch.tensor([1]), [1], [1]),
        doubles([[math.log(0.25)] * 4]),
        [[0, -1, 0, 0]],
    ),
    "clamp": Fault(lambda b: torch.clamp(b.new_tensor([-5, 5]), b, b), doubles([1, 1]), [1, 1]),
    "embedding": Fault(lambda w: functional.embedding(LOOKUPS, w), torch.ones(1, 1).bfloat16(), [[1024]]),
}


def is_caught(fn, *inputs, **options):
    try:
        harness.check(fn, *inputs, **options)
    except harness.VerificationError as error:
        return not isinstance(error, harness.Unproved)
    return False


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("as_own_reference", [False, True])
def test_a_wrong_gradient_is_caught(name, as_own_reference):
    fn, x, right = FAULTS[name]
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(fn(leaf).sum(), leaf)
    wrong = not torch.allclose(gradient.double(), doubles(right))
    options = {"reference": fn} if as_own_reference else {}
    # Once torch is right at this point, only this point is vouched for.
    options |= {} if wrong else {"checks": ["output", "gradient"]}
    assert is_caught(fn, x, **options) == wrong


def test_sinh_that_overflows_early_is_caught():
    x = torch.full([64], 89.25)
    wrong = x.sinh()[0].item() != pytest.approx(2.8824e38, rel=1e-4)
    assert is_caught(torch.sinh, x, checks=["output"]) == wrong
    assert is_caught(torch.sinh, x) or not wrong


def test_layer_norm_with_only_a_bias_is_caught_at_second_order():
    def fn(x, bias):
        return functional.layer_norm(x, [4], None, bias)

    x, bias, cotangent = doubles([1, 2, 4, 8]), doubles([0] * 4).requires_grad_(), doubles([1] * 4)
    (gradient,) = torch.autograd.grad(fn(x, bias), bias, cotangent.requires_grad_(), create_graph=True)
    (slope,) = torch.autograd.grad(gradient.sum(), cotangent, materialize_grads=True)
    wrong = slope.tolist() != [1] * 4
    assert not is_caught(fn, x, bias)
    assert is_caught(fn, x, bias, order=2) == wrong
    assert is_caught(fn, x, bias.detach(), order=2) == wrong
