"""RMS norm honours the column stride when it sums squares, but not when it scales the row."""

import torch

from .common import widen

SOURCE = "https://github.com/ModelTC/LightLLM/issues/1467"
FIX = "Both passes honour the column stride."


def reference(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def make(faulty):
    def rms_norm(x, weight, eps=1e-6):
        rows = x.reshape(-1, x.shape[-1])
        scale = (widen(rows).square().mean(1, keepdim=True) + eps).rsqrt()
        if faulty:
            rows = rows.as_strided(rows.shape, (rows.stride(0), 1))
        return (widen(rows) * scale * widen(weight)).to(x.dtype).reshape(x.shape)

    return rms_norm


def example():
    return (torch.randn(8, 32), torch.randn(32)), {}


def trigger():
    return (torch.randn(32, 8).T, torch.randn(32)), {}
