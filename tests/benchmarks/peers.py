"""What a check's time is set beside."""

import time
from unittest import mock

import torch

import harness
from harness.inputs.tally import Tally


def fastest(run, rounds):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def both_sides(fn, reference, inputs):
    """Both forwards and backwards, with the reference in float64."""
    wide = [each.detach().double().requires_grad_() for each in inputs]
    output, expected = fn(*inputs), reference(*wide)
    cotangent = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, inputs, cotangent)
    return ours, (expected, *torch.autograd.grad(expected, wide, cotangent.double()))


def by_hand(fn, reference, inputs):
    for got, wanted in zip(*both_sides(fn, reference, inputs)):
        torch.testing.assert_close(got.double(), wanted, rtol=0.05, atol=1.0)


def floor_of(fn, reference, inputs):
    """A run of only what no harness could spare: both sides, once at each size or content that a check tries.

    It makes no input, derives no bound and compares nothing.
    """
    examples, asking = [inputs], Tally.asking

    def recording(tally, sample, question):
        outcome = asking(tally, sample, question)
        if sample.check in ("shapes", "values") and outcome.status == "passed":
            pairs = zip(sample.call.arrays, inputs)
            examples.append([torch.randn(a.shape, dtype=x.dtype, requires_grad=True) for a, x in pairs])
        return outcome

    with mock.patch.object(Tally, "asking", recording):
        harness.check(fn, *inputs, reference=reference)
    assert len(examples) > 1

    def run():
        for each in examples:
            both_sides(fn, reference, each)

    return run
