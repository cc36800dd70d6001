"""Rotary angles are computed in the input's dtype, so in half precision late positions turn wrongly."""

import torch

from .common import leaf, widen

SOURCE = "https://github.com/EleutherAI/gpt-neox/issues/1003"
FIX = "The angles are computed in float64, whatever the input's dtype."


def reference(x, base=10000.0):
    length, width = x.shape[-2:]
    rates = base ** (-torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / width)
    angle = torch.arange(length, dtype=torch.float64, device=x.device)[:, None] * rates
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def make(faulty):
    def rotary(x, base=10000.0):
        length, width = x.shape[-2:]
        dtype = x.dtype if faulty else torch.float64
        rates = base ** (-torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / width)
        angle = torch.outer(torch.arange(length, device=x.device).to(dtype), rates.to(dtype)).repeat(1, 2)
        wide = widen(x)
        a, b = wide.chunk(2, -1)
        out = wide * angle.cos().to(wide.dtype) + torch.cat([-b, a], -1) * angle.sin().to(wide.dtype)
        return out.to(x.dtype)

    return rotary


def example():
    return (leaf(2, 2, 16, 8),), {}


def trigger():
    return (torch.randn(1, 2048, 32).half().requires_grad_(),), {}
