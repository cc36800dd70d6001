"""The record of a pair, and the training loop that most pairs share."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

STEPS = 5


@dataclass(frozen=True)
class Entry:
    """Two runs. A faulty pair first parts at `step` (from 1), by a mistake that lies in `place`."""

    name: str
    faulty: bool
    description: str
    train: Callable[[], None]
    reference_train: Callable[[], None]
    step: int | None = None
    place: str | None = None


def sound(name, description, train, reference_train):
    return Entry(name, False, description, train, reference_train)


def faulty(name, description, train, reference_train, *, step, place):
    return Entry(name, True, description, train, reference_train, step, place)


def stream(step):
    """Return the generator of one step's data, which leaves the global generator to dropout."""
    return torch.Generator().manual_seed(1000 + step)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adamw(model):
    return torch.optim.AdamW(trainable(model), lr=2e-3, weight_decay=0.05)


def sgd(model):
    return torch.optim.SGD(trainable(model), lr=0.05, momentum=0.9, weight_decay=1e-4)


def run(build, loss, optimizer=adamw):
    """Return a training function. `loss(model, step)` returns a loss, or yields one per micro-batch."""

    def train():
        model = build()
        opt = optimizer(model)
        for step in range(STEPS):
            opt.zero_grad()
            losses = loss(model, step)
            for value in [losses] if isinstance(losses, torch.Tensor) else losses:
                value.backward()
            opt.step()

    return train


def swapped(build, replacement, *names):
    """Return a builder whose named modules are each replaced by `replacement()`, with the same state."""

    def build_swapped():
        model = build()
        with torch.random.fork_rng(devices=[]):
            for name in names:
                module = replacement()
                module.load_state_dict(model.get_submodule(name).state_dict())
                model.set_submodule(name, module)
        return model

    return build_swapped
