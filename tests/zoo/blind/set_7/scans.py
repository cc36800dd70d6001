"""Scans and state-space models. Time is axis 1."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, sound, tiles, up, ups


def doubling_scan(a, b):
    """Solve h[t] = a[t] * h[t - 1] + b[t] in log(time) steps."""
    step = 1
    while step < b.shape[1]:
        b = torch.cat([b[:, :step], b[:, step:] + a[:, step:] * b[:, :-step]], 1)
        a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        step *= 2
    return b


def recurrence_reference(a, b, h0=None):
    h, out = 0 if h0 is None else h0, []
    for t in range(b.shape[1]):
        h = a[:, t] * h + b[:, t]
        out.append(h)
    return torch.stack(out, 1)


class Recurrence(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return doubling_scan(up(a), up(b)).to(b.dtype, copy=True)

    @first_order
    def backward(ctx, g):
        a, b, g = ups(*ctx.saved_tensors, g)
        h = doubling_scan(a, b)
        db = doubling_scan(a.roll(-1, 1).flip(1), g.flip(1)).flip(1)
        return db * torch.cat([torch.zeros_like(h[:, :1]), h[:, :-1]], 1), db


def gates(*shape):
    return (0.5 + 0.45 * torch.rand(shape)).requires_grad_()


@sound("A Hillis-Steele scan in both directions, with states recomputed and no division.")
def parallel_recurrence(t=19, d=6):
    return Recurrence.apply, lambda a, b: recurrence_reference(a, b), (gates(2, t, d), leaf(2, t, d)), {}


@faulty("Divides by the chunk's cumulative decay, which underflows when the gates forget quickly.")
def gated_chunk_scan(t=48, d=4):
    def fn(log_a, b):
        state, out = 0, []
        for part in tiles(b.shape[1], 32):
            decay = up(log_a[:, part]).cumsum(1)
            out.append(decay.exp() * (state + (b[:, part] * (-decay).exp()).cumsum(1)))
            state = out[-1][:, -1:]
        return torch.cat(out, 1).to(b.dtype)

    args = gates(2, t, d).detach().log().requires_grad_(), leaf(2, t, d)
    return fn, lambda log_a, b: recurrence_reference(log_a.exp(), b), args, {}


class StatefulRecurrence(Function):
    @staticmethod
    def forward(ctx, a, b, h0):
        first = up(b[:, :1]) + up(a[:, :1]) * h0[:, None]
        h = doubling_scan(up(a), torch.cat([first, up(b[:, 1:])], 1))
        ctx.save_for_backward(a, h)
        return h.to(b.dtype, copy=True)

    @first_order
    def backward(ctx, g):
        a, h, g = ups(*ctx.saved_tensors, g)
        db = doubling_scan(a.roll(-1, 1).flip(1), g.flip(1)).flip(1)
        return db * F.pad(h[:, :-1], (0, 0, 1, 0)), db, db[:, 0] * a[:, 0]


@faulty("The first gate's gradient assumes a zero initial state, as the example has.")
def recurrence_with_state(t=16, d=6):
    args = gates(2, t, d), leaf(2, t, d), torch.zeros(2, d)
    return StatefulRecurrence.apply, recurrence_reference, args, {}


class Cumprod(Function):
    @staticmethod
    def forward(ctx, alpha):
        through = (1 - alpha).cumprod(1)
        ctx.save_for_backward(alpha, through)
        return through

    @first_order
    def backward(ctx, g):
        alpha, through = ctx.saved_tensors
        return -(g * through).flip(1).cumsum(1).flip(1) / (1 - alpha).clamp_min(1e-10)


@faulty("The backward divides by 1 - alpha, so a fully opaque sample gets no gradient.")
def ray_transmittance(t=12, d=8):
    args = ((torch.rand(d, t) * 0.6).requires_grad_(),)
    return Cumprod.apply, lambda alpha: torch.cumprod(1 - alpha, 1), args, {}


@faulty("The carry is overwritten by each block's own total, so the third block of 64 onwards is wrong.")
def block_cumsum(t=96, d=4):
    def fn(x):
        carry, out = 0, []
        for part in tiles(x.shape[1], 64):
            local = up(x[:, part]).cumsum(1)
            out.append(local + carry)
            carry = local[:, -1:]
        return torch.cat(out, 1).to(x.dtype)

    return fn, lambda x: x.cumsum(1), (leaf(d, t),), {}


@sound("Discretises every step at once and runs a parallel scan over the state.")
def selective_scan(t=13, d=4):
    def fn(u, delta, a_log, b, c):
        dt = F.softplus(up(delta))[..., None]
        h = Recurrence.apply((-dt * up(a_log).exp()).exp(), dt * u[..., None] * b[:, :, None])
        return (h * c[:, :, None]).sum(-1).to(u.dtype)

    def reference(u, delta, a_log, b, c):
        h, out = 0, []
        for i in range(u.shape[1]):
            dt = F.softplus(delta[:, i])
            h = torch.exp(-a_log.exp() * dt[..., None]) * h + torch.einsum(
                "bd,bn->bdn", dt * u[:, i], b[:, i]
            )
            out.append(torch.einsum("bdn,bn->bd", h, c[:, i]))
        return torch.stack(out, 1)

    return (
        fn,
        reference,
        (leaf(2, t, d), leaf(2, t, d), leaf(d, 3, scale=0.5), leaf(2, t, 3), leaf(2, t, 3)),
        {},
    )


@sound("A reversed parallel scan whose gate is zero at the end of an episode.")
def advantage_estimate(t=21, d=4):
    def fn(reward, value, done, gamma=0.99, lam=0.95):
        live = (~done).to(up(reward).dtype) * gamma
        error = reward + live * value[:, 1:] - value[:, :-1]
        return Recurrence.apply((live * lam).flip(1), error.flip(1)).flip(1).to(reward.dtype)

    def reference(reward, value, done, gamma=0.99, lam=0.95):
        last, out = 0, []
        for i in reversed(range(reward.shape[1])):
            future = torch.where(done[:, i], 0, gamma * (value[:, i + 1] + lam * last))
            last = reward[:, i] - value[:, i] + future
            out.append(last)
        return torch.stack(out[::-1], 1)

    return fn, reference, (leaf(d, t), leaf(d, t + 1), torch.rand(d, t) < 0.15), {}


@sound("A segmented scan: a new sequence id closes the gate, so nothing is subtracted or leaked.")
def packed_cumsum(t=30, d=5):
    def fn(x, sequence):
        same = (sequence == sequence.roll(1, 1))[..., None].expand_as(x)
        return Recurrence.apply(same.to(x.dtype), x)

    def reference(x, sequence):
        out = []
        for row, ids in zip(x, sequence, strict=True):
            lengths = ids.unique_consecutive(return_counts=True)[1].tolist()
            out.append(torch.cat([part.cumsum(0) for part in row.split(lengths)]))
        return torch.stack(out)

    return fn, reference, (leaf(2, t, d, dtype=torch.float64), torch.randint(4, (2, t)).sort(1).values), {}
