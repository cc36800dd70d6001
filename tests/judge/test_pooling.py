"""Finite differences move many tensors at once, and must still show a slight fault in any one of them."""

import pytest
import torch

from tests.frontends.checking import fails, passes
from tests.zoo.entries import custom

pytestmark = pytest.mark.usefixtures("verdicts_only")
ONLY = {"checks": ["gradient"]}


def off_by(share):
    return custom(torch.clone, lambda g, x: g * (1 + share))


def network(activation, wrong=None, share=0.03, calls=None):
    def run(x, weights):
        if calls is not None:
            calls.append(1)
        for at, weight in enumerate(weights):
            x = activation(x @ (off_by(share)(weight) if at == wrong else weight) + 0.3)
        return x

    return run


def example(layers, gain=0.4, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(3, 6, dtype=dtype), list(gain * torch.randn(layers, 6, 6, dtype=dtype))


@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_ten_times_the_layers_take_few_more_runs(activation):
    few, many = [], []
    passes(network(activation, calls=few), *example(3), **ONLY)
    passes(network(activation, calls=many), *example(30), **ONLY)
    assert len(many) <= 3 * len(few)


@pytest.mark.parametrize("wrong", [0, 9, 17])
def test_one_layer_is_wrong_where_gradients_vanish(wrong):
    """The first layer's gradient is so small beside the last one's that only the long step sees its error."""
    x, weights = example(18, gain=0.15)
    passes(network(torch.tanh), x, weights, **ONLY)
    fails(rf"gradient to weights\[{wrong}\] is wrong", network(torch.tanh, wrong), x, weights, **ONLY)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.float64, 1e-6)])
def test_a_slight_fault_is_not_shared_out_among_the_tensors(dtype, share):
    fails(r"gradient to weights\[5\]", network(torch.tanh, 5, share), *example(12, dtype=dtype), **ONLY)


def test_a_small_output_is_not_drowned_by_large_ones():
    def scaled(share):
        return lambda xs: torch.cat([*(1e8 + x.sin() for x in xs[:-1]), 1e-4 * off_by(share)(xs[-1]).sin()])

    torch.manual_seed(0)
    xs = list(torch.randn(6, 8))
    passes(scaled(0.0), xs, **ONLY)
    fails(r"gradient to xs\[5\]", scaled(0.03), xs, **ONLY)


def test_a_fault_does_not_hide_behind_the_tie_of_two_other_tensors():
    def gated(share):
        def run(a, b, c):
            return torch.maximum(a, b) * torch.where(torch.arange(32) == 9, off_by(share)(c), c)

        return run

    torch.manual_seed(0)
    a, b, c = torch.randn(3, 32)
    b[9] = a[9]
    passes(gated(0.0), a, b, c, **ONLY)
    fails("gradient to c is wrong", gated(0.03), a, b, c, **ONLY)
