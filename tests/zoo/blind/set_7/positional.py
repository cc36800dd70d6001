"""Rotary and other positional encodings."""

import math

import torch
from torch import nn
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, sound, up


def angles(positions, width, base=10000.0):
    return positions.double()[..., None] * base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def rotate(x, theta):
    a, b = up(x).chunk(2, -1)
    cos, sin = theta.cos().to(a.dtype), theta.sin().to(a.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def rope_reference(x, offset=0):
    half = x.shape[-1] // 2
    frequency = 1 / 10000 ** (torch.arange(half, dtype=torch.float64) / half)
    theta = torch.outer(torch.arange(x.shape[-2], dtype=torch.float64) + offset, frequency).repeat(1, 2)
    return x * theta.cos().to(x.dtype) + torch.cat([-x[..., half:], x[..., :half]], -1) * theta.sin().to(
        x.dtype
    )


class Rotate(Function):
    @staticmethod
    def forward(ctx, x, theta):
        require(x.shape[-1] % 2 == 0, "the rotary width must be even")
        ctx.save_for_backward(theta)
        return rotate(x, theta)

    @staticmethod
    def backward(ctx, g):
        return rotate(g, -ctx.saved_tensors[0]), None


class OffsetRope(Function):
    @staticmethod
    def forward(ctx, x, offset):
        return rotate(x, angles(torch.arange(x.shape[-2]) + offset, x.shape[-1]))

    @staticmethod
    def backward(ctx, g):
        return rotate(g, -angles(torch.arange(g.shape[-2]), g.shape[-1])), None


@faulty("The backward rotates from position 0 whatever the cache offset.")
def rope_with_offset(t=12, d=16):
    return lambda x, offset=0: OffsetRope.apply(x, offset), rope_reference, (leaf(2, 2, t, d),), {"offset": 0}


@faulty("Positions are built in the input's dtype, and bfloat16 cannot count past 256.")
def rope_bf16(t=32, d=16):
    def fn(x, offset=0):
        return Rotate.apply(x, angles((torch.arange(x.shape[-2]) + offset).to(x.dtype), x.shape[-1]))

    return fn, rope_reference, (leaf(1, 2, t, d, dtype=torch.bfloat16),), {}


class CachedRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.theta = None, None

    def forward(self, x, offset=0):
        if self.key != x.shape[-2:]:
            self.key, self.theta = x.shape[-2:], angles(torch.arange(x.shape[-2]) + offset, x.shape[-1])
        return Rotate.apply(x, self.theta)


@faulty("The angle cache is keyed on shape alone, so a later call at another offset reuses stale angles.")
def rope_cached(t=8, d=16):
    return CachedRope(), rope_reference, (leaf(2, 2, t, d),), {"offset": 4}


@faulty("The slope formula holds only for a power-of-two number of heads.")
def alibi_bias(heads=4, t=12):
    def fn(scores):
        h, tq, tk = scores.shape[-3:]
        slopes = 2 ** (-8 * torch.arange(1, h + 1, dtype=torch.float64) / h)
        distance = (torch.arange(tq)[:, None] - torch.arange(tk)).abs()
        return scores - (slopes[:, None, None] * distance).to(scores.dtype)

    def reference(scores):
        h, tq, tk = scores.shape[-3:]
        n = 2 ** int(math.log2(h))
        slopes = [2 ** (-8 * (i + 1) / n) for i in range(n)]
        slopes += [2 ** (-4 * (2 * i + 1) / n) for i in range(h - n)]
        distance = (torch.arange(tk) - torch.arange(tq)[:, None]).abs().to(scores.dtype)
        return scores - torch.stack([slope * distance for slope in slopes])

    return fn, reference, (leaf(2, heads, t, t),), {}


@sound("Rotates a prefix of the width in float32 and passes the rest through.")
def rope_partial(t=10, d=16):
    def fn(x, rotary, offset=0):
        require(0 < rotary <= x.shape[-1], "rotary must lie within the width")
        head = Rotate.apply(x[..., :rotary], angles(torch.arange(x.shape[-2]) + offset, rotary))
        return torch.cat([head, x[..., rotary:]], -1)

    def reference(x, rotary, offset=0):
        return torch.cat([rope_reference(x[..., :rotary], offset), x[..., rotary:]], -1)

    return fn, reference, (leaf(2, 2, t, d, dtype=torch.float16),), {"rotary": 8, "offset": 3}


@sound("De-interleaves pairs and rotates them in real arithmetic; the reference multiplies complex numbers.")
def rope_interleaved(t=10, d=16):
    def fn(x, positions):
        halves = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
        return torch.stack(Rotate.apply(halves, angles(positions, x.shape[-1])).chunk(2, -1), -1).flatten(-2)

    def reference(x, positions):
        z = torch.complex(up(x[..., 0::2]), up(x[..., 1::2]))
        z = z * torch.exp(1j * angles(positions, x.shape[-1])).to(z.dtype)
        return torch.view_as_real(z).flatten(-2).to(x.dtype)

    return fn, reference, (leaf(2, t, d), torch.randint(100, (2, t))), {}


class GrowingSinusoid(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.empty(0, 0)

    def forward(self, x):
        t, d = x.shape[-2:]
        if t > len(self.table) or d != self.table.shape[1]:
            theta = angles(torch.arange(2 * t), d)
            self.table = torch.stack([theta.sin(), theta.cos()], -1).flatten(1)[:, :d]
        return (up(x) + self.table[:t].to(up(x).dtype)).to(x.dtype)


@sound("Caches a float64 table and rebuilds it for a longer sequence or another width.")
def sinusoidal_cached(t=14, d=16):
    def reference(x):
        column = torch.arange(x.shape[-1], dtype=torch.float64)
        theta = torch.arange(x.shape[-2])[:, None] / 10000 ** ((column - column % 2) / x.shape[-1])
        return x + torch.where(column % 2 == 0, theta.sin(), theta.cos()).to(x.dtype)

    return GrowingSinusoid(), reference, (leaf(2, t, d),), {}


class RelativeBias(Function):
    @staticmethod
    def forward(ctx, scores, table):
        ctx.size, out = table.shape[1], scores.clone()
        reach = ctx.size // 2
        for lag in range(1 - scores.shape[-2], scores.shape[-1]):
            out.diagonal(lag, -2, -1).add_(table[:, min(max(lag + reach, 0), ctx.size - 1), None])
        return out

    @first_order
    def backward(ctx, g):
        dtable = up(g).new_zeros(g.shape[1], ctx.size)
        for lag in range(1 - g.shape[-2], g.shape[-1]):
            dtable[:, min(max(lag + ctx.size // 2, 0), ctx.size - 1)] += up(g.diagonal(lag, -2, -1)).sum(
                (0, 2)
            )
        return g, dtable


@sound("Walks the diagonals instead of gathering a dense bias; far offsets share the end buckets.")
def relative_position_bias(t=10, d=12):
    def reference(scores, table):
        lag = torch.arange(scores.shape[-1]) - torch.arange(scores.shape[-2])[:, None]
        return scores + table[:, (lag + table.shape[1] // 2).clamp(0, table.shape[1] - 1)]

    return RelativeBias.apply, reference, (leaf(2, 3, t, d), leaf(3, 9)), {}
