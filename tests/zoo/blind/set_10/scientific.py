"""Scientific computing: quadrature, stencils, particles, tables and sums."""

import torch
import torch.nn.functional as F

from .core import custom, leaf, pair, require, wide


@pair(
    lambda y, t: torch.trapezoid(y, t),
    lambda r, n: (r.normal(3, n + 1), leaf(torch.linspace(0, 2, n + 1))),
    "The trapezoid rule as a weighted sum.",
    "The samples' gradient uses the mean step, which is wrong on an uneven grid.",
)
def trapezoid(faulty):
    def weights(step):
        return (F.pad(step, (1, 0)) + F.pad(step, (0, 1))) / 2

    def forward(y, t):
        require(t.shape == y.shape[-1:], "expected one time per sample")
        step = wide(t).diff()
        return (y * weights(step)).sum(-1).to(y.dtype), y, step

    def backward(g, y, step):
        middle = g[..., None] * (wide(y)[..., 1:] + y[..., :-1]) / 2
        step = step.mean().expand_as(step) if faulty else step
        return g[..., None] * weights(step), F.pad(middle, (1, 0)) - F.pad(middle, (0, 1))

    return custom(forward, backward)


def heat_ref(u, rate=0.2, steps=2):
    for _ in range(steps):
        u = u + rate * (u.roll(1, -1) - 2 * u + u.roll(-1, -1))
    return u


@pair(
    heat_ref,
    lambda r, n: (r.normal(2, 2 * n), 0.2, 2),
    "Periodic heat steps between two buffers, with a self-adjoint backward.",
    "Always returns the first of two swapped buffers, which is stale after an odd number of steps.",
)
def heat_steps(faulty):
    def forward(u, rate=0.2, steps=2):
        require(steps >= 0, "steps must not be negative")
        buffers = [wide(u).clone(), None]
        for step in range(steps):
            old = buffers[step % 2]
            flux = old.roll(-1, -1) - old
            buffers[1 - step % 2] = old + rate * (flux - flux.roll(1, -1))
        return buffers[0 if faulty else steps % 2].to(u.dtype), rate, steps

    return custom(forward, lambda g, rate, steps: forward(g, rate, steps)[0])


def bond_ref(a, b, box=4.0):
    d = a - b
    return (d - box * (d / box).round()).square().sum(-1) / 2


@pair(
    bond_ref,
    lambda r, n: (r.uniform(0, 4, n, 3), r.uniform(0, 4, n, 3), 4.0),
    "Harmonic bond energies under the minimum-image convention, saving the displacements.",
    "Wraps by at most one box, which is wrong for unwrapped coordinates.",
)
def periodic_bonds(faulty):
    def forward(a, b, box=4.0):
        d = a - b
        images = (d / box).round()
        d = d - box * (images.clamp(-1, 1) if faulty else images)
        return torch.einsum("...i,...i->...", d / 2, d).clone(), d

    return custom(forward, lambda g, d: (g[..., None] * d, -g[..., None] * d))


def lookup_ref(x, table):
    """Interpolate a table on [0, 1], holding its end values outside."""
    at = x.clamp(0, 1) * (len(table) - 1)
    i = at.detach().long().clamp(0, len(table) - 2)
    return table[i] * (1 - (at - i)) + table[i + 1] * (at - i)


@pair(
    lookup_ref,
    lambda r, n: (r.uniform(0, 1, 3 * n), r.normal(9)),
    "Table interpolation by lerp, with a scattered table gradient.",
    "Queries outside the table keep the end interval's slope although the output is constant.",
)
def table_lookup(faulty):
    def forward(x, table):
        require(table.ndim == 1 and len(table) > 1, "the table needs two values")
        at = wide(x).clamp(0, 1) * (len(table) - 1)
        i = at.long().clamp(0, len(table) - 2)
        return torch.lerp(wide(table[i]), wide(table[i + 1]), at - i).to(x.dtype), x, wide(table), i, at - i

    def backward(g, x, table, i, t):
        dx = g * table.diff()[i] * (len(table) - 1)
        dtable = torch.zeros_like(table).index_add_(0, i.flatten(), (g * (1 - t)).flatten())
        dtable.index_add_(0, i.flatten() + 1, (g * t).flatten())
        return dx if faulty else dx * ((x >= 0) & (x <= 1)), dtable

    return custom(forward, backward)


@pair(
    lambda x: wide(x).cumsum(-1).to(x.dtype),
    lambda r, n: (r.normal(2, 2 * n, dtype=torch.bfloat16),),
    "A blocked prefix sum with a float32 carry.",
    "The carry between blocks is kept in bfloat16, so long positive sums stall.",
)
def prefix_sum(faulty):
    def forward(x):
        blocks, carry = [], 0
        for block in wide(x).split(16, -1):
            blocks.append(block.cumsum(-1) + carry)
            carry = blocks[-1][..., -1:].to(x.dtype if faulty else block.dtype)
        return (torch.cat(blocks, -1).to(x.dtype),)

    return custom(forward, lambda g: forward(g.flip(-1))[0].flip(-1))
