"""Geometry: rotations, distances, angles and areas."""

import math

import torch
import torch.nn.functional as F

from .core import custom, leaf, pair, require, wide


def rotate_ref(q, v):
    """Rotate by the quaternion (w, x, y, z), which need not have unit length."""
    q = q / q.norm(dim=-1, keepdim=True)
    t = 2 * torch.linalg.cross(q[..., 1:], v)
    return v + q[..., :1] * t + torch.linalg.cross(q[..., 1:], t)


@pair(
    rotate_ref,
    lambda r, n: (leaf(F.normalize(r.normal(n, 4), dim=1)), r.normal(n, 3)),
    "Quaternion rotation by the homogeneous formula, with a fused normalisation.",
    "The normalisation's backward omits the division by the length.",
)
def quaternion_rotate(faulty):
    def forward(q):
        length = q.norm(dim=-1, keepdim=True)
        unit = q / length
        return unit, unit, length

    def backward(g, unit, length):
        tangent = g - unit * (g * unit).sum(-1, keepdim=True)
        return tangent if faulty else tangent / length

    normalise = custom(forward, backward)

    def kernel(q, v):
        w, u = normalise(wide(q)).split([1, 3], -1)
        along = u * (u * v).sum(-1, keepdim=True)
        turned = w * torch.linalg.cross(u, wide(v))
        return ((w * w - (u * u).sum(-1, keepdim=True)) * v + 2 * (along + turned)).to(v.dtype)

    return kernel


@pair(
    lambda a, b: (a[:, None] - b).norm(dim=-1),
    lambda r, n: (r.normal(n, 3), r.normal(5, 3)),
    "Pairwise distances in row tiles, with a zero subgradient at coincident points.",
    "An epsilon of 1e-8 under the root inflates distances near 1e-4 and below.",
)
def distances(faulty):
    def forward(a, b):
        squared = torch.cat([(tile[:, None] - b).square().sum(-1) for tile in wide(a).split(16)])
        d = (squared + 1e-8 if faulty else squared).sqrt()
        return d.to(a.dtype, copy=True), a, b, d[..., None]

    def backward(g, a, b, d):
        pull = g[..., None] * torch.where(d > 0, (wide(a)[:, None] - b) / d, 0)
        return pull.sum(1), -pull.sum(0)

    return custom(forward, backward)


def normals_ref(a, b, c):
    return torch.linalg.cross(b - a, c - a)


@pair(
    normals_ref,
    lambda r, n: tuple(r.normal(n, 3) for _ in range(3)),
    "Unnormalised triangle normals by rolled products.",
    "The cross product takes the first axis of size three, which is wrong for three triangles.",
)
def face_normals(faulty):
    def cross(u, v):
        require(u.shape[-1] == 3, "points must be three-dimensional")
        dim = u.shape.index(3) if faulty else -1
        return u.roll(-1, dim) * v.roll(1, dim) - u.roll(1, dim) * v.roll(-1, dim)

    def forward(a, b, c):
        u, v = torch.broadcast_tensors(wide(b) - a, wide(c) - a)
        return cross(u, v).to(a.dtype), u, v

    def backward(g, u, v):
        db, dc = cross(v, g), cross(g, u)
        return -db - dc, db, dc

    return custom(forward, backward)


@pair(
    lambda y, x: torch.atan2(y, x),
    lambda r, n: (r.normal(n, 3), r.uniform(0.2, 2, n, 3)),
    "Azimuth as the argument of a complex number, with a scaled backward.",
    "The quadrant fix multiplies by sign(y), so points on the negative x axis get angle zero.",
)
def azimuth(faulty):
    def forward(y, x):
        if faulty:
            return torch.atan(y / x) + math.pi * (y.sign() * (x < 0)), y, x
        return torch.complex(wide(x), wide(y)).angle().to(x.dtype), y, x

    def backward(g, y, x):
        radius = torch.hypot(wide(x), wide(y))
        radius = torch.where(radius == 0, 1, radius)
        return g * (x / radius) / radius, -g * (y / radius) / radius

    return custom(forward, backward)


def area_ref(points):
    x, y = points.unbind(-1)
    return (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1).abs() / 2


def polygon(r, n):
    t = torch.arange(n + 2) * 2 * math.pi / (n + 2)
    return (leaf(torch.stack([t.cos(), t.sin()], -1) * r.uniform(1, 2, 2, n + 2, 1)),)


@pair(
    area_ref,
    polygon,
    "Polygon area by central differences about the first vertex.",
    "The backward omits the orientation, so clockwise polygons get negated gradients.",
)
def polygon_area(faulty):
    def forward(points):
        x, y = (wide(points) - points[..., :1, :]).unbind(-1)
        dx, dy = y.roll(-1, -1) - y.roll(1, -1), x.roll(1, -1) - x.roll(-1, -1)
        signed = (x * dx).sum(-1) / 2
        return signed.abs().to(points.dtype), torch.stack([dx, dy], -1) / 2, signed.sign()

    return custom(forward, lambda g, slope, sign: (g if faulty else g * sign)[..., None, None] * slope)
