"""Convolutions and pooling."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, sound, tiles, up, ups


def causal_reference(x, w):
    return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w))


class CausalConv(Function):
    @staticmethod
    def forward(ctx, x, w):
        require(2 <= w.shape[1] <= 4, "only widths 2 to 4 are supported")
        ctx.save_for_backward(x, w)
        padded = F.pad(up(x), (w.shape[1] - 1, 0))
        return sum(padded[..., j : j + x.shape[2]] * w[:, j, None] for j in range(w.shape[1])).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, w, g = ups(*ctx.saved_tensors, g)
        k = w.shape[1]
        dx = (F.pad(g, (0, k - 1)).unfold(2, k, 1) * w.flip(1)[:, None]).sum(-1)
        return dx, (F.pad(x, (k - 1, 0)).unfold(2, k, 1) * g[..., None]).sum((0, 2))


class TiledCausalConv(CausalConv):
    @first_order
    def backward(ctx, g):
        x, w, g = ups(*ctx.saved_tensors, g)
        k, dx = w.shape[1], torch.empty_like(x)
        for t in tiles(x.shape[2], 64):
            dx[..., t] = (F.pad(g[..., t], (0, k - 1)).unfold(2, k, 1) * w.flip(1)[:, None]).sum(-1)
        return dx, (F.pad(x, (k - 1, 0)).unfold(2, k, 1) * g[..., None]).sum((0, 2))


@sound("Sums shifted copies in float32, and rejects widths that it has no kernel for.")
def causal_depthwise_conv(t=18, d=6):
    args = leaf(2, d, t, dtype=torch.bfloat16), leaf(d, 4, dtype=torch.bfloat16)
    return CausalConv.apply, causal_reference, args, {}


@faulty("The input gradient loads no halo from the next tile, so it is wrong beyond 64 steps.")
def short_conv(t=32, d=6):
    return TiledCausalConv.apply, causal_reference, (leaf(2, d, t), leaf(d, 4)), {}


@faulty("The FFT size covers 2 * length only, so a filter longer than the signal wraps around.")
def fft_long_conv(t=32, d=4):
    def fn(x, h):
        n = 2 * x.shape[-1]
        spectrum = torch.fft.rfft(up(x), n) * torch.fft.rfft(up(h), n)
        return torch.fft.irfft(spectrum, n)[..., : x.shape[-1]].to(x.dtype)

    return fn, lambda x, h: causal_reference(x, h.flip(1)), (leaf(2, d, t), leaf(d, 32, scale=0.2)), {}


class MaxPool(Function):
    @staticmethod
    def forward(ctx, x, size, stride):
        out, back = x.unfold(-1, size, stride).flip(-1).max(-1)
        ctx.save_for_backward(size - 1 - back + stride * torch.arange(out.shape[-1]))
        ctx.shape = x.shape
        return out

    @first_order
    def backward(ctx, g):
        return up(g).new_zeros(ctx.shape).scatter_add_(-1, ctx.saved_tensors[0], up(g)), None, None


class StorePool(MaxPool):
    @first_order
    def backward(ctx, g):
        return g.new_zeros(ctx.shape).scatter_(-1, ctx.saved_tensors[0], g), None, None


def pool_reference(x, size, stride):
    return F.max_pool1d(x, size, stride)


@sound("A tie sends the gradient to the last maximum instead of the first: another valid subgradient.")
def max_pool_argmax(t=21, d=4):
    return MaxPool.apply, pool_reference, (leaf(2, d, t), 3, 2), {}


@faulty("The backward stores instead of adding, which loses gradient when windows overlap.")
def max_pool_scatter(t=24, d=4):
    return StorePool.apply, pool_reference, (leaf(2, d, t), 2, 2), {}


@faulty(
    "Window ends are rounded down, not up, which is wrong when the output size does not divide the input."
)
def adaptive_avg_pool(t=24, d=4):
    def fn(x, size):
        n = x.shape[-1]
        bounds = [(i * n // size, max((i + 1) * n // size, i * n // size + 1)) for i in range(size)]
        return torch.stack([up(x[..., a:b]).mean(-1) for a, b in bounds], -1).to(x.dtype)

    return fn, lambda x, size: F.adaptive_avg_pool1d(x, size), (leaf(2, d, t), 6), {}


class Im2col(Function):
    @staticmethod
    def forward(ctx, x, w, stride, padding, dilation):
        ctx.save_for_backward(x, w)
        ctx.window = w.shape[2:], dilation, padding, stride
        height = (x.shape[2] + 2 * padding - dilation * (w.shape[2] - 1) - 1) // stride + 1
        out = up(w).flatten(1) @ F.unfold(up(x), *ctx.window)
        return out.unflatten(2, (height, -1)).to(x.dtype, copy=True)

    @first_order
    def backward(ctx, g):
        x, w, g = ups(*ctx.saved_tensors, g.flatten(2))
        dw = (g @ F.unfold(x, *ctx.window).mT).sum(0).reshape(w.shape)
        return F.fold(w.flatten(1).T @ g, x.shape[2:], *ctx.window), dw, None, None, None


@sound("A matrix product over unfolded patches, which the backward recomputes.")
def conv2d_im2col(t=9, d=8):
    def fn(x, w, stride=1, padding=0, dilation=1):
        return Im2col.apply(x, w, stride, padding, dilation)

    def reference(x, w, stride=1, padding=0, dilation=1):
        return F.conv2d(x, w, None, stride, padding, dilation)

    return fn, reference, (leaf(2, 3, t, d), leaf(4, 3, 3, 3)), {"stride": 2, "padding": 1}


@sound("Winograd F(2, 3), with an odd tail padded and cropped; rejects other filter widths.")
def winograd_conv1d(t=17, d=4):
    def fn(x, w):
        require(w.shape[2] == 3, "only width 3 is supported")
        d0, d1, d2, d3 = F.pad(up(x), (1, 1 + x.shape[2] % 2)).unfold(2, 4, 2).unbind(-1)
        g0, g1, g2 = up(w).unbind(-1)
        m1, m2 = (g0 + g1 + g2) / 2 @ (d1 + d2), (g0 - g1 + g2) / 2 @ (d2 - d1)
        out = torch.stack([g0 @ (d0 - d2) + m1 + m2, m1 - m2 - g2 @ (d1 - d3)], -1)
        return out.flatten(2)[..., : x.shape[2]].to(x.dtype)

    return fn, lambda x, w: F.conv1d(x, w, padding=1), (leaf(2, d, t), leaf(5, d, 3)), {}
