"""Convolutions and pooling."""

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, sound, up


def causal_conv(bug, c=5, n=18, width=4, dilation=1):
    def forward(ctx, x, w, dilation):
        z = F.pad(up(x), ((w.shape[1] - 1) * dilation, 0))
        ctx.save_for_backward(z, w)
        ctx.dilation = dilation
        taps = (z.narrow(2, j * dilation, x.shape[2]) * w[:, j, None] for j in range(w.shape[1]))
        return sum(taps).to(x.dtype)

    def backward(ctx, g):
        z, w = ctx.saved_tensors
        dz, dw, n = torch.zeros_like(z), torch.zeros_like(up(w)), g.shape[2]
        for j in range(w.shape[1]):
            dz.narrow(2, j * ctx.dilation, n).add_(up(g) * w[:, j, None])
            dw[:, j] = (g * z.narrow(2, j if bug else j * ctx.dilation, n)).sum((0, 2))
        return dz[..., z.shape[2] - n :], dw, None

    apply = kernel("CausalConv1d", forward, backward)

    def fn(x, w, dilation=1):
        return apply(x, w, dilation)

    def reference(x, w, dilation=1):
        pad = (w.shape[1] - 1) * dilation
        return F.conv1d(x, w[:, None], padding=pad, dilation=dilation, groups=len(w))[..., : x.shape[2]]

    return fn, reference, (leaf(2, c, n), leaf(c, width)), {"dilation": dilation}


def adaptive_pool(bug, c=3, n=24, size=6):
    def forward(ctx, x, size):
        n = x.shape[-1]
        ends = [(i + 1) * n // size if bug else -(-(i + 1) * n // size) for i in range(size)]
        ctx.bins, ctx.shape = [slice(i * n // size, end) for i, end in enumerate(ends)], x.shape
        return torch.stack([up(x)[..., t].mean(-1) for t in ctx.bins], -1).to(x.dtype)

    def backward(ctx, g):
        dx = up(g).new_zeros(ctx.shape)
        for i, t in enumerate(ctx.bins):
            dx[..., t] += up(g)[..., i, None] / (t.stop - t.start)
        return dx, None

    def reference(x, size):
        return F.adaptive_avg_pool1d(x, size)

    return kernel("AdaptiveAvgPool", forward, backward), reference, (leaf(2, c, n), size), {}


def max_pool(bug, h=8, w=10, size=2, stride=2):
    def forward(ctx, x, size, stride):
        top, at = x.unfold(2, size, stride).unfold(3, size, stride).flatten(-2).max(-1)
        row = torch.arange(top.shape[2])[:, None] * stride + at // size
        col = torch.arange(top.shape[3]) * stride + at % size
        ctx.save_for_backward((row * x.shape[3] + col).flatten(2))
        ctx.shape = x.shape
        return top

    def backward(ctx, g):
        dx = up(g).new_zeros(ctx.shape).flatten(2)
        store = dx.scatter if bug else dx.scatter_add
        return store(2, ctx.saved_tensors[0], up(g).flatten(2)).view(ctx.shape), None, None

    def reference(x, size, stride):
        return F.max_pool2d(x, size, stride)

    return kernel("MaxPool2d", forward, backward), reference, (leaf(2, 3, h, w), size, stride), {}


ENTRIES = [
    sound("causal_conv1d", causal_conv, "Shifted multiply-adds in float32.", dilation=2),
    faulty("depthwise_conv1d", causal_conv, "dilation", "The weight gradient ignores dilation.", dilation=2),
    sound("adaptive_avg_pool", adaptive_pool, "Bins use floor and ceiling, and may overlap.", n=20),
    faulty("adaptive_pool_bins", adaptive_pool, "floor", "Bin ends round down when sizes do not divide."),
    sound("max_pool", max_pool, "Accumulates gradients at the saved winners.", size=3),
    faulty("max_pool_store", max_pool, "overlap", "Overlapping windows overwrite each other's gradients."),
]
