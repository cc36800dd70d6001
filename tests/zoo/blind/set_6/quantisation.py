"""Quantisation."""

import torch

from .common import faulty, kernel, leaf, sound, tiles, up


def fake_quant(bug, n=8, d=24, zero=0):
    def forward(ctx, x, scale, zero):
        steps = (up(x) / scale).round()
        tested = steps if bug else steps + zero
        ctx.save_for_backward((tested >= -128) & (tested <= 127))
        return (steps.clamp(-128 - zero, 127 - zero) * scale).to(x.dtype)

    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None, None

    def reference(x, scale, zero):
        z = up(x) / scale
        q = z.round().detach() + zero
        straight = torch.where((q >= -128) & (q <= 127), z - z.detach(), 0)
        return ((q.clamp(-128, 127) - zero + straight) * scale).to(x.dtype)

    return kernel("FakeQuant", forward, backward), reference, (leaf(n, d), 0.0625, zero), {}


def row_quant(bug, n=6, d=32):
    def forward(ctx, x):
        scale = up(x).abs().amax(-1, keepdim=True) / 127
        return ((up(x) / scale).round() * scale).to(x.dtype)

    def backward(ctx, g):
        return g

    def reference(x):
        z = up(x).detach()
        scale = z.abs().amax(-1, keepdim=True) / 127
        scale = torch.where(scale == 0, 1, scale)
        return ((z / scale).round() * scale).to(x.dtype) + (x - x.detach())

    return kernel("RowQuant", forward, backward), reference, (leaf(n, d),), {}


def int4_linear(bug, n=5, groups=3, out=7):
    def unpack(codes):
        return torch.stack([codes & 15, codes >> 4], -1).flatten(1).to(torch.int8) - 8

    def forward(ctx, x, codes, scales):
        if x.shape[1] != 2 * codes.shape[1] or x.shape[1] != 16 * scales.shape[1]:
            raise ValueError("expected two weights a byte and one scale for each 16 inputs")
        ctx.save_for_backward(x, codes, scales)
        q = unpack(codes).to(up(x).dtype)
        parts = (up(x[:, t]) @ q[:, t].T * scales[:, i] for i, t in enumerate(tiles(x.shape[1], 16)))
        return sum(parts).to(x.dtype)

    def backward(ctx, g):
        x, codes, scales = ctx.saved_tensors
        q = unpack(codes)
        d_scales = (up(g).T @ up(x) * q).unflatten(1, (-1, 16)).sum(-1)
        return up(g) @ (q * up(scales).repeat_interleave(16, 1)), None, d_scales

    def reference(x, codes, scales):
        q = torch.stack([codes % 16, codes // 16], -1).to(x.dtype) - 8
        return x @ (q.reshape(*scales.shape, 16) * scales[..., None]).flatten(1).T

    codes = torch.randint(256, (out, groups * 8), dtype=torch.uint8)
    args = leaf(n, groups * 16, dtype=torch.float16), codes, (torch.rand(out, groups) * 0.1 + 0.01).half()
    return kernel("Int4Linear", forward, backward), reference, args, {}


ENTRIES = [
    sound("fake_quant", fake_quant, "Clamps before adding the zero point; straight-through mask.", zero=100),
    faulty("fake_quant_affine", fake_quant, "zero", "The gradient mask ignores the zero point.", zero=10),
    faulty("int8_per_token", row_quant, "zero", "An all-zero row has a zero scale and gives NaN."),
    sound("int4_linear", int4_linear, "Scales each group after its product, in float32."),
]
