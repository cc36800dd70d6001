"""Geometry and signal processing."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, sound, tiles, up


class Distance(Function):
    @staticmethod
    def forward(ctx, a, b):
        out = torch.cat([(a[t, None] - b).square().sum(-1).sqrt() for t in tiles(len(a), 8)])
        ctx.save_for_backward(a, b, out)
        return out

    @first_order
    def backward(ctx, g):
        a, b, out = ctx.saved_tensors
        pull = (a[:, None] - b) * (g / out)[..., None]
        return pull.sum(1), -pull.sum(0)


@faulty("Coincident points, as in a cloud's distances to itself, give NaN gradients instead of zero.")
def pairwise_distance(t=12, d=3):
    return Distance.apply, lambda a, b: (a[:, None] - b).norm(dim=-1), (leaf(t, d), leaf(10, d)), {}


class PowerSpectrum(Function):
    @staticmethod
    def forward(ctx, x):
        z = torch.fft.rfft(up(x))
        ctx.save_for_backward(z)
        ctx.n = x.shape[-1]
        return (z.real.square() + z.imag.square()).to(x.dtype)

    @first_order
    def backward(ctx, g):
        z = ctx.saved_tensors[0] * g
        z[..., 0] *= 2
        z[..., -1] *= 2
        return torch.fft.irfft(z, ctx.n) * ctx.n


@faulty("The backward treats the last bin as the Nyquist bin, which an odd length does not have.")
def power_spectrum(t=32, d=4):
    return PowerSpectrum.apply, lambda x: torch.fft.rfft(x).abs().square(), (leaf(d, t),), {}


@faulty("Clamps the overlap's area instead of its sides, so boxes apart on both axes seem to overlap.")
def aligned_box_iou(t=12):
    def fn(a, b):
        sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
        overlap = (sides[:, 0] * sides[:, 1]).clamp_min(0)
        return overlap / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - overlap)

    def reference(a, b):
        (ax, ay, ar, at), (bx, by, br, bt) = a.T, b.T
        overlap = F.relu(ar.minimum(br) - ax.maximum(bx)) * F.relu(at.minimum(bt) - ay.maximum(by))
        return overlap / ((ar - ax) * (at - ay) + (br - bx) * (bt - by) - overlap)

    corner = 10 * torch.rand(t, 2)
    truth = torch.cat([corner, corner + 2 + torch.rand(t, 2)], 1)
    return fn, reference, ((truth + 0.2 * torch.randn(t, 4)).requires_grad_(), truth), {}


@sound("Rotates with two cross products instead of a matrix; both sides normalise the quaternion.")
def quaternion_rotate(t=14, d=2):
    def fn(q, v):
        unit = F.normalize(up(q), dim=-1)
        twice = 2 * torch.linalg.cross(unit[..., 1:], up(v))
        return (v + unit[..., :1] * twice + torch.linalg.cross(unit[..., 1:], twice)).to(v.dtype)

    def reference(q, v):
        w, x, y, z = F.normalize(q, dim=-1).unbind(-1)
        matrix = [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
        return torch.stack([(torch.stack(row, -1) * v).sum(-1) for row in matrix], -1)

    return fn, reference, (leaf(d, t, 4), leaf(d, t, 3)), {}


class OverlapAdd(Function):
    @staticmethod
    def forward(ctx, frames, window, hop):
        ctx.save_for_backward(frames, window)
        ctx.hop = hop
        batch, count, size = frames.shape
        out = up(frames).new_zeros(batch, (count - 1) * hop + size)
        for i in range(count):
            out[:, i * hop : i * hop + size] += up(frames[:, i]) * window
        return out.to(frames.dtype)

    @first_order
    def backward(ctx, g):
        frames, window = ctx.saved_tensors
        g = up(g).unfold(1, frames.shape[2], ctx.hop)
        return g * window, (g * frames).sum((0, 1)), None


@sound("Adds windowed frames one at a time; the backward is a strided view of the gradient.")
def overlap_add(t=7, d=16):
    def reference(frames, window, hop):
        _, count, size = frames.shape
        length = (count - 1) * hop + size
        return F.fold((frames * window).mT, (1, length), (1, size), stride=(1, hop)).flatten(1)

    return OverlapAdd.apply, reference, (leaf(2, t, d), torch.hann_window(d), 4), {}


class NearestSquared(Function):
    @staticmethod
    def forward(ctx, a, b):
        best, index = up(a).new_full((len(a),), math.inf), torch.zeros(len(a), dtype=torch.long)
        for t in tiles(len(b), 8):
            value, local = (up(a)[:, None] - b[t]).square().sum(-1).min(1)
            index, best = torch.where(value <= best, local + t.start, index), torch.minimum(value, best)
        ctx.save_for_backward(a, b, index)
        return best.to(a.dtype)

    @first_order
    def backward(ctx, g):
        a, b, index = ctx.saved_tensors
        da = 2 * (up(a) - b[index]) * g[:, None]
        return da, torch.zeros_like(up(b)).index_add_(0, index, -da)


@sound("A running minimum over tiles; at a tie it picks one nearest neighbour, a valid subgradient.")
def chamfer_nearest(t=15, d=3):
    def reference(a, b):
        return (a[:, None] - b).square().sum(-1).min(1).values

    return NearestSquared.apply, reference, (leaf(t, d), leaf(t + 6, d)), {}
