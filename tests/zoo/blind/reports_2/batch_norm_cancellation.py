"""Batch norm subtracts the squared mean from the mean square, which cancels when the mean is large."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/tenstorrent/tt-metal/issues/45968"
FIX = "The variance is taken from centred values, in at least float32."


def reference(x, weight, bias, eps=1e-5):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt() * weight[:, None, None] + bias[:, None, None]


def make(faulty):
    def average(values):
        return values.mean((0, 2, 3), keepdim=True)

    def batch_norm(x, weight, bias, eps=1e-5):
        values = x if faulty else widen(x)
        mean = average(values)
        centred = values - mean
        variance = average(values.square()) - mean.square() if faulty else average(centred.square())
        return (centred * (variance + eps).rsqrt() * weight[:, None, None] + bias[:, None, None]).to(x.dtype)

    return batch_norm


def example():
    return (leaf(4, 3, 8, 8), leaf(3), leaf(3)), {}


def trigger():
    x = 6 + 0.1 * torch.randn(4, 3, 8, 8)
    return (x.bfloat16(), torch.ones(3).bfloat16(), torch.zeros(3).bfloat16()), {}
