"""Fake quantisation and products with quantised weights."""

import torch

from .common import Kernel, faulty, leaf, require, sound, tiles, up


class FakeQuant(Kernel):
    def forward(ctx, x, scale, zero_point):
        q = (up(x) / scale).round() + zero_point
        ctx.save_for_backward((q >= 0) & (q <= 255))
        return ((q.clamp(0, 255) - zero_point) * scale).to(x.dtype)

    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None, None


def plain_fake_quant(x, scale, zero_point):
    level = torch.round(up(x.detach()) / scale)
    clipped = level.clamp(-zero_point, 255 - zero_point)
    return (clipped * scale).to(x.dtype) + (x - x.detach()) * (level == clipped)


@sound("A straight-through estimator that saves only the mask of unclipped elements.")
def affine_fake_quant(n=12, d=20):
    return FakeQuant.apply, plain_fake_quant, (leaf(n, d), 1 / 64, 120), {}


class UnclippedFakeQuant(FakeQuant):
    def forward(ctx, x, scale, zero_point):
        q = ((up(x) / scale).round() + zero_point).clamp(0, 255)
        ctx.save_for_backward((q >= 0) & (q <= 255))
        return ((q - zero_point) * scale).to(x.dtype)


@faulty("Takes the gradient mask after clamping, so saturated elements still get a gradient.")
def activation_fake_quant(n=12, d=20):
    return UnclippedFakeQuant.apply, plain_fake_quant, (leaf(n, d), 0.0625, 128), {}


@faulty("An all-zero row, such as padding, has scale 0 and turns into NaN.")
def per_token_quant(n=8, d=32):
    def fn(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round().clamp(-127, 127) * scale

    def reference(x):
        peak = x.abs().max(-1, keepdim=True).values
        scale = torch.where(peak > 0, peak / 127, 1)
        return torch.round(x / scale) * scale

    return fn, reference, (torch.randn(n, d),), {}


class Int8Linear(Kernel):
    def forward(ctx, x, q, scale):
        ctx.save_for_backward(x, q, scale)
        return (up(x) @ q.to(up(x).dtype).T * scale).to(x.dtype)

    def backward(ctx, g):
        x, q, scale = ctx.saved_tensors
        g = up(g)
        w = q.to(g.dtype)
        return (g * scale) @ w, None, (g * (up(x) @ w.T)).reshape(-1, len(q)).sum(0)


@sound("Applies the per-channel scale after the product instead of to the weights.")
def int8_weight_linear(n=6, d=32):
    q, scale = torch.randint(-128, 128, (12, d), dtype=torch.int8), torch.rand(12) * 0.01 + 0.001
    return Int8Linear.apply, lambda x, q, s: x @ (q * s[:, None]).T, (leaf(n, d), q, scale), {}


@sound("Multiplies the low and high nibbles by the even and odd inputs without interleaving them.")
def int4_packed_linear(n=5, d=16):
    def fn(x, packed, scale):
        require(x.shape[-1] == 2 * packed.shape[1], "expected two weights a byte")
        z = up(x)
        low, high = (packed & 15).to(z.dtype) - 8, (packed >> 4).to(z.dtype) - 8
        return ((z[..., ::2] @ low.T + z[..., 1::2] @ high.T) * scale).to(x.dtype)

    def reference(x, packed, scale):
        levels = torch.stack([packed % 16, packed // 16], -1).flatten(1).to(x.dtype) - 8
        return x @ (levels * scale[:, None]).T

    packed, scale = torch.randint(256, (10, d), dtype=torch.uint8), (torch.rand(10) * 0.1 + 0.01).half()
    return fn, reference, (leaf(n, 2 * d, dtype=torch.float16), packed, scale), {}


@faulty("Loads one scale for each tile of 32 inputs, which is wrong for groups smaller than a tile.")
def groupwise_dequant_linear(n=4, d=64):
    def fn(x, q, scale):
        group = q.shape[1] // scale.shape[1]
        return sum(x[:, t] @ (q[:, t] * scale[:, t.start // group, None]).T for t in tiles(q.shape[1], 32))

    def reference(x, q, scale):
        return x @ (q * scale.repeat_interleave(q.shape[1] // scale.shape[1], 1)).T

    q = torch.randint(-8, 8, (10, d), dtype=torch.int8)
    return fn, reference, (leaf(n, d), q, torch.rand(10, d // 32) * 0.1), {}
