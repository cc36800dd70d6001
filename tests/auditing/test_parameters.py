"""The audit says which parameters were not trained, and how many updates were lost. Neither fails it."""

import copy
import re

import pytest
import torch
from torch import nn

from tests.auditing.planting import layers, passing, train


def remarks(step):
    _, *lines = passing(step, calls=1).result.message.splitlines()
    return [line for line in lines if not line.startswith("aten.randn")]


def test_a_parameter_with_no_gradient_or_no_optimizer_is_named():
    model = layers(nn.Identity(), nn.Identity())
    model.unused, model.frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), False)
    optimizer = torch.optim.SGD([*model[0].parameters(), model[2].weight, model.unused], 0.1)
    assert remarks(lambda: train(model, optimizer)) == [
        "trainable, but got no gradient: unused",
        "trainable, but in no optimizer that took a step: 2.bias",
    ]


def test_a_teacher_master_weights_and_a_closure_are_not_named():
    model = layers(nn.Identity())
    teacher, masters = copy.deepcopy(model), [x.detach().clone().requires_grad_() for x in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)

    def closure():
        with torch.no_grad():
            teacher(torch.ones(8))
        train(model)
        for master, parameter in zip(masters, model.parameters()):
            master.grad = parameter.grad

    def step():
        optimizer.step(closure)
        for master, parameter in zip(masters, model.parameters()):
            parameter.data.copy_(master.data)

    assert remarks(step) == []


@pytest.mark.parametrize(
    ("dtype", "rate", "loses"),
    [(torch.bfloat16, 3e-3, True), (torch.float32, 1e-3, False), (torch.bfloat16, 0.0, False)],
)
def test_the_share_of_updates_that_are_lost_to_rounding(dtype, rate, loses):
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(200, 100, dtype=dtype))
    weight.grad, before = torch.randn_like(weight), weight.detach().clone()
    # Rows with no gradient have no update to lose.
    weight.grad[100:] = 0
    found = remarks(torch.optim.SGD([weight], rate).step)
    assert len(found) == loses
    if loses:
        share = float(re.fullmatch(r"(.*)% of the updates were lost to rounding", found[0])[1]) / 100
        assert share == pytest.approx((weight == before)[:100].float().mean().item(), abs=0.02)
