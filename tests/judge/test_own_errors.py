"""The reference's real errors spare noisy runs, and never give more room than those would."""

import pytest
import torch
from torch.nn import functional

import harness
from harness import engine
from harness.judge.comparison import Comparison
from harness.judge.noisy_runs import NoisyRuns
from harness.judge.own_errors import own_errors
from harness.model.finding import Sample
from tests.variants.checking import failure

EXAMPLE = {"checks": ["output", "gradient"]}


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def standardised(x):
    return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)


REFERENCES = {
    "attention": (attention, [(2, 65, 8)] * 3),
    "product": (torch.matmul, [(16, 700), (700, 16)]),
    "norm": (lambda x: standardised(x + 20), [(32, 64)]),
    "running_sum": (lambda x: x.abs().cumsum(-1), [(4, 4099)]),
    "bias": (lambda x, bias: functional.gelu(x + bias), [(4099, 32), (32,)]),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_they_are_below_the_spread(name, monkeypatch):
    reference, shapes = REFERENCES[name]
    tasks = []
    monkeypatch.setattr(Comparison, "compare_outputs", recording(tasks, Comparison.compare_outputs))
    torch.manual_seed(0)
    harness.check(lambda *xs: reference(*xs) * 1, *map(torch.randn, shapes), reference=reference, **EXAMPLE)
    with engine.session(tasks[0].backend, "cpu"):
        expectation = Comparison(tasks[0], Sample("output", tasks[0].call)).expectation
        errors = own_errors(tasks[0], expectation)
        expectation.refine(4)
    assert errors
    for index, error in errors.items():
        assert error.mean() < expectation.spread(index).mean()


def recording(tasks, method):
    return lambda comparison: tasks.append(comparison.task) or method(comparison)


def test_a_large_sound_example_needs_no_noisy_run_and_a_small_error_still_fails(monkeypatch, verdicts_only):
    torch.manual_seed(0)
    inputs = [torch.randn(16, 128, 128) for _ in range(3)]
    fused = functional.scaled_dot_product_attention
    failure(harness.check, lambda *xs: fused(*xs) * 1.0002, *inputs, reference=attention, **EXAMPLE)
    monkeypatch.delattr(NoisyRuns, "of_every_step")
    assert harness.check(fused, *inputs, reference=attention, **EXAMPLE).status == "passed"
