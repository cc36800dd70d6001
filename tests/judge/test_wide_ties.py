"""Ties among more elements than sampling can go through."""

import numpy as np
import pytest
import torch

from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision
from tests.judge.kernels import judged
from tests.zoo.entries import custom, vjp_of


def top_two(x):
    return x.topk(2).values


def last_two(x):
    return top_two(x.flip(-1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.5, "failed"), (-1.0, "failed")])
def test_any_of_a_crowd_may_take_any_rank(seed, factor, status):
    x = torch.randn(2, 600, generator=torch.Generator().manual_seed(seed)).clamp(max=0.5)
    kernel = custom(last_two, lambda g, x: factor * vjp_of(last_two)(g, x)[0])
    assert judged(kernel, x, reference=top_two, checks=["gradient"], seed=seed).status == status


@pytest.mark.parametrize(("shape", "seed"), [((4, 600), 0), ((64, 64), 3), ((2, 64), 5), ((4, 600), 6)])
def test_a_rank_may_not_go_to_two_of_a_crowd(shape, seed):
    def backward(g, x):
        (gradient,) = vjp_of(top_two)(g, x)
        return gradient + gradient.roll(1, 1) * (x == 0.5)

    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).clamp(max=0.5)
    assert judged(custom(top_two, backward), x, reference=top_two, checks=["gradient"]).status == "failed"


@pytest.mark.parametrize(("slope", "status"), [(0.5, "passed"), (-0.25, "failed"), (1.25, "failed")])
def test_a_crowd_of_kinks_is_no_tie(slope, status):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0)).relu()
    kernel = custom(torch.relu, lambda g, x: g * ((x > 0) + slope * (x == 0)))
    assert judged(kernel, x, reference=torch.relu, checks=["gradient"]).status == status


def median(x):
    return x.sort(dim=-1, stable=True).values[..., (x.shape[-1] - 1) // 2]


@pytest.mark.parametrize(("shape", "seed"), [((7, 4), 16), ((7, 4), 69), ((3, 5), 55), ((3, 5), 69)])
@pytest.mark.parametrize(("shared", "status"), [(True, "passed"), (False, "failed")])
def test_sampling_goes_on_until_each_of_a_small_tie_has_been_the_median(shape, seed, shared, status):
    def backward(g, x):
        tied = x == median(x)[:, None]
        return g[:, None] * tied / (tied.sum(-1, keepdim=True) if shared else 1)

    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    x = (x * (1 + seed % 2)).round() + 0.25 * (seed % 3)
    assert judged(custom(median, backward), x, reference=median, checks=["gradient"]).status == status


def test_ties_that_recur_with_the_noise_are_not_nudged_alike():
    rows, noise = np.zeros((2, 65_537)), Noise(0, 1.0, Precision(2.0**-24))
    assert np.array_equal(*noise.draw(rows))
    assert abs(np.corrcoef(noise.draw_without_period(rows))[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("op", "shape", "dtype"),
    [
        (lambda x: x.amax(-1), (4, 40), torch.bfloat16),
        (lambda x: x.max(-1).values, (2, 3000), torch.bfloat16),
        (lambda x: x.sort().values, (8, 600), torch.float32),
    ],
    ids=["amax", "max", "sort"],
)
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.8, "failed")])
def test_the_total_of_each_row_is_kept_however_many_tie(op, shape, dtype, factor, status):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).round().clamp(-1, 1).to(dtype)
    other_choice = vjp_of(lambda x: op(x.flip(-1)))
    kernel = custom(op, lambda g, x: factor * other_choice(g, x)[0])
    assert judged(kernel, x, reference=op, checks=["gradient"]).status == status


@pytest.mark.parametrize(("most", "status"), [(10_000, "passed"), (255, "failed")])
def test_a_variant_ties_more_elements_than_a_narrow_count_holds(most, status):
    def backward(g, x):
        tied = x == x.amax(-1, keepdim=True)
        return g[:, None] * tied / tied.sum(-1, keepdim=True).clamp(max=most)

    x, kernel = torch.arange(32.0).cos().view(2, 16), custom(lambda x: x.amax(-1), backward)
    assert judged(kernel, x, reference=lambda x: x.max(-1).values, checks=["values"]).status == status
