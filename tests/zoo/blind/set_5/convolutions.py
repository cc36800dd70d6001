"""Convolutions, pooling and resampling."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, sound, up


class CausalConv(Kernel):
    def forward(ctx, x, w):
        require(2 <= w.shape[1] <= 4, "only widths 2 to 4 are supported")
        ctx.save_for_backward(x, w)
        padded, n = F.pad(up(x), (w.shape[1] - 1, 0)), x.shape[-1]
        return sum(padded[..., j : j + n] * w[:, j, None] for j in range(w.shape[1])).to(x.dtype)

    def backward(ctx, g):
        x, w = map(up, ctx.saved_tensors)
        k, n = w.shape[1], x.shape[-1]
        left, right = F.pad(x, (k - 1, 0)), F.pad(up(g), (0, k - 1))
        dx = sum(right[..., j : j + n] * w[:, k - 1 - j, None] for j in range(k))
        return dx, torch.stack([(left[..., j : j + n] * g).sum((0, 2)) for j in range(k)], 1)


def plain_causal(x, w):
    return F.conv1d(x, w[:, None], padding=w.shape[1] - 1, groups=len(w))[..., : x.shape[-1]]


@sound("A depthwise convolution as shifted products; it refuses unsupported widths.")
def causal_conv1d(n=18, d=6):
    return CausalConv.apply, plain_causal, (leaf(2, d, n), leaf(d, 4)), {}


class Im2Col(Kernel):
    def forward(ctx, x, w, stride, padding, dilation):
        ctx.save_for_backward(x, w)
        ctx.window = w.shape[2:], dilation, padding, stride
        height = (x.shape[2] + 2 * padding - dilation * (w.shape[2] - 1) - 1) // stride + 1
        out = up(w).flatten(1) @ F.unfold(up(x), *ctx.window)
        return out.unflatten(2, (height, -1)).to(x.dtype, copy=True)

    def backward(ctx, g):
        x, w = map(up, ctx.saved_tensors)
        g = up(g).flatten(2)
        dx = F.fold(w.flatten(1).T @ g, x.shape[2:], *ctx.window)
        return dx, (g @ F.unfold(x, *ctx.window).mT).sum(0).reshape(w.shape), None, None, None


@sound("A product with unfolded patches, which the backward recomputes.")
def im2col_conv2d(n=7, d=9):
    def reference(x, w, stride, padding, dilation):
        return F.conv2d(x, w, None, stride, padding, dilation)

    return Im2Col.apply, reference, (leaf(2, 3, n, d), leaf(4, 3, 3, 3), 2, 1, 1), {}


@sound("Winograd F(2, 3): the same convolution with fewer products.")
def winograd_conv1d(n=17, d=4):
    def fn(x, w):
        require(w.shape[-1] == 3, "only width 3 is supported")
        length = x.shape[-1]
        a, b, c, e = F.pad(up(x), (1, 1 + length % 2)).unfold(-1, 4, 2).unbind(-1)
        p, q, r = up(w).unbind(-1)
        first, last = p @ (a - c), r @ (b - e)
        plus, minus = (p + q + r) / 2 @ (b + c), (p - q + r) / 2 @ (c - b)
        out = torch.stack([first + plus + minus, plus - minus - last], -1)
        return out.flatten(-2)[..., :length].to(x.dtype)

    return fn, lambda x, w: F.conv1d(x, w, padding=1), (leaf(2, d, n), leaf(5, d, 3)), {}


class MaxPool(Kernel):
    def forward(ctx, x, size):
        out, index = x.unfold(-1, size, size).flip(-1).max(-1)
        ctx.save_for_backward(size - 1 - index + size * torch.arange(out.shape[-1]))
        ctx.shape = x.shape
        return out

    def backward(ctx, g):
        return g.new_zeros(ctx.shape).scatter_(-1, ctx.saved_tensors[0], g), None


@sound("Sends the gradient to the last of tied maxima, which is as valid as the first.")
def last_wins_max_pool(n=25, d=4):
    def fn(x, size):
        require(size <= x.shape[-1], "the window is longer than the input")
        return MaxPool.apply(x, size)

    return fn, lambda x, size: F.max_pool1d(x, size), (leaf(2, d, n), 3), {}


class MaskMaxPool(Kernel):
    def forward(ctx, x):
        out = x.amax((2, 3))
        ctx.save_for_backward(x == out[..., None, None])
        return out

    def backward(ctx, g):
        return g[..., None, None] * ctx.saved_tensors[0]


@faulty("Gives every tied maximum the whole gradient, which is no subgradient.")
def global_max_pool(n=6, d=6):
    return MaskMaxPool.apply, lambda x: F.adaptive_max_pool2d(x, 1).flatten(1), (leaf(2, 4, n, d),), {}


@faulty("Rounds each window's end down instead of up, which matters when the sizes do not divide.")
def adaptive_avg_pool(n=24, d=4):
    def fn(x, size):
        length = x.shape[-1]
        windows = [x[..., i * length // size : (i + 1) * length // size] for i in range(size)]
        return torch.stack([window.mean(-1) for window in windows], -1)

    return fn, lambda x, size: F.adaptive_avg_pool1d(x, size), (leaf(2, d, n), 6), {}


class Upsample(Kernel):
    def forward(ctx, x):
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3)

    def backward(ctx, g):
        n, c, h, w = g.shape
        return g.reshape(n, c, w // 2, 2, h // 2, 2).sum((3, 5)).reshape(n, c, h // 2, w // 2)


@faulty("The backward swaps height and width, which shows only on images that are not square.")
def nearest_upsample(n=6, d=6):
    return Upsample.apply, lambda x: F.interpolate(x, scale_factor=2), (leaf(2, 3, n, d),), {}


@faulty("Masks each tap by the previous token only, so wider taps leak across packed sequences.")
def packed_causal_conv(n=16, d=4):
    def fn(x, w, seq_idx):
        same = F.pad(seq_idx[1:] == seq_idx[:-1], (1, 0))
        out = x * w[:, -1, None]
        for lag in range(1, w.shape[1]):
            out = out + F.pad(x, (lag, 0))[..., : x.shape[-1]] * w[:, -1 - lag, None] * same
        return out

    def reference(x, w, seq_idx):
        lengths = seq_idx.unique_consecutive(return_counts=True)[1].tolist()
        return torch.cat([plain_causal(part, w) for part in x.split(lengths, -1)], -1)

    return fn, reference, (leaf(1, d, n), leaf(d, 4), (torch.arange(n) >= 9).long()), {}
