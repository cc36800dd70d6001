"""Backends for `harness bench` to time, and a small case of each of their ops."""

import time

import numpy as np
import torch
import torch.nn.functional as F

import harness
from harness import Case, Invalid, cases, normal, reference
from harness.backends.torch import TorchBackend

DELAY = 0.02


def with_backward(forward, change):
    """`forward`, with `change` applied to the gradient that reaches its input."""

    def kernel(x, **options):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(change)
        return forward(x, **options)

    return kernel


def delayed(value):
    time.sleep(DELAY)
    return value


def refuse(x):
    raise NotImplementedError("no kernel yet")


class Sound(TorchBackend):
    ops = {"softmax": F.softmax, "tanh": torch.tanh, "argmax": torch.argmax, "cube": lambda x: x**3}


class Delayed(TorchBackend):
    ops = {"softmax": with_backward(F.softmax, delayed), "tanh": lambda x: delayed(x.tanh())}


class InTF32(TorchBackend):
    ops = {"softmax": F.softmax, "tanh": torch.tanh}
    precision = {"tanh": "tf32"}


class WrongWhenLarge(TorchBackend):
    ops = {"tanh": with_backward(torch.tanh, lambda g: g if g.numel() < 100_000 else 2 * g), "exp": torch.exp}


class Unfinished(TorchBackend):
    ops = {"tanh": refuse}


class GivesOut(TorchBackend):
    """Its tanh passes, and raises `error` once it is being timed."""

    error = RuntimeError("out of workspace")

    def __init__(self):
        self.calls, self.ops = 0, {"softmax": F.softmax, "tanh": self.tanh}

    def tanh(self, x):
        self.calls += 1
        if self.calls > 8:
            raise self.error
        return x.tanh()


class Interrupted(GivesOut):
    error = KeyboardInterrupt()


class PlainNumPy(harness.Backend):
    ops = {"tanh": np.tanh}

    def forward(self, fn, call):
        [y] = call.apply(fn, call.arrays)
        return [y], lambda cotangents: [delayed(cotangents[0] * (1 - y * y))]


@harness.op
def cube(x):
    return x**3


@cube.vjp
def _(g, y, x):
    return 3 * g * x**2


cube_cases = cases(cube, small=Case(normal(8, 16)))
tanh_cases = cases(reference.tanh, small=Case(normal(8, 16)))
argmax_cases = cases(reference.argmax, small=Case(normal(8, 16), dim=1))
softmax_cases = cases(reference.softmax, small=Case(normal(8, 16), dim=1), refused=Invalid(normal(4), dim=2))
