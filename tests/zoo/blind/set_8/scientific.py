"""Scientific-computing kernels."""

import torch
import torch.nn.functional as F

from .common import fused, leaf, pair, require


def trapezoid(y, x):
    return torch.trapezoid(y, x)


def node_weights(steps):
    return (F.pad(steps, (1, 0)) + F.pad(steps, (0, 1))) / 2


def trapezoid_forward(y, x):
    require(x.shape == y.shape[-1:] and len(x) > 1, "expected one grid of two or more points")
    return (y * node_weights(x.diff())).sum(-1)


def trapezoid_backward(g, _, y, x):
    heights = g[..., None] * (y[..., 1:] + y[..., :-1]) / 2
    dx = F.pad(heights, (1, 0)) - F.pad(heights, (0, 1))
    return g[..., None] * node_weights(x.diff()), dx.sum_to_size(x.shape)


def trapezoid_backward_uniform(g, saved, y, x):
    steps = (x[1] - x[0]).expand(len(x) - 1)
    return g[..., None] * node_weights(steps), trapezoid_backward(g, saved, y, x)[1]


def laplacian(u, dy=1.0, dx=1.0):
    return (u.roll(1, -2) - 2 * u + u.roll(-1, -2)) / dy**2 + (u.roll(1, -1) - 2 * u + u.roll(-1, -1)) / dx**2


def flux_divergence(u, dy=1.0, dx=1.0):
    down, right = (u.roll(-1, -2) - u) / dy, (u.roll(-1, -1) - u) / dx
    return (down - down.roll(1, -2)) / dy + (right - right.roll(1, -1)) / dx


class Laplacian(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u, dy, dx):
        require(u.dtype in (torch.float32, torch.float64), "expected float32 or float64")
        ctx.spacing = dy, dx
        return flux_divergence(u, dy, dx)

    @staticmethod
    def backward(ctx, g):
        return Laplacian.apply(g, *ctx.spacing), None, None


class LaplacianSwapped(Laplacian):
    @staticmethod
    def backward(ctx, g):
        dx, dy = ctx.spacing
        return Laplacian.apply(g, dy, dx), None, None


def locate(x, table):
    require(table.ndim == 1 and len(table) > 1, "expected a table of two or more values")
    position = x.clamp(0, 1) * (len(table) - 1)
    cell = position.detach().long().clamp(0, len(table) - 2)
    return cell, position - cell


def lookup(x, table):
    """Interpolate a table that spans [0, 1], holding its end values outside."""
    cell, t = locate(x, table)
    return table[cell] * (1 - t) + table[cell + 1] * t


def lookup_forward(x, table):
    cell, t = locate(x, table)
    return torch.lerp(table[cell], table[cell + 1], t), cell, t


def lookup_backward_unmasked(g, saved, x, table):
    _, cell, t = saved
    dtable = torch.zeros_like(table).index_add_(0, cell.flatten(), (g * (1 - t)).flatten())
    dtable.index_add_(0, cell.flatten() + 1, (g * t).flatten())
    return g * table.diff()[cell] * (len(table) - 1), dtable


def lookup_backward(g, saved, x, table):
    dx, dtable = lookup_backward_unmasked(g, saved, x, table)
    return dx.masked_fill((x < 0) | (x > 1), 0), dtable


def polynomial(x, coefficients):
    return sum(c * x**k for k, c in enumerate(coefficients))


def horner(x, coefficients):
    require(coefficients.ndim == 1 and len(coefficients) > 0, "expected a vector of coefficients")
    value, slope = coefficients[-1].expand_as(x), torch.zeros_like(x)
    for c in coefficients[:-1].flip(0):
        value, slope = value * x + c, slope * x + value
    return value, slope


def horner_backward(g, saved, x, coefficients):
    return g * saved[1], torch.stack([(g * x**k).sum() for k in range(len(coefficients))])


class HornerFrozenCheck(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, coefficients):
        ctx.save_for_backward(x, coefficients)
        return horner(x, coefficients)[0].clone()

    @staticmethod
    def backward(ctx, g):
        if not ctx.needs_input_grad[0]:
            return None, None
        x, coefficients = ctx.saved_tensors
        return horner_backward(g, horner(x, coefficients), x, coefficients)


ENTRIES = [
    *pair(
        "trapezoid",
        trapezoid,
        lambda r: (r.normal(4, 17), leaf(torch.linspace(0, 2, 17))),
        (fused(trapezoid_forward, trapezoid_backward, torch.float64), "The integral uses node weights."),
        (fused(trapezoid_forward, trapezoid_backward_uniform), "The backward assumes an even grid."),
    ),
    *pair(
        "laplacian",
        laplacian,
        lambda r: (r.normal(10, 12, dtype=torch.float64),),
        (lambda u, dy=1.0, dx=1.0: Laplacian.apply(u, dy, dx), "The flux-form stencil is its own backward."),
        (lambda u, dy=1.0, dx=1.0: LaplacianSwapped.apply(u, dy, dx), "The backward swaps the spacings."),
        dy=0.5,
        dx=0.5,
    ),
    *pair(
        "lookup",
        lookup,
        lambda r: (r.uniform(0, 1, 40), r.normal(9)),
        (fused(lookup_forward, lookup_backward), "Table interpolation saves its cells and weights."),
        (fused(lookup_forward, lookup_backward_unmasked), "Clamped queries keep the end cell's slope."),
    ),
    *pair(
        "polynomial",
        polynomial,
        lambda r: (r.uniform(-1, 1, 40), r.normal(5)),
        (fused(horner, horner_backward), "Horner's rule gives the value and the slope together."),
        (
            lambda x, coefficients: HornerFrozenCheck.apply(x, coefficients),
            "The coefficients get no gradient when x does not need one.",
        ),
    ),
]
