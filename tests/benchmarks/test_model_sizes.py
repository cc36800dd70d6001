"""`harness.check` at the sizes that models use, beside the test that one would write by hand."""

import time

import pytest
import torch
from torch.nn import functional

import harness


def rms_norm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def plain_rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def plain_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


EXAMPLES = {
    "rms_norm": (rms_norm, plain_rms_norm, [(2048, 4096), (4096,)], torch.bfloat16),
    "attention": (
        functional.scaled_dot_product_attention,
        plain_attention,
        [(2, 8, 512, 64)] * 3,
        torch.float32,
    ),
}


def example(name):
    fn, reference, shapes, dtype = EXAMPLES[name]
    torch.manual_seed(0)
    return fn, reference, [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def by_hand(fn, reference, inputs):
    """Both forwards and backwards, with the reference in float64."""
    wide = [each.detach().double().requires_grad_() for each in inputs]
    output, expected = fn(*inputs), reference(*wide)
    cotangent = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, inputs, cotangent)
    theirs = expected, *torch.autograd.grad(expected, wide, cotangent.double())
    for got, wanted in zip(ours, theirs):
        torch.testing.assert_close(got.double(), wanted, rtol=0.05, atol=1.0)


@pytest.mark.parametrize("name", EXAMPLES)
def test_beside_a_test_by_hand(name, benchmark, note):
    fn, reference, inputs = example(name)

    def check():
        assert harness.check(fn, *inputs, reference=reference).status == "passed"

    peer = []
    for _ in range(4):
        started = time.perf_counter()
        by_hand(fn, reference, inputs)
        peer.append(time.perf_counter() - started)
    benchmark.pedantic(check, rounds=3, warmup_rounds=1)
    ours = benchmark.stats.stats.min
    note(harness_s=ours, by_hand_s=min(peer), times_as_long=ours / min(peer))
