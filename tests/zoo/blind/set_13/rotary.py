"""Rotary position embeddings."""

import torch
from torch import nn

from .entry import FAULTY, SOUND, activations, module


class RotaryProjection(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.proj = nn.Linear(width, width)

    def angles(self, start, stop):
        half = self.proj.out_features // 2
        frequencies = 10000.0 ** (-torch.arange(half, dtype=torch.float64) / half)
        return torch.arange(start, stop, dtype=torch.float64)[:, None] * frequencies

    def forward(self, x, offset=0):
        a, b = self.proj(x).chunk(2, -1)
        angles = self.angles(offset, offset + x.shape[-2])
        cos, sin = angles.cos().to(a), angles.sin().to(a)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate(x, table):
    cos, sin = table.to(x, copy=True)
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def rotary_table(angles):
    return torch.stack([angles.cos(), angles.sin()]).repeat(1, 1, 2)


class GrowingRotary(RotaryProjection):
    table = None

    def forward(self, x, offset=0):
        if offset < 0:
            raise ValueError("The offset must not be negative.")
        stop = offset + x.shape[-2]
        if self.table is None or self.table.shape[1] < stop:
            self.table = rotary_table(self.angles(0, max(32, 2 * stop)))
        return rotate(self.proj(x), self.table[:, offset:stop])


class CachedRotary(RotaryProjection):
    table = None

    def forward(self, x, offset=0):
        if self.table is None or self.table.shape[1] != x.shape[-2]:
            self.table = rotary_table(self.angles(offset, offset + x.shape[-2]))
        return rotate(self.proj(x), self.table)


def with_offset():
    return activations(2, 6, 16), 0


ENTRIES = [
    module(
        "rotary_growing_table",
        SOUND,
        GrowingRotary,
        RotaryProjection,
        with_offset,
        "Rotary embedding from a cached table that grows on demand.",
    ),
    module(
        "rotary_cached_table",
        FAULTY,
        CachedRotary,
        RotaryProjection,
        with_offset,
        "The cached table is keyed on the length alone, so a later call with a new offset reuses it.",
    ),
]
