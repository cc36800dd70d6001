"""Random ops are judged by the properties of what they drew."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.auditing.planting import (
    entry,
    failing,
    overridden,
    passing,
    wrong,
)


def test_dropout_is_judged_by_its_properties():
    step = partial(nn.functional.dropout, torch.randn(64, 64), 0.1)
    assert entry(passing(step), "aten.bernoulli_").references == {"its properties"}
    with overridden("bernoulli_.float", lambda x, p, generator=None: x.copy_(torch.rand(x.shape) < p - 0.1)):
        assert wrong(failing(step)) == [("aten.bernoulli_", "", "forward")]


def test_a_random_op_says_what_error_it_would_catch():
    def step():
        torch.manual_seed(0)
        torch.empty(576).normal_()

    def scaled(factor):
        numbers = torch.randn(576, generator=torch.Generator().manual_seed(0))
        return overridden("normal_", lambda x, *_, **__: x.copy_(factor * numbers))

    with scaled(1.05):
        audit = passing(step)
    error = entry(audit, "aten.normal_").sensitivity
    assert 0.05 < error < 0.35 and f"to catch an error of {error:.0%}" in audit.result.message
    for factor in (1 - error, 1 + error):
        with scaled(factor):
            failing(step)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("poisson", torch.poisson),
        ("_standard_gamma", torch._standard_gamma),
        ("geometric_", lambda x: x.geometric_(0.3)),
        ("log_normal_", lambda x: x.log_normal_()),
        ("cauchy_", lambda x: x.cauchy_()),
    ],
)
def test_other_distributions(name, draw):
    rates = torch.linspace(0.5, 9, 2000)
    drawn = draw(rates.clone())
    passing(partial(draw, rates.clone()))
    with overridden(name, lambda x, *_, **__: x.copy_(3 * drawn) if name.endswith("_") else 3 * drawn):
        failing(partial(draw, rates.clone()))


@pytest.mark.parametrize("factor", [1, 2])
def test_complex_normal_draws(factor):
    drawn = factor * torch.randn(2000, dtype=torch.cfloat)
    with overridden("normal_", lambda x, *_, **__: x.copy_(drawn)):
        (passing if factor == 1 else failing)(torch.empty_like(drawn).normal_)


def test_a_dirichlet_draw_is_judged_by_its_ops():
    weights = torch.linspace(0.1, 5, 3000).view(-1, 3).requires_grad_()
    even = torch.distributions.Dirichlet(torch.tensor([3.0, 1, 1])).sample([1000])

    def step():
        torch.distributions.Dirichlet(weights).rsample()[:, 0].sum().backward()

    passing(step)
    with overridden("_sample_dirichlet", lambda *_, **__: even):
        assert wrong(failing(step)) == [("aten._sample_dirichlet", "", "forward")]
