"""A rotary kernel always pairs the two halves of a head, even when asked for adjacent pairs."""

import torch

from .common import widen

SOURCE = "https://github.com/vllm-project/vllm/issues/49290"
FIX = "The kernel pairs features as the style flag says."


def reference(x, cos, sin, neox_style=True):
    cos, sin = cos[:, None], sin[:, None]
    if neox_style:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def make(faulty):
    def rotary(x, cos, sin, neox_style=True):
        half = x.shape[-1] // 2
        layout, axis = ((2, half), -2) if neox_style or faulty else ((half, 2), -1)
        a, b = widen(x).unflatten(-1, layout).unbind(axis)
        cos, sin = widen(cos)[:, None], widen(sin)[:, None]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)

    return rotary


def example():
    angle = torch.randn(8, 8)
    return (torch.randn(8, 4, 16), angle.cos(), angle.sin()), {}


def trigger():
    return example()[0], {"neox_style": False}
