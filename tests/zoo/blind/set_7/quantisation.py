"""Quantisation and quantised products."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, rows, sound, tiles, up, ups


class FakeQuant(Function):
    @staticmethod
    def forward(ctx, x, scale, low, high):
        code = (x / scale).round()
        ctx.save_for_backward((code >= low) & (code <= high))
        return code.clamp(low, high) * scale

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None, None, None


class UnmaskedFakeQuant(FakeQuant):
    @staticmethod
    def backward(ctx, g):
        return g, None, None, None


def fake_quant_reference(x, scale, low=-128, high=127):
    code = torch.round(x.detach() / scale)
    return code.clamp(low, high) * scale + torch.where(code == code.clamp(low, high), x - x.detach(), 0)


@sound("Saves a one-bit mask, and passes the gradient only where the code is in range.")
def fake_quant_masked(t=8, d=32):
    def fn(x, scale, low=-128, high=127):
        return FakeQuant.apply(x, scale, low, high)

    return fn, fake_quant_reference, (leaf(t, d), 0.25), {"low": -8, "high": 7}


@faulty("The straight-through gradient is not zeroed where the value saturates.")
def fake_quant_int8(t=8, d=32):
    def fn(x, scale, low=-128, high=127):
        return UnmaskedFakeQuant.apply(x, scale, low, high)

    return fn, fake_quant_reference, (leaf(t, d), 0.0625), {}


@faulty("An all-zero row, such as a padding token, has scale zero and becomes NaN.")
def per_token_quant(t=8, d=32):
    def fn(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return (x / scale).round() * scale

    def reference(x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return torch.round(x / torch.where(scale > 0, scale, 1)) * scale

    return fn, reference, (torch.randn(t, d),), {}


@faulty("The cast to int8 has no clamp, so values beyond the calibrated range wrap around.")
def kv_cache_quant(t=8, d=32):
    def fn(x, scale):
        return (x / scale).round().to(torch.int32).to(torch.int8)

    def reference(x, scale):
        return torch.clamp(torch.round(x / scale), -128, 127).to(torch.int8)

    return fn, reference, (torch.randn(t, d), 0.03125), {}


class Int4Linear(Function):
    @staticmethod
    def forward(ctx, x, packed, scale, sign_threshold):
        code = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8)
        code = torch.where(code >= sign_threshold, code - 16, code)
        ctx.save_for_backward(x, code, scale)
        return (up(x) @ code.to(up(x).dtype).T * scale).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, code, scale = ctx.saved_tensors
        x, g = ups(x, g)
        code = code.to(x.dtype)
        return (g * scale) @ code, None, rows(g * (x @ code.T)).sum(0), None


def int4_reference(x, packed, scale):
    nibbles = torch.stack([packed.long() % 16, packed.long() // 16], -1).flatten(1)
    return F.linear(x, ((nibbles + 8) % 16 - 8).to(x.dtype) * scale[:, None])


def int4_args(t, d, dtype):
    packed = torch.randint(256, (12, d), dtype=torch.uint8)
    return leaf(t, 2 * d, dtype=dtype), packed, (0.05 + 0.1 * torch.rand(12)).to(dtype)


@sound("Multiplies by the integer codes in float32 and applies the channel scale afterwards.")
def w4a16_linear(t=6, d=16):
    def fn(x, packed, scale):
        return Int4Linear.apply(x, packed, scale, 8)

    return fn, int4_reference, int4_args(t, d, torch.float16), {}


@faulty("Sign extension is off by one, so the nibble 8 decodes to +8 instead of -8.")
def int4_packed_linear(t=6, d=16):
    def fn(x, packed, scale):
        return Int4Linear.apply(x, packed, scale, 9)

    return fn, int4_reference, int4_args(t, d, torch.float32), {}


@sound("Accumulates exactly in integers and folds the zero point in through column sums.")
def int8_gemm_zero_point(t=7, d=40):
    def fn(a, b, zero_point, scale):
        total = sum(a[:, k].long() @ b[k].long() for k in tiles(len(b), 16))
        return ((total - zero_point * b.long().sum(0)) * up(scale)).to(scale.dtype)

    def reference(a, b, zero_point, scale):
        return ((a.double() - zero_point) @ (b.double() * scale.double())).to(scale.dtype)

    a, b = torch.randint(256, (t, d), dtype=torch.uint8), torch.randint(-128, 128, (d, 9), dtype=torch.int8)
    return fn, reference, (a, b, 120, 1e-3 * (0.5 + torch.rand(9))), {}


class BlockDequant(Function):
    @staticmethod
    def forward(ctx, code, absmax, book, block):
        require(len(absmax) == math.ceil(len(code) / block), "needs one scale for each block")
        ctx.save_for_backward(code, absmax, book)
        ctx.block = block
        return torch.cat([book[code[t].long()] * absmax[i] for i, t in enumerate(tiles(len(code), block))])

    @first_order
    def backward(ctx, g):
        code, absmax, book = ctx.saved_tensors
        dscale, dbook = torch.zeros_like(up(absmax)), torch.zeros_like(up(book))
        for i, t in enumerate(tiles(len(code), ctx.block)):
            dscale[i] = (up(g[t]) * book[code[t].long()]).sum()
            dbook.index_add_(0, code[t].long(), up(g[t]) * absmax[i])
        return None, dscale, dbook, None


@sound("Looks codes up block by block, including a short last block.")
def codebook_dequant(t=10, d=15):
    def reference(code, absmax, book, block):
        return book[code.long()] * absmax.repeat_interleave(block)[: len(code)]

    absmax = (0.5 + torch.rand(math.ceil(t * d / 32))).requires_grad_()
    args = torch.randint(16, (t * d,), dtype=torch.uint8), absmax, torch.linspace(-1, 1, 16), 32
    return BlockDequant.apply, reference, args, {}
