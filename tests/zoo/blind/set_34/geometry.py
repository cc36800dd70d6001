"""Rotations, point clouds and rendering."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param, positive


class QuaternionProduct(torch.autograd.Function):
    @staticmethod
    def product(p, q):
        pw, pv, qw, qv = p[..., :1], p[..., 1:], q[..., :1], q[..., 1:]
        return torch.cat(
            [pw * qw - (pv * qv).sum(-1, keepdim=True), pw * qv + qw * pv + pv.cross(qv, -1)], -1
        )

    @staticmethod
    def forward(ctx, p, q):
        ctx.save_for_backward(p, q)
        return QuaternionProduct.product(p, q)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        p, q = ctx.saved_tensors
        conjugate = grad.new_tensor([1, -1, -1, -1])
        return QuaternionProduct.product(grad, q * conjugate), QuaternionProduct.product(grad, p * conjugate)


def quaternion_product(p, q):
    return QuaternionProduct.apply(p, q)


def quaternion_product_reference(p, q):
    (a, b, c, d), (w, x, y, z) = p.unbind(-1), q.unbind(-1)
    real, i = a * w - b * x - c * y - d * z, a * x + b * w + c * z - d * y
    j, k = a * y - b * z + c * w + d * x, a * z + b * y - c * x + d * w
    return torch.stack([real, i, j, k], -1)


def build_quaternion_product():
    return quaternion_product, quaternion_product_reference, (param(5, 4), param(5, 4)), {}


def axis_angle_rotate(rotation, points):
    rotation, points = torch.broadcast_tensors(rotation, points)
    square = rotation.square().sum(-1, keepdim=True)
    small = square < 0.01
    angle, t = torch.where(small, 1, square).sqrt(), torch.where(small, square, 0)
    a = torch.where(small, 1 - t / 6 * (1 - t / 20 * (1 - t / 42 * (1 - t / 72))), angle.sin() / angle)
    series = (1 - t / 12 * (1 - t / 30 * (1 - t / 56 * (1 - t / 90)))) / 2
    b = torch.where(small, series, 2 * ((angle / 2).sin() / angle).square())
    turned = rotation.cross(points, -1)
    return points + a * turned + b * rotation.cross(turned, -1)


def axis_angle_rotate_reference(rotation, points):
    x, y, z = rotation.unbind(-1)
    zero = torch.zeros_like(x)
    skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    return (torch.linalg.matrix_exp(skew.double()).to(points.dtype) @ points[..., None])[..., 0]


def build_axis_angle_rotate():
    return axis_angle_rotate, axis_angle_rotate_reference, (param(5, 3), param(5, 3)), {}


class PairwiseDistance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        out = torch.cat([(rows[:, None] - y).square().sum(-1).sqrt() for rows in x.split(16)])
        ctx.save_for_backward(x, y, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, y, out = ctx.saved_tensors
        ratio = grad / out
        return x * ratio.sum(1)[:, None] - ratio @ y, y * ratio.sum(0)[:, None] - ratio.T @ x


def pairwise_distance(x, y):
    return PairwiseDistance.apply(x, y)


def pairwise_distance_reference(x, y):
    return torch.linalg.vector_norm(x[:, None] - y, dim=-1)


def build_pairwise_distance():
    return pairwise_distance, pairwise_distance_reference, (param(5, 3), param(7, 3)), {}


class NearestNeighbourDistance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        if x.ndim != 2 or x.shape[1:] != y.shape[1:] or not len(y):
            raise ValueError("expected two point clouds of one dimension")
        best, index = x.new_full((len(x),), math.inf), x.new_zeros(len(x), dtype=torch.long)
        for start in range(0, len(y), 4):
            distance, local = (x[:, None] - y[start : start + 4]).square().sum(-1).min(1)
            index = torch.where(distance < best, local + start, index)
            best = torch.minimum(best, distance)
        ctx.save_for_backward(x, y, index)
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, y, index = ctx.saved_tensors
        dx = 2 * grad[:, None] * (x - y[index])
        return dx, y.new_zeros(y.shape).index_add_(0, index, -dx)


def nearest_neighbour_distance(x, y):
    return NearestNeighbourDistance.apply(x, y)


def nearest_neighbour_distance_reference(x, y):
    return (x[:, None] - y).square().sum(-1).min(1).values


def build_nearest_neighbour_distance():
    return nearest_neighbour_distance, nearest_neighbour_distance_reference, (param(8, 3), param(6, 3)), {}


class VolumeRender(torch.autograd.Function):
    @staticmethod
    def forward(ctx, density, colour, step, background):
        after = torch.exp(-step * density.cumsum(1))
        weights = F.pad(after[:, :-1], (1, 0), value=1) * -torch.expm1(-step * density)
        ctx.save_for_backward(colour, after, weights)
        ctx.step = step
        return (weights[..., None] * colour).sum(1) + after[:, -1:] * background

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        colour, after, weights = ctx.saved_tensors
        shade = (colour * grad[:, None]).sum(-1)
        behind = F.pad((weights * shade)[:, 1:], (0, 1)).flip(1).cumsum(1).flip(1)
        return ctx.step * (after * shade - behind), weights[..., None] * grad[:, None], None, None


def volume_render(density, colour, step=0.1, background=0.0):
    return VolumeRender.apply(density, colour, step, background)


def volume_render_reference(density, colour, step=0.1, background=0.0):
    out = torch.full_like(colour[:, 0], background)
    for t in reversed(range(density.shape[1])):
        clear = torch.exp(-step * density[:, t, None])
        out = (1 - clear) * colour[:, t] + clear * out
    return out


def build_volume_render():
    return (
        volume_render,
        volume_render_reference,
        (positive(4, 6), torch.rand(4, 6, 3, requires_grad=True)),
        {"background": 1.0},
    )
