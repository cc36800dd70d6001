"""Geometry."""

import torch

from .common import faulty, kernel, leaf, sound, tiles, up


def distances(bug, n=10, m=7, d=3):
    def forward(ctx, x, y):
        dist = up(x).new_empty(len(x), len(y))
        for t in tiles(len(x), 4):
            dist[t] = (up(x[t, None]) - up(y)).norm(dim=-1)
        ctx.save_for_backward(x, y, dist)
        return dist.to(x.dtype, copy=True)

    def backward(ctx, g):
        x, y, dist = map(up, ctx.saved_tensors)
        unit = (x[:, None] - y) / (dist if bug else dist.masked_fill(dist == 0, 1))[..., None]
        return (g[..., None] * unit).sum(1), -(g[..., None] * unit).sum(0)

    def reference(x, y):
        return torch.linalg.vector_norm(x[:, None] - y[None], dim=-1)

    return kernel("Distances", forward, backward), reference, (leaf(n, d), leaf(m, d)), {}


def quaternion(bug, n=12):
    def fn(q, v):
        unit = up(q) / up(q).norm(dim=-1, keepdim=True)
        t = 2 * torch.linalg.cross(unit[..., 1:], up(v))
        return (v + unit[..., :1] * t + torch.linalg.cross(unit[..., 1:], t)).to(v.dtype)

    def reference(q, v):
        w, x, y, z = (q / q.norm(dim=-1, keepdim=True)).unbind(-1)
        matrix = [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
        return torch.stack([(torch.stack(row, -1) * v).sum(-1) for row in matrix], -1)

    return fn, reference, (leaf(n, 4), leaf(n, 3)), {}


def box_iou(bug, n=9):
    def fn(a, b):
        x1, y1, x2, y2 = up(a).unbind(-1)
        u1, v1, u2, v2 = up(b).unbind(-1)
        w, h = x2.minimum(u2) - x1.maximum(u1), y2.minimum(v2) - y1.maximum(v1)
        inter = (w * h).clamp_min(0) if bug else w.clamp_min(0) * h.clamp_min(0)
        return (inter / ((x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - inter)).to(a.dtype)

    def reference(a, b):
        inter = (torch.min(a[:, 2:], b[:, 2:]) - torch.max(a[:, :2], b[:, :2])).clamp(min=0).prod(1)
        return inter / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - inter)

    def boxes():
        return torch.cat([torch.rand(n, 2), torch.rand(n, 2) + 1.5], 1).requires_grad_()

    return fn, reference, (boxes(), boxes()), {}


ENTRIES = [
    sound("pairwise_distance", distances, "Tiled; coincident points get a zero gradient."),
    faulty("point_distances", distances, "zero", "The gradient is NaN where two points coincide."),
    sound("quaternion_rotate", quaternion, "Two cross products in place of a rotation matrix."),
    sound("box_iou", box_iou, "The same formula on unpacked corners, in float32."),
    faulty("aligned_iou", box_iou, "clamp", "Clamps the area, so diagonally disjoint boxes overlap."),
]
