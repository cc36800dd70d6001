"""What a check's time is set beside."""

import time
from unittest import mock

import torch

import harness
from harness.variants.variant import Variant


def fastest(run, rounds):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def widened(inputs):
    return [each.detach().double().requires_grad_() for each in inputs]


def by_hand(fn, reference, inputs):
    """Both forwards and backwards, with the reference in float64."""
    wide = widened(inputs)
    output, expected = fn(*inputs), reference(*wide)
    cotangent = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, inputs, cotangent)
    theirs = expected, *torch.autograd.grad(expected, wide, cotangent.double())
    for got, wanted in zip(ours, theirs):
        torch.testing.assert_close(got.double(), wanted, rtol=0.05, atol=1.0)


def floor_of(fn, reference, inputs):
    """A run of only what no harness could spare: both sides, once at each size or content that a check tries.

    It makes no input, derives no bound and compares nothing.
    """
    examples, verdict = [inputs], Variant.verdict

    def recording(variant, task, sample, base=None):
        outcome = verdict(variant, task, sample, base)
        if sample.check in ("shapes", "values") and outcome.status == "passed":
            pairs = zip(sample.call.arrays, inputs)
            examples.append([torch.randn(a.shape, dtype=x.dtype, requires_grad=True) for a, x in pairs])
        return outcome

    with mock.patch.object(Variant, "verdict", recording):
        harness.check(fn, *inputs, reference=reference)
    assert len(examples) > 1

    sides = [side for each in examples for side in ((fn, each), (reference, widened(each)))]
    cotangents = [torch.randn_like(function(*given)) for function, given in sides]

    def run():
        for (function, given), cotangent in zip(sides, cotangents):
            torch.autograd.grad(function(*given), given, cotangent)

    return run
