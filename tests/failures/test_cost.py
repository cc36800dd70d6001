"""Explaining a failure takes few runs, and loses nothing for that."""

import torch

import harness
from harness.failures import store
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

ONLY = {"checks": ["output", "gradient"]}


def counting(calls):
    return lambda x: calls.append(1) or x.softmax(-1)


def without_a_term(forward):
    return custom(forward, lambda g, x: g * x.softmax(-1))


def test_a_smooth_reference_is_not_searched_for_kinks():
    torch.manual_seed(0)
    calls = []
    with raises_failure(match=r"still fails with .* of shape \(1,\)"):
        harness.check(without_a_term(counting([])), torch.randn(4, 8), reference=counting(calls), **ONLY)
    assert len(calls) < 60


def test_only_the_reported_failures_are_differenced_element_by_element(tmp_path):
    def from_nine_on(g, x):
        return g * x.cos() * (1 + (x.numel() > 8))

    torch.manual_seed(0)
    calls = []
    fn = custom(lambda x: calls.append(1) or x.sin(), from_nine_on)
    with raises_failure(match="200 of 200 elements") as raised:
        harness.check(fn, torch.randn(200), error_dir=tmp_path, **ONLY)
    assert store.load(raised.value.result.saved).shrunk.call.arrays[0].size == 9
    # Four runs for each element.
    assert len(calls) < 3 * 800
