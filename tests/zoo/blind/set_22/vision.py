"""Convolution, pooling and resampling."""

import torch
import torch.nn.functional as F

from .common import INF, fused, leaf, pair, positions


@pair("The weight gradient ignores dilation.", "Forward by shifted slices; backward by transposed products.")
def causal_conv(bug, n=12, d=4):
    def ref(x, w, dilation=1):
        return F.conv1d(F.pad(x, ((w.shape[1] - 1) * dilation, 0)), w[:, None], None, 1, 0, dilation, len(w))

    def fn(x, w, dilation=1):
        length, lags = x.shape[-1], range(w.shape[1] - 1, -1, -1)

        def delay(x, lag):
            return F.pad(x, (lag, 0))[..., :length]

        def forward(x, w):
            return sum(delay(x, lag * dilation) * w[:, i, None] for i, lag in enumerate(lags))

        def backward(g, _, x, w):
            dw = [(g * delay(x, lag * (1 if bug else dilation))).sum((0, 2)) for lag in lags]
            return forward(g.flip(-1), w).flip(-1), torch.stack(dw, 1)

        return fused(forward, backward, x, w)

    return fn, ref, (leaf(2, d, n), leaf(d, 3)), {}


@pair("Overlapping windows overwrite each other's gradients.", "Scatters gradients to saved argmax indices.")
def max_pool(bug, n=12, d=3):
    def ref(x, size=2, stride=2):
        return F.max_pool1d(x, size, stride)

    def fn(x, size=2, stride=2):
        index = x.detach().unfold(-1, size, stride).argmax(-1)
        index = index + positions(index, -1) * stride
        scatter = torch.scatter if bug else torch.scatter_add
        return fused(
            lambda x: x.gather(-1, index), lambda g, _, x: scatter(torch.zeros_like(x), -1, index, g), x
        )

    return fn, ref, (leaf(2, d, n),), {}


@pair("Pads with zero, so negative borders are lost.", "Separable dilation; ties may split the gradient.")
def dilate(bug, n=6, d=7):
    def ref(x, radius=1):
        return F.max_pool2d(x, 2 * radius + 1, 1, radius)

    def fn(x, radius=1):
        x = F.pad(x, (radius,) * 4, value=0 if bug else -INF)
        return x.unfold(-1, 2 * radius + 1, 1).amax(-1).unfold(-2, 2 * radius + 1, 1).amax(-1)

    return fn, ref, (torch.rand(2, n, d).requires_grad_(),), {}


@pair("Bin ends are floored, which is wrong unless the size divides.", "Pools by an averaging matrix.")
def adaptive_pool(bug, n=16, d=3):
    def ref(x, size=4):
        return F.adaptive_avg_pool1d(x, size)

    def fn(x, size=4):
        i, t, length = torch.arange(size, device=x.device)[:, None], positions(x, -1), x.shape[-1]
        inside = (t >= i * length // size) & (t < ((i + 1) * length + (0 if bug else size - 1)) // size)
        return x @ inside.to(x).T / inside.sum(1)

    return fn, ref, (leaf(2, d, n),), {}


@pair("Truncates instead of flooring coordinates left of the first sample.", "Gathers two neighbours.")
def linear_sample(bug, n=10, d=6):
    def ref(signal, at, shift=0.0):
        return (1 - ((at + shift)[..., None] - positions(signal, 0)).abs()).clamp(min=0) @ signal

    def fn(signal, at, shift=0.0):
        at = at + shift
        left = at.long() if bug else at.floor().long()
        a, b = (F.pad(signal, (1, 1))[(i + 1).clamp(0, len(signal) + 1)] for i in (left, left + 1))
        return a + (b - a) * (at - left)

    return fn, ref, (leaf(n), torch.rand(d) * (n - 1)), {}


@pair("Uses height for both axes' scale, which is wrong on non-square images.", "Integer source indices.")
def nearest_resize(bug, n=6, d=6):
    def ref(x, size=12):
        h, w = x.shape[-2:]
        return x[..., [i * h // size for i in range(size)], :][..., [i * w // size for i in range(size)]]

    def fn(x, size=12):
        (h, w), i = x.shape[-2:], torch.arange(size, device=x.device)
        columns = (i * (h if bug else w) // size).clamp(max=w - 1)
        return x.flatten(-2)[..., (i * h // size)[:, None] * w + columns]

    return fn, ref, (leaf(2, n, d),), {}


@pair("Returns a reused workspace, so the next call overwrites the result.", "Copies out of its workspace.")
def patchify(bug, n=4, d=3):
    pool = {}

    def ref(x, patch=2):
        return F.unfold(x, patch, stride=patch).mT

    def fn(x, patch=2):
        tiles = x.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
        if x.requires_grad:
            return tiles.flatten(3).flatten(1, 2).clone()
        key = (tiles.shape, x.dtype, x.device, torch.is_inference_mode_enabled())
        out = pool.setdefault(key, x.new_empty(tiles.shape)).copy_(tiles).flatten(3).flatten(1, 2)
        return out if bug else out.clone()

    return fn, ref, (torch.randn(2, 3, 2 * n, 2 * d),), {}
