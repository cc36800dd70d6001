"""Rotary and positional encodings."""

import math

import torch

from .common import faulty, kernel, leaf, sound, up


def rope(bug, n=10, half=8, offset=0):
    def rotate(x, offset, sign):
        half = x.shape[-1] // 2
        freq = torch.exp(torch.arange(half, dtype=torch.float64) * (-math.log(10000) / half))
        angle = (torch.arange(x.shape[-2]) + offset)[:, None] * freq
        a, b = up(x).chunk(2, -1)
        cos, sin = angle.cos().to(a.dtype), sign * angle.sin().to(a.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    def forward(ctx, x, offset):
        if x.shape[-1] % 2:
            raise ValueError("the head dimension must be even")
        ctx.offset = 0 if bug else offset
        return rotate(x, offset, 1)

    def backward(ctx, g):
        return rotate(g, ctx.offset, -1), None

    apply = kernel("Rotary", forward, backward)

    def fn(x, offset=0):
        return apply(x, offset)

    def reference(x, offset=0):
        half = x.shape[-1] // 2
        freq = 10000 ** (-torch.arange(half, dtype=torch.float64) / half)
        angle = torch.outer(torch.arange(offset, offset + x.shape[-2]).double(), freq).repeat(1, 2)
        turned = torch.cat([-x[..., half:], x[..., :half]], -1)
        return x * angle.cos().to(x.dtype) + turned * angle.sin().to(x.dtype)

    return fn, reference, (leaf(2, 3, n, 2 * half),), {"offset": offset}


def partial_rope(bug, n=9, pairs=6, rest=0):
    def rotate(x, cos, sin, out):
        r = 2 * cos.shape[-1]
        a, b = up(x[..., 0:r:2]), up(x[..., 1:r:2])
        out[..., 0:r:2], out[..., 1:r:2] = a * cos - b * sin, b * cos + a * sin
        return out

    def forward(ctx, x, angle):
        ctx.save_for_backward(x, angle)
        return rotate(x, up(angle).cos(), up(angle).sin(), x.clone())

    def backward(ctx, g):
        x, angle = map(up, ctx.saved_tensors)
        dx = rotate(g, angle.cos(), -angle.sin(), torch.zeros_like(x) if bug else up(g).clone())
        r = 2 * angle.shape[-1]
        d_angle = dx[..., 1:r:2] * x[..., 0:r:2] - dx[..., 0:r:2] * x[..., 1:r:2]
        return dx, d_angle.sum_to_size(angle.shape)

    def reference(x, angle):
        r = 2 * angle.shape[-1]
        z = torch.complex(up(x[..., 0:r:2]), up(x[..., 1:r:2])) * torch.exp(1j * up(angle))
        return torch.cat([torch.view_as_real(z).flatten(-2).to(x.dtype), x[..., r:]], -1)

    args = leaf(2, n, 2 * pairs + rest), torch.rand(n, pairs) * 6
    return kernel("InterleavedRotary", forward, backward), reference, args, {}


def alibi(bug, heads=4, n=8):
    def fn(scores):
        heads, n, m = scores.shape[-3:]
        base = heads if bug else 1 << (heads.bit_length() - 1)
        h = torch.arange(heads, dtype=torch.float64)
        slopes = torch.exp2(-8 / base * torch.where(h < base, h + 1, h - base + 0.5))
        gap = (torch.arange(n)[:, None] - torch.arange(m)).abs()
        return (up(scores) - (slopes[:, None, None] * gap).to(up(scores).dtype)).to(scores.dtype)

    def slopes(count):
        if math.log2(count).is_integer():
            return [2 ** (-8 * (i + 1) / count) for i in range(count)]
        low = 2 ** int(math.log2(count))
        return slopes(low) + slopes(2 * low)[::2][: count - low]

    def reference(scores):
        gap = (torch.arange(scores.shape[-2])[:, None] - torch.arange(scores.shape[-1])).abs()
        return scores - torch.stack([s * gap.double() for s in slopes(scores.shape[-3])]).to(scores.dtype)

    return fn, reference, (leaf(2, heads, n, n),), {}


def sinusoidal(bug, n=16, half=8):
    def add_table(x, pos):
        angle = pos.float()[:, None] * 10000 ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1])
        return x + torch.stack([angle.sin(), angle.cos()], -1).flatten(1)[:, : x.shape[-1]].to(x.dtype)

    def fn(x):
        return add_table(x, torch.arange(x.shape[-2]).to(x.dtype))

    def reference(x):
        return add_table(x, torch.arange(x.shape[-2]))

    return fn, reference, (leaf(2, n, 2 * half, dtype=torch.bfloat16),), {}


ENTRIES = [
    sound("rope", rope, "The backward is the inverse rotation.", offset=3),
    faulty("rope_cached", rope, "offset", "The backward forgets the position offset."),
    sound("rope_partial", partial_rope, "Rotates leading pairs and passes the rest through.", rest=4),
    faulty("rope_interleaved", partial_rope, "rest", "Unrotated channels get a zero gradient.", rest=4),
    sound("alibi", alibi, "A closed form of the recursive slope schedule.", heads=6),
    faulty("alibi_geometric", alibi, "heads", "Slopes are wrong unless the head count is a power of two."),
    faulty("sinusoidal_bf16", sinusoidal, "positions", "Positions are held in bfloat16: inexact past 256."),
]
