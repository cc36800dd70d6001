"""Fused attention. The CPU has no kernel with dropout, so one stands in for CUDA's efficient attention."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tests.auditing.planting import entry, failing, overridden, passing, wrong

NAME = "_scaled_dot_product_efficient_attention"


def attend(query, key, value, bias, p, causal, seed, scale):
    scores = query @ key.mT / query.shape[-1] ** 0.5 + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -torch.inf)
    drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed))
    return (scores.softmax(-1) * (drawn >= p) * scale) @ value, scores.logsumexp(-1)


def gradients(g, query, key, value, bias, p, causal, seed, scale):
    weights, _ = attend(query, key, torch.eye(key.shape[-2]).double(), bias, 0, causal, 0, 1)
    dropped, _ = attend(query, key, torch.eye(key.shape[-2]).double(), bias, p, causal, seed, scale)
    products = dropped * (g @ value.mT)
    to_scores = products - weights * products.sum(-1, keepdim=True)
    width = query.shape[-1] ** 0.5
    return to_scores @ key / width, to_scores.mT @ query / width, dropped.mT @ g, to_scores


@contextmanager
def stand_in(fault=None):
    def rate(p):
        return 2 * p if fault == "rate" else p

    def forward(query, key, value, bias, _, p=0.0, causal=False, scale=None):
        seed = torch.randint(1 << 30, ())
        wide = (each.double() for each in (query, key, value))
        output, sums = attend(*wide, bias, rate(p), causal, int(seed), 1 if fault == "scale" else 1 / (1 - p))
        padded = nn.functional.pad(sums.float(), (0, -sums.shape[-1] % 32), value=torch.inf)
        return output.float(), padded, seed, seed.clone()

    def backward(g, query, key, value, bias, output, sums, seed, _, p, wanted, causal=False, scale=None):
        seed, scale = int(seed) + (fault == "mask"), 1 if fault == "backward scale" else 1 / (1 - p)
        wide = (each.double() for each in (g, query, key, value))
        found = [each.float() for each in gradients(*wide, bias, rate(p), causal, seed, scale)]
        return found[0] * (2 if fault == "query" else 1), *found[1:3], found[3] if wanted[3] else None

    with overridden(NAME, forward), overridden(f"{NAME}_backward", backward):
        yield


def step(p, causal=False, biased=False):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, 18, 8, requires_grad=True)
    bias = torch.randn(2, 2, 18, 18, requires_grad=True) if biased else None
    getattr(torch.ops.aten, NAME)(*inputs, bias, True, p, causal)[0].sin().sum().backward()
    return inputs.grad, torch.get_rng_state()


@pytest.mark.parametrize("options", [(0.0, False, True), (0.25, True, False), (0.25, False, True)], ids=str)
def test_a_sound_kernel_passes_and_is_undisturbed(options):
    with stand_in():
        audited = []
        audit = passing(lambda: audited.extend(step(*options)))
        assert all(map(torch.equal, step(*options), audited))
    assert entry(audit, f"aten.{NAME}_backward", "backward").references == {"a formula"}


@pytest.mark.parametrize(
    ("fault", "p", "phase"),
    [
        ("query", 0.0, "backward"),
        ("mask", 0.25, "backward"),
        ("backward scale", 0.25, "backward"),
        ("scale", 0.25, "forward"),
        ("rate", 0.25, "forward"),
    ],
)
def test_a_wrong_kernel_fails(fault, p, phase):
    with stand_in(fault):
        assert [each[2] for each in wrong(failing(lambda: step(p)))] == [phase]


def test_the_cpus_own_backward_is_judged_by_the_formula():
    inputs, mask = torch.randn(3, 1, 2, 5, 4, requires_grad=True), torch.randn(5, 5)
    audit = passing(lambda: nn.functional.scaled_dot_product_attention(*inputs, mask).sin().sum().backward())
    name = "aten._scaled_dot_product_flash_attention_for_cpu_backward"
    assert entry(audit, name, "backward").references == {"a formula"}
