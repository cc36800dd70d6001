"""A classifier, and the many ways in which people write its training loop."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import harness
from tests.judge.kernels import needs
from tests.verdicts import raises_failure

SGD, ADAM = partial(optim.SGD, lr=0.05), partial(optim.Adam, lr=0.05)
IMAGES = (8, 3, 8, 8)


def agree(train, reference, steps=3):
    result = harness.compare(train, reference, steps)
    assert result.status == "passed" and result.checks["updates"].status == "passed"
    return result


def part(train, reference, *words, steps=3):
    """The failure, whose first three lines must hold the words."""
    with raises_failure() as raised:
        harness.compare(train, reference, steps)
    head = "\n".join(str(raised.value).splitlines()[:3])
    assert all(word in head for word in words), head
    return str(raised.value)


def unproved(words, train, reference, steps=3):
    with pytest.raises(harness.Unproved, match=words):
        harness.compare(train, reference, steps)


def mlp(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(12, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 4))


class Renamed(nn.Module):
    """`mlp` with other names, in another order."""

    def __init__(self, gain=1.0):
        super().__init__()
        first, _, middle, _, last = mlp()
        self.head, self.middle, self.w, self.b, self.gain = last, middle, first.weight, first.bias, gain

    def forward(self, x):
        return self.head(self.middle((x @ self.w.T + self.b).clamp(min=0)).relu() * self.gain)


def cnn(norm=nn.BatchNorm2d):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    )


def batches(shape=(16, 12), count=5):
    generator = torch.Generator().manual_seed(3)
    for _ in range(count):
        yield torch.randn(shape, generator=generator), torch.randint(4, shape[:1], generator=generator)


def loss_of(model, x, y):
    return functional.cross_entropy(model(x.to(next(model.parameters()).dtype)).float(), y)


def loop(make=mlp, optimizer=SGD, autocast=None, scale=None, clip=None, unscale=True, after=None, **data):
    """`after` is called with the model and the optimizer, and gives what to call after each step."""

    def train():
        model = make()
        stepper = optimizer(list(model.parameters()))
        scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        finish = after and after(model, stepper)
        for x, y in batches(**data):
            stepper.zero_grad()
            with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                loss = loss_of(model, x, y)
            scaler.scale(loss).backward()
            if clip:
                if unscale:
                    scaler.unscale_(stepper)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(stepper)
            scaler.update()
            if finish:
                finish()

    return train


def by_hand(update, prepare=lambda parameters: None):
    """A loop with no optimizer. `update` gets the parameters and a function for the loss."""

    def train():
        model = mlp()
        prepare(parameters := list(model.parameters()))
        for x, y in batches():
            update(parameters, partial(loss_of, model, x, y))

    return train


class Float32Betas(optim.Optimizer):
    """Adam, with its bias corrections in tensors, as a capturable one has them."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            count = state["count"] = state.get("count", 0) + 1
            state["m"] = 0.9 * state.get("m", 0) + 0.1 * p.grad
            state["v"] = 0.999 * state.get("v", 0) + 0.001 * p.grad**2
            first, second = 1 - torch.tensor([0.9, 0.999]) ** count
            p -= self.defaults["lr"] * state["m"] / first / ((state["v"] / second).sqrt() + 1e-8)


@needs("betas")
def bias_correction_in_float32(wrong):
    def zeros():
        model = nn.Linear(12, 4)
        nn.init.zeros_(model.weight)
        return model

    try:
        return harness.compare(
            loop(zeros, partial(Float32Betas, lr=0.05 + wrong * 2e-5)), loop(zeros, ADAM), 1
        )
    except harness.VerificationError as error:
        return error.result
