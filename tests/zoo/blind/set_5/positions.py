"""Rotary and additive position encodings."""

import math

import torch
from torch import nn

from .common import Kernel, faulty, leaf, require, sound, up


def angles(positions, width, base=10000.0):
    return positions.double()[:, None] * base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def rotate(x, cos, sin):
    a, b = up(x).chunk(2, -1)
    cos, sin = cos.to(a.dtype), sin.to(a.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def plain_rope(x, offset=0):
    theta = angles(torch.arange(x.shape[-2]) + offset, x.shape[-1]).repeat(1, 2)
    half = x.shape[-1] // 2
    turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return (x * theta.cos() + turned * theta.sin()).to(x.dtype)


class Rope(Kernel):
    def forward(ctx, x, theta):
        require(x.shape[-1] % 2 == 0, "head_dim must be even")
        ctx.save_for_backward(theta)
        return rotate(x, theta.cos(), theta.sin())

    def backward(ctx, g):
        (theta,) = ctx.saved_tensors
        return rotate(g, theta.cos(), -theta.sin()), None


@sound("The backward is the forward rotation with the sine negated.")
def half_split_rope(n=12, d=16):
    def fn(x, offset=0):
        return Rope.apply(x, angles(torch.arange(offset, offset + x.shape[-2]), x.shape[-1]))

    return fn, plain_rope, (leaf(2, 2, n, d),), {"offset": 3}


@sound("Rotates adjacent pairs by complex multiplication, in at least float32.")
def complex_rope(n=10, d=16):
    def fn(x, positions):
        require(x.shape[-1] % 2 == 0, "head_dim must be even")
        z = torch.complex(up(x[..., ::2]), up(x[..., 1::2]))
        phase = torch.exp(1j * angles(positions, x.shape[-1])).to(z.dtype)
        return torch.view_as_real(z * phase).flatten(-2).to(x.dtype)

    def reference(x, positions):
        theta, a, b = angles(positions, x.shape[-1]), x[..., ::2], x[..., 1::2]
        pairs = a * theta.cos() - b * theta.sin(), a * theta.sin() + b * theta.cos()
        return torch.stack(pairs, -1).flatten(-2).to(x.dtype)

    return fn, reference, (leaf(2, n, d, dtype=torch.float16), torch.arange(n)), {}


class Sinusoids(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, x):
        n, d = x.shape[-2:]
        require(d % 2 == 0, "the width must be even")
        if self.table is None or len(self.table) < n or self.table.shape[1] != d:
            theta = angles(torch.arange(2 * n), d)
            self.table = torch.cat([theta.sin(), theta.cos()], -1)
        return (x + self.table[:n].to(up(x).dtype)).to(x.dtype)


@sound("Keeps a float64 table, rebuilt whenever the length outgrows it or the width changes.")
def growing_sinusoids(n=14, d=16):
    def reference(x):
        theta = angles(torch.arange(x.shape[-2]), x.shape[-1])
        return (x + torch.cat([theta.sin(), theta.cos()], -1)).to(x.dtype)

    return Sinusoids(), reference, (leaf(2, n, d),), {}


class RelativeBias(Kernel):
    def forward(ctx, scores, table):
        require(table.shape[1] % 2 == 1, "the table must be centred on distance 0")
        reach = table.shape[1] // 2
        gap = torch.arange(scores.shape[-1]) - torch.arange(scores.shape[-2])[:, None]
        ctx.bucket, ctx.shape = gap.clamp(-reach, reach) + reach, table.shape
        return scores + table[:, ctx.bucket]

    def backward(ctx, g):
        per_head = up(g).sum(0).flatten(1)
        dtable = per_head.new_zeros(len(per_head), ctx.shape[1])
        return g, dtable.index_add_(1, ctx.bucket.flatten(), per_head)


@sound("Reduces over the batch first, then adds each diagonal into its bucket.")
def clipped_relative_bias(n=9, d=11):
    def reference(scores, table):
        m, k, reach = *scores.shape[-2:], table.shape[1] // 2
        index = [[min(max(j - i, -reach), reach) + reach for j in range(k)] for i in range(m)]
        return scores + table.T[torch.tensor(index)].permute(2, 0, 1)

    return RelativeBias.apply, reference, (leaf(2, 3, n, d), leaf(3, 7)), {}


@faulty("The angle cache is keyed on the shape alone, so a later call with another offset reuses it.")
def cached_rope(n=8, d=16):
    cache = {}

    def fn(x, offset=0):
        key = x.shape[-2:]
        if key not in cache:
            cache[key] = angles(torch.arange(x.shape[-2]) + offset, x.shape[-1])
        return Rope.apply(x, cache[key])

    return fn, plain_rope, (leaf(2, 2, n, d),), {"offset": 0}


@faulty("Positions are held in the input's dtype, and bfloat16 cannot count past 256.")
def native_dtype_rope(n=16, d=16):
    def fn(x, offset=0):
        return Rope.apply(x, angles((torch.arange(x.shape[-2]) + offset).to(x.dtype), x.shape[-1]))

    return fn, plain_rope, (leaf(1, 2, n, d, dtype=torch.bfloat16),), {}


class PartialRope(Kernel):
    def forward(ctx, x, width):
        ctx.theta, ctx.width = angles(torch.arange(x.shape[-2]), width), width
        return torch.cat([rotate(x[..., :width], ctx.theta.cos(), ctx.theta.sin()), x[..., width:]], -1)

    def backward(ctx, g):
        dx = torch.zeros_like(g)
        dx[..., : ctx.width] = rotate(g[..., : ctx.width], ctx.theta.cos(), -ctx.theta.sin())
        return dx, None


@faulty("The channels beyond rotary_dim pass through the forward but get no gradient.")
def partial_rope(n=8, d=16):
    def reference(x, rotary_dim):
        return torch.cat([plain_rope(x[..., :rotary_dim]), x[..., rotary_dim:]], -1)

    return PartialRope.apply, reference, (leaf(2, 2, n, d), d), {}


@faulty("Uses the geometric slopes for every head count; they hold only for powers of two.")
def alibi_bias(n=10, d=4):
    def add(scores, slopes):
        gap = torch.arange(scores.shape[-1]) - torch.arange(scores.shape[-2])[:, None]
        return scores - scores.new_tensor(slopes)[:, None, None] * gap.abs()

    def geometric(heads):
        return [2 ** (-8 * (h + 1) / heads) for h in range(heads)]

    def reference(scores):
        heads = scores.shape[1]
        power = 2 ** int(math.log2(heads))
        return add(scores, geometric(power) + geometric(2 * power)[::2][: heads - power])

    return lambda scores: add(scores, geometric(scores.shape[1])), reference, (leaf(2, d, n, n),), {}
