"""Variants that make an axis long: the rounding and the overflow that come with it."""

import pytest
import torch

import harness.reference
from tests.judge.kernels import judged, randn
from tests.zoo.entries import custom


@pytest.mark.parametrize("factor, status", [(1, "passed"), (1.01, "failed")])
@pytest.mark.parametrize("reference", [harness.reference.sum, torch.sum], ids=["numpy", "torch"])
def test_equal_terms_are_seen_behind_a_masked_first_row(reference, factor, status):
    def one_by_one(x, dim):
        return torch.from_numpy(x.detach().numpy().cumsum(dim)[..., -1].copy()) * factor

    x = randn(16, 1).repeat(1, 1 << 14)
    x[0] = 0
    result = judged(one_by_one, x, reference=reference, kwargs={"dim": -1}, checks=["output"])
    assert result.status == status
    assert status == "failed" or "equal-terms" in result.allowances


@pytest.mark.parametrize("early, status", [(1, "passed"), (64, "failed")])
def test_a_slope_may_overflow_only_near_the_end_of_the_range(early, status):
    def scaled(x):
        return (x.double() * min(16 * len(x), 70_000 / early)).to(x.dtype)

    def backward(g, x):
        return g * torch.tensor(min(16.0 * len(x) * early, 70_000)).to(x.dtype) / early

    x = randn(8, dtype=torch.float16) / 64
    assert judged(custom(scaled, backward), x, reference=scaled, checks=["shapes"]).status == status
