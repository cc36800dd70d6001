"""The spread of a result under rounding, from samplers that are written out."""

import numpy as np
import pytest
import torch

from harness.judge import agreement
from harness.judge.spread import NoisyRun, Spread
from tests.judge.kernels import judged, randn
from tests.zoo.entries import custom

ERROR = 1e-6


def spread_of(fn, x, smooth=False, count=16):
    def sampler(seed, scale):
        noise = np.random.default_rng(seed).uniform(-1, 1, x.shape) * ERROR * scale
        return NoisyRun([fn(x * (1 + noise))], smooth)

    spread = Spread({0: fn(x)}, sampler, ERROR, linear=True)
    spread.extend_to(count)
    return spread


@pytest.mark.parametrize("slope", [1, 1000])
def test_the_spread_is_about_the_deviation_that_the_errors_cause(slope):
    spread = spread_of(lambda x: slope * (x - 1), np.ones(500))
    assert spread.means[0].mean() == pytest.approx(slope * ERROR / 3**0.5, rel=0.15)


def test_a_jump_does_not_pass_for_a_wide_spread():
    spread = spread_of(lambda x: x + (x > 1), np.ones(500))
    assert spread.means[0].max() < 2 * ERROR and not spread.smooth


def test_a_smooth_run_that_saturates_is_not_taken_for_smooth():
    assert spread_of(np.sin, np.ones(50), smooth=True).smooth
    steep = spread_of(lambda x: 2 + np.tanh(1e30 * (x - 1)), np.ones(50), smooth=True)
    assert steep.means[0].max() < 2 * ERROR and not steep.smooth


def test_a_reference_that_refuses_every_noisy_run_gets_no_spread():
    spread = Spread({0: np.ones(3)}, lambda *_: NoisyRun(None), ERROR, linear=True)
    spread.extend_to(4)
    assert spread.means == {} and not spread.smooth


@pytest.mark.parametrize(("fn", "searches"), [(torch.sin, False), (torch.abs, True)])
def test_kinks_are_searched_for_only_where_the_reference_may_have_one(fn, searches, monkeypatch):
    calls, search = [], agreement.judge_nearby
    monkeypatch.setattr(agreement, "judge_nearby", lambda *a, **k: calls.append(a) or search(*a, **k))
    assert judged(custom(fn, lambda g, x: 3 * g), randn(6, 32), reference=fn).status == "failed"
    assert bool(calls) == searches
