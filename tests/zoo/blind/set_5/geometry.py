"""Distances, rotations and boxes."""

import torch

from .common import Kernel, faulty, leaf, require, rowsum, sound, tiles, up


class Distance(Kernel):
    def forward(ctx, a, b):
        parts = [(up(a[t, None]) - b).square().sum(-1).sqrt() for t in tiles(len(a), 8)]
        out = torch.cat(parts)
        ctx.save_for_backward(a, b, out)
        return out.to(a.dtype, copy=True)

    def backward(ctx, g):
        a, b, out = map(up, ctx.saved_tensors)
        pull = (a[:, None] - b) * (g / out).where(out > 0, 0)[..., None]
        return pull.sum(1), -pull.sum(0)


def plain_distance(a, b):
    return torch.linalg.vector_norm(a[:, None] - b, dim=-1)


@sound("Takes differences directly, with a zero gradient where two points coincide.")
def tiled_cdist(n=14, d=3):
    return Distance.apply, plain_distance, (leaf(n, d), leaf(9, d)), {}


class NeighbourDistance(Distance):
    def backward(ctx, g):
        a, b, out = map(up, ctx.saved_tensors)
        pull = (a[:, None] - b) * (g / out)[..., None]
        return pull.sum(1), -pull.sum(0)


@faulty("The gradient is NaN where two points coincide, as in any cloud's distances to itself.")
def point_distances(n=12, d=3):
    return NeighbourDistance.apply, plain_distance, (leaf(n, d), leaf(n, d)), {}


@sound("Rotates by two cross products instead of by the rotation matrix.")
def quaternion_rotate(n=16, d=3):
    def fn(q, v):
        unit = up(q) / rowsum(up(q).square()).sqrt()
        t = 2 * torch.linalg.cross(unit[:, 1:], up(v))
        return (v + unit[:, :1] * t + torch.linalg.cross(unit[:, 1:], t)).to(v.dtype)

    def reference(q, v):
        w, x, y, z = (q / q.norm(dim=-1, keepdim=True)).unbind(-1)
        matrix = [
            1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w),
            2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w),
            2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y),
        ]
        return (torch.stack(matrix, -1).view(-1, 3, 3) @ v[..., None])[..., 0]

    return fn, reference, (leaf(n, 4), leaf(n, 3)), {}


@sound("Searches without a graph and differentiates only each point's nearest pair.")
def nearest_squared_distance(n=20, d=3):
    def fn(a, b):
        require(len(b) > 0, "the target cloud is empty")
        with torch.no_grad():
            index = torch.cat([(up(a[t, None]) - b).square().sum(-1).argmin(1) for t in tiles(len(a), 8)])
        return (up(a) - up(b)[index]).square().sum(-1).to(a.dtype)

    return fn, lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1).values, (leaf(n, d), leaf(15, d)), {}


@faulty("Clamps the overlap's area and not its sides, so boxes apart on both axes overlap.")
def paired_box_iou(n=10):
    def area(box):
        return (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])

    def fn(a, b):
        sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
        overlap = (sides[:, 0] * sides[:, 1]).clamp_min(0)
        return overlap / (area(a) + area(b) - overlap)

    def reference(a, b):
        width = (a[:, 2].minimum(b[:, 2]) - a[:, 0].maximum(b[:, 0])).relu()
        height = (a[:, 3].minimum(b[:, 3]) - a[:, 1].maximum(b[:, 1])).relu()
        return width * height / (area(a) + area(b) - width * height)

    corner = torch.rand(n, 2) * 10
    truth = torch.cat([corner, corner + 3 + torch.rand(n, 2)], 1)
    return fn, reference, ((truth + 0.3 * torch.randn(n, 4)).requires_grad_(), truth), {}
