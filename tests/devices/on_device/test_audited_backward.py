"""On a device a backward runs in a thread of its own, which waits there while the audit judges a call."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import harness
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

WAYS = {
    "plain": lambda fn, x: fn(x),
    "checkpoint": lambda fn, x: checkpoint(fn, x, use_reentrant=False),
    "reentrant": lambda fn, x: checkpoint(fn, x, use_reentrant=True),
    "compiled": lambda fn, x: fn(torch.compile(torch.sin, backend="aot_eager")(x)),
}


@pytest.mark.parametrize("slope", [1, 2])
@pytest.mark.parametrize("way", WAYS)
def test_a_custom_backward_is_judged(device, way, slope):
    kernel = custom(torch.tanh, lambda g, x: slope * g * (1 - x.tanh() ** 2))
    layer, x = torch.nn.Linear(6, 5).to(device), torch.randn(4, 6, device=device, requires_grad=True)
    with raises_failure(match="Custom") if slope == 2 else contextlib.nullcontext(), harness.audit(layer):
        WAYS[way](lambda x: kernel(layer(x)), x).square().sum().backward()
