"""Variants that make an axis long: the rounding and the overflow that come with it."""

import pytest
import torch

import harness.reference
from harness import engine
from harness.backends.loading import load_backend
from harness.model.allowances import withheld
from harness.model.settings import Settings
from tests.catalogue.inventory import CASES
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


@pytest.mark.parametrize("factor, status", [(1, "passed"), (1.01, "failed")])
def test_a_scattered_sum_rounds_as_a_long_one(factor, status):
    def kernel(x, **options):
        return torch.scatter_add(x, **options) * factor

    src = 3 + randn(1 << 17) / 8
    options = {"dim": 0, "index": torch.zeros(len(src), dtype=torch.long), "src": src}
    reference = harness.reference.scatter_add
    assert judged(kernel, randn(2), reference=reference, kwargs=options, checks=["output"]).status == status


@pytest.mark.parametrize("nan_at, status", [(None, "passed"), (1, "failed")])
def test_an_overflow_may_spread_along_a_running_product(nan_at, status):
    def kernel(x, dim):
        y = x.cumprod(dim)
        return y if nan_at is None else y.where(torch.tensor(len(x) != 7), torch.nan)

    x, reference = randn(3, 5).abs().bfloat16() + 0.4, harness.reference.cumprod
    assert judged(kernel, x, reference=reference, kwargs={"dim": 1}, checks=["shapes"]).status == status


def test_a_variant_on_which_an_overflow_spreads_is_listed_as_excused():
    case_set, settings = CASES["cumprod"], Settings(("shapes",))
    task = engine.case_task(case_set, "size_one_axis", "bfloat16", load_backend("torch"), "cpu", settings)
    outcome = engine.run(task).checks["shapes"]
    assert outcome.status == "passed"
    assert any("beyond its dtype's range" in why for why in outcome.excused.values())
    assert "overflow" in outcome.allowances
    with withheld("overflow"):
        assert engine.run(task).status == "failed"


@pytest.mark.parametrize("leak, status", [(0, "passed"), (2e-6, "failed")])
def test_a_fourier_transform_rounds_as_a_long_sum(leak, status):
    def kernel(x):
        spectrum = torch.fft.fft(x)
        return spectrum + leak * spectrum[0]

    x = 10 + randn(2 * 65_539)
    assert judged(kernel, x, reference=harness.reference.fft, checks=["output"]).status == status
