"""Geometry kernels."""

import torch
import torch.nn.functional as F
from torch.linalg import cross, vector_norm

from .common import fused, leaf, pair, require, widen


def dot(a, b):
    return (a * b).sum(-1, keepdim=True)


def quaternion_rotate(q, v):
    """Rotate v by the quaternion (w, x, y, z), which is normalised first."""
    q = q / vector_norm(q, dim=-1, keepdim=True)
    w, u = q[..., :1], q[..., 1:]
    return (w * w - dot(u, u)) * v + 2 * dot(u, v) * u + 2 * w * cross(u, v)


def rotate(w, u, v):
    t = 2 * cross(u, v)
    return v + w * t + cross(u, t)


def rotate_forward(q, v):
    require(q.shape[:-1] == v.shape[:-1], "expected one quaternion per vector")
    norm = vector_norm(q, dim=-1, keepdim=True)
    unit = q / norm
    return rotate(unit[..., :1], unit[..., 1:], v), unit, norm


def rotate_backward_unit(g, saved, q, v):
    unit = saved[1]
    w, u = unit[..., :1], unit[..., 1:]
    du = w * cross(v, g) + dot(u, v) * g + dot(g, u) * v - 2 * dot(g, v) * u
    dq = 2 * torch.cat([dot(g, cross(u, v)), du], -1)
    return dq - unit * dot(dq, unit), rotate(w, -u, g)


def rotate_backward(g, saved, q, v):
    dq, dv = rotate_backward_unit(g, saved, q, v)
    return dq / saved[2], dv


def distances(a, b):
    return vector_norm(a[:, None] - b, dim=-1)


def distances_forward(a, b):
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1], "expected two lists of points")
    return torch.cat([(tile[:, None] - b).square().sum(-1).sqrt() for tile in a.split(32)])


def distances_backward(g, saved, a, b):
    pull = (a[:, None] - b) / saved[0].masked_fill(saved[0] == 0, 1)[..., None] * g[..., None]
    return pull.sum(1), -pull.sum(0)


def distances_backward_softened(g, saved, a, b):
    pull = (a[:, None] - b) * (g * (saved[0].square() + 1e-8).rsqrt())[..., None]
    return pull.sum(1), -pull.sum(0)


def torque(arm, force):
    return cross(arm, force)


def cross_along(a, b, dim):
    require(a.shape == b.shape and a.shape[dim] == 3, "expected 3-vectors of one shape")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def torque_kernel(find_axis):
    def forward(arm, force):
        return cross_along(arm, force, find_axis(arm))

    def backward(g, _, arm, force):
        return cross_along(force, g, find_axis(arm)), cross_along(g, arm, find_axis(arm))

    return fused(forward, backward)


def angle(a, b):
    return torch.atan2(vector_norm(cross(a, b), dim=-1), (a * b).sum(-1))


def directions(a, b, dtype):
    require(a.shape[-1] == b.shape[-1] == 3, "expected 3-vectors")
    require((a != 0).any(-1).all() and (b != 0).any(-1).all(), "a zero vector has no direction")
    return [v / vector_norm(v, dim=-1, keepdim=True) for v in (widen(a, dtype), widen(b, dtype))]


def angle_kahan(a, b):
    u, v = directions(a, b, torch.float64)
    half = torch.atan2(vector_norm(u - v, dim=-1), vector_norm(u + v, dim=-1))
    return (2 * half).to(torch.result_type(a, b))


def angle_acos(a, b):
    u, v = directions(a, b, torch.float32)
    return (u * v).sum(-1).clamp(-1 + 1e-5, 1 - 1e-5).acos().to(a.dtype)


def minimum_image(delta, box):
    return delta - box * (delta / box).round()


def image_forward(delta, box):
    shifts = (delta / box).round()
    return torch.addcmul(delta, shifts, box, value=-1), shifts


def image_forward_one_shift(delta, box):
    shifts = (delta > box / 2).to(delta.dtype) - (delta < -box / 2).to(delta.dtype)
    return delta - shifts * box, shifts


def image_backward(g, saved, delta, box):
    return g.sum_to_size(delta.shape), -(widen(g) * saved[1]).sum_to_size(box.shape)


ENTRIES = [
    *pair(
        "quaternion_rotate",
        quaternion_rotate,
        lambda r: (leaf(F.normalize(r.normal(12, 4), dim=1)), r.normal(12, 3)),
        (fused(rotate_forward, rotate_backward, torch.float64), "The rotation uses two cross products."),
        (fused(rotate_forward, rotate_backward_unit), "The gradient is only right for unit quaternions."),
    ),
    *pair(
        "distances",
        distances,
        lambda r: (r.normal(10, 3), r.normal(14, 3)),
        (fused(distances_forward, distances_backward, torch.float64), "Distances are tiled over rows."),
        (fused(distances_forward, distances_backward_softened), "An epsilon damps forces at short range."),
    ),
    *pair(
        "torque",
        torque,
        lambda r: (r.normal(16, 3), r.normal(16, 3)),
        (torque_kernel(lambda x: -1), "The cross product rolls its components."),
        (torque_kernel(lambda x: x.shape.index(3)), "A batch of three is taken for the component axis."),
    ),
    *pair(
        "angle",
        angle,
        lambda r: (r.normal(12, 3), r.normal(12, 3)),
        (angle_kahan, "The angle between vectors uses Kahan's formula in float64."),
        (angle_acos, "A clamped arccosine gives nearly parallel vectors a wrong angle and no gradient."),
    ),
    *pair(
        "minimum_image",
        minimum_image,
        lambda r: (r.uniform(-9, 9, 20, 3), r.uniform(9, 11, 3)),
        (fused(image_forward, image_backward, None), "Periodic wrapping saves its image counts."),
        (fused(image_forward_one_shift, image_backward, None), "Displacements wrap by one box at most."),
    ),
]
