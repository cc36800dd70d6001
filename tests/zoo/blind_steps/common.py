"""The entry type, and the few helpers that the steps share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn


@dataclass(frozen=True)
class Entry:
    name: str
    faulty: bool
    why: str
    make: Callable

    def build(self):
        """Return a fresh (model, step); step() takes no arguments and runs the whole training step."""
        torch.manual_seed(0)
        return self.make()


def sound(name, why, make, *args):
    return Entry(name, False, why, partial(make, *args))


def faulty(name, why, make, *args):
    return Entry(name, True, why, partial(make, *args))


def zero_init(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def mlp(inputs, hidden, outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


def update(loss, model, optimizer, max_norm=1.0):
    """Backpropagate, clip and step; return the loss as a float for logging."""
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return loss.item()
