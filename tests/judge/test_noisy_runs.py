"""Noisy runs of the reference are spent only where they can change the verdict."""

import numpy as np
import pytest
import torch

import harness
from harness.judge.noisy_runs import NoisyRuns
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision
from tests.verdicts import raises_failure


def scales_of_runs(monkeypatch, fn, reference, *inputs):
    scales, run = set(), NoisyRuns.of_every_step

    def noted(self, *arguments):
        scales.add(arguments[-1])
        return run(self, *arguments)

    monkeypatch.setattr(NoisyRuns, "of_every_step", noted)
    harness.check(fn, *inputs, reference=reference, checks=["output", "gradient"])
    return scales


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.fixture
def shifted():
    return 1000 + torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def test_cancellation_in_a_smooth_reference_is_not_taken_for_a_jump(monkeypatch, shifted):
    assert len(scales_of_runs(monkeypatch, lambda x: centred(x), centred, shifted)) == 1


def through_numpy(x):
    return torch.from_numpy(np.floor(x.detach().numpy()))


@pytest.mark.parametrize(
    "step",
    [
        torch.floor,
        through_numpy,
        lambda x: x.long(),
        lambda x: x.div(1, rounding_mode="floor"),
        lambda x: torch.zeros_like(x, dtype=torch.int32).copy_(x.detach()),
        lambda x: x.detach().view(torch.uint8)[:, :64] * 0,
    ],
)
def test_any_step_that_may_jump_gets_a_second_run(monkeypatch, shifted, step):
    def reference(x):
        return centred(x) + 0 * step(x)

    assert len(scales_of_runs(monkeypatch, lambda x: reference(x), reference, shifted)) == 2


def test_so_does_a_smooth_function_that_saturates(monkeypatch, shifted):
    def reference(x):
        return (1e30 * (2 * x - (x + x))).tanh() + centred(x)

    assert len(scales_of_runs(monkeypatch, lambda x: reference(x), reference, shifted)) == 4


def test_one_run_still_finds_a_fault_there(shifted):
    with raises_failure():
        harness.check(lambda x: centred(x) * 1.01, shifted, reference=centred, checks=["output"])


@pytest.mark.parametrize("shape", [(3, 700, 100), (2, 70_001)])
@pytest.mark.parametrize("by_row", [False, True])
def test_errors_laid_on_in_blocks_are_those_laid_on_at_once(shape, by_row):
    x = np.random.default_rng(0).normal(size=shape)
    error = abs(x[..., :1]) if by_row else 0.5
    blocked, whole = (Noise(3, 0.25, Precision(2.0**-24)) for _ in range(2))
    np.testing.assert_allclose(blocked.relative(x, error), x * (1 + whole.draw(x) * 0.25 * error), 1e-14)
