"""A failing check, diagnosed and shrunk, beside the passing one, in processor time."""

import time

import pytest
import torch

import harness
from tests.verdicts import raises_failure
from tests.zoo.entries import custom, softmax, softmax_backward


def one_block(g, x):
    y = softmax(x)
    return y * (g - (g * y)[..., :64].sum(-1, keepdim=True))


# The last is right on the example, so its check first runs all that the passing one does.
FAULTS = {
    "missing-term": lambda g, x: g * softmax(x),
    "factor": lambda g, x: 1.02 * softmax_backward(g, x),
    "one-block": one_block,
}


def processor_time(run):
    started = time.process_time()
    run()
    return time.process_time() - started


@pytest.mark.parametrize("reference", [softmax, None], ids=["reference", "alone"])
@pytest.mark.parametrize("fault", FAULTS)
def test_beside_the_passing_check(fault, reference, benchmark, note):
    torch.manual_seed(0)
    x = torch.randn(8, 32)

    def passing():
        assert harness.check(custom(softmax, softmax_backward), x, reference=reference).status == "passed"

    def failing():
        with raises_failure(match="still fails with"):
            harness.check(custom(softmax, FAULTS[fault]), x, reference=reference)

    rounds = benchmark.pedantic(lambda: [list(map(processor_time, (failing, passing))) for _ in range(3)])
    ours, peer = map(min, zip(*rounds))
    note(failing_s=ours, passing_s=peer, times_as_long=ours / peer)
