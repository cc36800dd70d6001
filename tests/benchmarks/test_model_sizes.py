"""`harness.check` at the sizes that models use, beside the test that one would write by hand."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import harness
from tests.benchmarks.peers import by_hand, fastest, floor_of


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


@pytest.mark.parametrize("name", EXAMPLES)
def test_beside_a_test_by_hand(name, benchmark, note):
    fn, reference, inputs = example(name)

    def check(**options):
        assert harness.check(fn, *inputs, reference=reference, **options).status == "passed"

    before = fastest(partial(by_hand, fn, reference, inputs), 6)
    benchmark.pedantic(check, rounds=5, warmup_rounds=1)
    ours = benchmark.stats.stats.min
    peer = min(before, fastest(partial(by_hand, fn, reference, inputs), 6))
    note(harness_s=ours, by_hand_s=peer, times_as_long=ours / peer)
    plain = fastest(partial(check, checks=["output", "gradient"]), 3)
    note(without_variants=plain / peer, floor=fastest(floor_of(fn, reference, inputs), 3) / peer)
