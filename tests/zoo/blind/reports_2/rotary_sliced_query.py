"""A rotary kernel reads the query as packed memory, so a sliced query yields other elements."""

import torch

from .common import widen

SOURCE = "https://github.com/vllm-project/vllm/pull/17091"
FIX = "The wrapper makes the query contiguous before the kernel reads it."


def reference(query, cos, sin):
    first, second = query.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def make(faulty):
    def rotary(query, cos, sin):
        if not faulty:
            query = query.contiguous()
        _, heads, width = query.shape
        first, second = widen(query.as_strided(query.shape, (heads * width, width, 1))).chunk(2, -1)
        cos, sin = widen(cos)[:, None], widen(sin)[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(query.dtype)

    return rotary


def example():
    angle = torch.randn(8, 8)
    return (torch.randn(8, 4, 16), angle.cos(), angle.sin()), {}


def trigger():
    angle = torch.randn(8, 8)
    return (torch.randn(8, 4, 48)[..., 32:], angle.cos(), angle.sin()), {}
