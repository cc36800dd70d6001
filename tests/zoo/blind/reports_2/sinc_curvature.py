"""Sinc substitutes a constant at zero, so its second derivative vanishes there."""

import math

import torch

from .common import agrees, leaf, widen

SOURCE = "https://github.com/jax-ml/jax/issues/5054"
FIX = "Sinc uses its Taylor series near zero."


def reference(x):
    near = x.abs() < 0.1
    t = math.pi * torch.where(near, x, 0)
    series = 1
    for n in range(16, 0, -2):
        series = 1 - t * t * series / (n * (n + 1))
    return torch.where(near, series, torch.sinc(torch.where(near, 1, x)))


def make(faulty):
    def sinc(x):
        t = math.pi * widen(x)
        special = t == 0 if faulty else t.abs() < 1
        safe = torch.where(special, 1, t)
        patch = torch.ones_like(t)
        if not faulty:
            square = torch.where(special, t, 0).square()
            for n in range(20, 0, -2):
                patch = 1 - square * patch / (n * (n + 1))
        return torch.where(special, patch, safe.sin() / safe).to(x.dtype)

    return sinc


def compare(fn, reference, args, kwargs):
    return agrees(fn, reference, args, kwargs, order=2)


def example():
    return (leaf(4, 8),), {}


def trigger():
    return (torch.tensor([0.0, 0.5], requires_grad=True),), {}
