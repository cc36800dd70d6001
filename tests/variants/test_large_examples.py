"""A large example lets go of its graph, and has memory set aside for it. Neither may change a verdict."""

import gc
import weakref

import pytest
import torch

import harness
from harness.model import objects
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

CHECKS = ["output", "gradient", "state"]
# Faults of this size alone, which no cut-down copy shows.
LARGE = 1 << 20


def slope(g, x):
    return g * x.cos()


def overwrites_the_cotangent(g, x):
    return g.mul_(x.cos()).clone() if x.numel() >= LARGE else slope(g, x)


class SpoilsWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return ctx.slope.mul_(g).clone() if g.numel() >= LARGE else ctx.slope * g


def racing():
    calls = []

    def backward(g, x):
        calls.append(x.numel())
        gradient = slope(g, x)
        if x.numel() >= LARGE and len(calls) > 1:
            gradient[-1, -1] = 0
        return gradient

    return custom(torch.sin, backward)


def check(fn, **options):
    x = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return harness.check(fn, x, reference=torch.sin, checks=CHECKS, **options)


@pytest.mark.parametrize(
    ("fn", "variant"),
    [
        (custom(torch.sin, overwrites_the_cotangent), "mutation"),
        (SpoilsWhatItSaved.apply, "second-backward"),
        (racing(), "repeat"),
    ],
)
def test_a_fault_of_state_is_found(verdicts_only, fn, variant):
    with raises_failure() as caught:
        check(fn)
    assert caught.value.result.checks["state"].finding.waiver == (variant,)


def test_a_second_backward_is_tried_though_the_repeat_is_waived(verdicts_only):
    with raises_failure(match="second backward"):
        check(SpoilsWhatItSaved.apply, skip=["repeat"])


def test_a_sound_function_passes_every_variant():
    outcome = check(custom(torch.sin, slope)).checks["state"]
    assert (outcome.status, outcome.not_checked, outcome.refused) == ("passed", {}, {})


def test_looking_for_tensors_does_not_keep_them():
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        objects.leaves([{"x": tensor}], torch.Tensor)
        del tensor
        assert alive() is None
    finally:
        gc.enable()
