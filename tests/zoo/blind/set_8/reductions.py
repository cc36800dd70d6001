"""Reductions and scans along the last axis."""

import math

import torch
import torch.nn.functional as F

from .common import fused, pair, require, reverse_scan


def cumprod(x):
    return x.cumprod(-1)


def cumprod_backward(g, saved, x):
    require(x.ndim > 0 and x.shape[-1] > 0, "expected a non-empty last axis")
    return F.pad(saved[0][..., :-1], (1, 0), value=1) * reverse_scan(x.roll(-1, -1), g)


def cumprod_backward_divide(g, saved, x):
    return (g * saved[0]).flip(-1).cumsum(-1).flip(-1) / x.masked_fill(x == 0, 1)


def variance(x):
    return x.var(-1)


def variance_forward(x):
    require(x.ndim > 0 and x.shape[-1] > 1, "expected two or more samples")
    count, mean, squares = 0, 0, 0
    for tile in (x - x[..., :1]).split(32, -1):
        n, centre = tile.shape[-1], tile.mean(-1)
        delta, count = centre - mean, count + n
        squares = squares + (tile - centre[..., None]).square().sum(-1) + delta**2 * (n * (count - n) / count)
        mean = mean + delta * (n / count)
    return squares / (count - 1)


def variance_forward_equal_tiles(x):
    mean = torch.stack([tile.mean(-1) for tile in x.split(32, -1)]).mean(0)
    return (x - mean[..., None]).square().sum(-1) / (x.shape[-1] - 1)


def variance_backward(g, _, x):
    x = x - x[..., :1]
    return g[..., None] * (x - x.mean(-1, True)) * (2 / (x.shape[-1] - 1))


def p_norm(x, p=2):
    return torch.linalg.vector_norm(x, p, dim=-1)


def norm_forward(x, p=2):
    require(1 <= p < math.inf, "p must be finite and at least 1")
    scale = x.abs().amax(-1, True)
    return scale[..., 0] * (x.abs() / scale.masked_fill(scale == 0, 1)).pow(p).sum(-1).pow(1 / p)


def norm_backward(g, saved, x, p):
    ratio = x / saved[0].masked_fill(saved[0] == 0, 1)[..., None]
    return g[..., None] * x.sign() * ratio.abs().pow(p - 1)


def norm_backward_unsigned(g, saved, x, p):
    return g[..., None] * (x / saved[0].masked_fill(saved[0] == 0, 1)[..., None]).pow(p - 1)


ENTRIES = [
    *pair(
        "cumprod",
        cumprod,
        lambda r: (r.uniform(0.3, 1.2, 4, 14),),
        (fused(cumprod, cumprod_backward, torch.float64), "The backward is a scan without division."),
        (fused(cumprod, cumprod_backward_divide), "A zero factor gets no gradient."),
    ),
    *pair(
        "variance",
        variance,
        lambda r: (r.normal(5, 64),),
        (fused(variance_forward, variance_backward, torch.float64), "Tile moments merge by Chan's formula."),
        (fused(variance_forward_equal_tiles, variance_backward), "A short last tile weighs as a full one."),
    ),
    *pair(
        "p_norm",
        p_norm,
        lambda r: (r.normal(6, 20),),
        (fused(norm_forward, norm_backward), "The norm is scaled by the largest magnitude."),
        (fused(norm_forward, norm_backward_unsigned), "The gradient loses its sign for odd p."),
        p=2,
    ),
]
