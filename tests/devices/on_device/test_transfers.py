"""A passing check moves no more bytes to the host for a larger example."""

import pytest
import torch
import torch.nn.functional as F

import harness
from tests.devices.on_device.structured import STRUCTURED
from tests.verdicts import raises_failure


def rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def plain_rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def plain_attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def swish(x):
    return x * x.sigmoid()


# The function, its reference, and the inputs at a number of rows.
EXAMPLES = {
    "a norm in bfloat16": (
        rms_norm,
        plain_rms_norm,
        lambda rows: [torch.randn(rows, 64).bfloat16(), torch.randn(64).bfloat16()],
    ),
    "a kink": (lambda x: x.clamp(min=0), F.relu, lambda rows: [torch.randn(rows, 64)]),
    "a transposed input": (swish, F.silu, lambda rows: [torch.randn(64, rows).t()]),
    "labels": (
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        lambda x, y: -x.log_softmax(-1).gather(1, y[:, None])[:, 0],
        lambda rows: [torch.randn(rows, 16), torch.randint(16, (rows,))],
    ),
    "no reference": (swish, None, lambda rows: [torch.randn(rows, 64)]),
    "attention": (
        F.scaled_dot_product_attention,
        plain_attention,
        lambda rows: [torch.randn(rows // 16, 2, 32, 16) for _ in range(3)],
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_stays_on_its_device(toy, device, name):
    fn, reference, make = EXAMPLES[name]
    moved, sizes = [], []
    torch.manual_seed(0)
    smaller, larger = make(2048), make(8192)
    # Variants are cut from the first rows, and how often they run depends on their values.
    for start, whole in zip(smaller, larger):
        whole[: len(start)] = start
    for example in (smaller, larger):
        inputs = [each.to(device) for each in example]
        toy.reset()
        assert harness.check(fn, *inputs, reference=reference).status == "passed"
        moved.append(toy.state.to_host)
        sizes.append(min(each.nbytes for each in inputs if len(each) > 64))
    # The variants have sizes of their own. One copy of any large input would be ten times this.
    assert moved[1] - moved[0] < (sizes[1] - sizes[0]) / 10


def scaled_by(x, y):
    return x.sin() * (y != 0).sum()


def plain_scaled_by(x, y):
    return y.count_nonzero() * x.sin()


@pytest.mark.parametrize("name", STRUCTURED)
def test_so_does_an_input_with_a_structure(toy, device, name):
    moved, sizes = [], []
    for rows in (4096, 16384):
        torch.manual_seed(0)
        x, y = (each.to(device) for each in (torch.randn(8).requires_grad_(), STRUCTURED[name](rows)))
        toy.reset()
        result = harness.check(scaled_by, x, y, reference=plain_scaled_by, checks=["output", "layout"])
        assert result.checks["layout"].status == "passed"
        moved.append(toy.state.to_host)
        sizes.append(y.nbytes)
    assert moved[1] - moved[0] < (sizes[1] - sizes[0]) / 10


def test_a_fault_in_one_element_of_a_large_example_is_found_there(device):
    x = torch.randn(1024, 64, device=device)

    def spoiled(x):
        y = swish(x)
        y[-1, -1] += 1e-3
        return y

    with raises_failure(match=r"(?s)the output is wrong.*1023, 63"):
        harness.check(spoiled, x, reference=F.silu, checks=["output"])
