"""Scans and state-space models. Time is the last axis."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, sound, tiles, up


def doubling_scan(a, b):
    """Solve h[t] = a[t] * h[t - 1] + b[t] in log2(length) steps."""
    a, b, step = a.clone(), b.clone(), 1
    while step < a.shape[-1]:
        b[..., step:] = b[..., step:] + a[..., step:] * b[..., :-step]
        a[..., step:] = a[..., step:] * a[..., :-step]
        step *= 2
    return b


def plain_recurrence(a, b, h0=None):
    h, out = torch.zeros_like(b[..., 0]) if h0 is None else h0, []
    for t in range(b.shape[-1]):
        h = a[..., t] * h + b[..., t]
        out.append(h)
    return torch.stack(out, -1)


def gates(*shape):
    return (0.5 + 0.45 * torch.rand(shape)).requires_grad_()


class Scan(Kernel):
    def forward(ctx, a, b):
        require(a.shape == b.shape, "gates and inputs must have one shape")
        h = doubling_scan(up(a), up(b))
        ctx.save_for_backward(a, h)
        return h.to(b.dtype, copy=True)

    def backward(ctx, g):
        a, h = ctx.saved_tensors
        db = doubling_scan(F.pad(up(a)[..., 1:], (0, 1)).flip(-1), up(g).flip(-1)).flip(-1)
        return db * F.pad(h[..., :-1], (1, 0)), db


@sound("A parallel scan; the backward is the same scan run from the end.")
def parallel_linear_scan(n=21, d=6):
    return Scan.apply, lambda a, b: plain_recurrence(a, b), (gates(2, d, n), leaf(2, d, n)), {}


class StatefulScan(Kernel):
    def forward(ctx, a, b, h0):
        b = b.clone()
        if h0 is not None:
            b[..., 0] += a[..., 0] * h0
        h = doubling_scan(a, b)
        ctx.save_for_backward(a, h)
        return h

    def backward(ctx, g):
        a, h = ctx.saved_tensors
        db = doubling_scan(F.pad(a[..., 1:], (0, 1)).flip(-1), g.flip(-1)).flip(-1)
        dh0 = a[..., 0] * db[..., 0] if ctx.needs_input_grad[2] else None
        return db * F.pad(h[..., :-1], (1, 0)), db, dh0


@faulty("The first gate's gradient assumes that the initial state is zero.")
def scan_with_initial_state(n=16, d=6):
    return StatefulScan.apply, plain_recurrence, (gates(2, d, n), leaf(2, d, n), torch.zeros(2, d)), {}


def plain_decay(log_a, b):
    return plain_recurrence(log_a.exp(), b)


@sound("Sums each segment's log decay directly, so no exponent is positive and nothing cancels.")
def chunked_ssd(n=20, d=4):
    def fn(log_a, b):
        state, out = torch.zeros_like(up(b[..., :1])), []
        for t in tiles(b.shape[-1], 8):
            g = up(log_a[..., t])
            segment = g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2)
            h = (segment.exp().tril() * up(b[..., None, t])).sum(-1) + g.cumsum(-1).exp() * state
            state = h[..., -1:]
            out.append(h)
        return torch.cat(out, -1).to(b.dtype)

    return fn, plain_decay, ((-torch.rand(2, d, n)).requires_grad_(), leaf(2, d, n)), {}


@faulty("Factors the decay as exp(G_i) * exp(-G_j), which overflows under strong forgetting.")
def chunked_gated_recurrence(n=32, d=4):
    def fn(log_a, b):
        state, out = torch.zeros_like(up(b[..., :1])), []
        for t in tiles(b.shape[-1], 64):
            total = up(log_a[..., t]).cumsum(-1)
            out.append(total.exp() * (state + (b[..., t] * (-total).exp()).cumsum(-1)))
            state = out[-1][..., -1:]
        return torch.cat(out, -1).to(b.dtype)

    return fn, plain_decay, ((-0.2 * torch.rand(2, d, n)).requires_grad_(), leaf(2, d, n)), {}


def carry_last_block(x):
    out, carry = torch.empty_like(x), 0
    for t in tiles(x.shape[-1], 32):
        local = up(x[..., t]).cumsum(-1)
        out[..., t] = local + carry
        carry = local[..., -1:]
    return out


class BlockCumsum(Kernel):
    def forward(ctx, x):
        return carry_last_block(x)

    def backward(ctx, g):
        return carry_last_block(g.flip(-1)).flip(-1)


@faulty("The carry holds only the previous block's sum, which is wrong from the third block on.")
def block_cumsum(n=48, d=6):
    return BlockCumsum.apply, lambda x: x.cumsum(-1), (leaf(d, n),), {}


class Transmittance(Kernel):
    def forward(ctx, alpha):
        out = (1 - alpha).cumprod(-1)
        ctx.save_for_backward(alpha, out)
        return out

    def backward(ctx, g):
        alpha, out = ctx.saved_tensors
        return -(g * out).flip(-1).cumsum(-1).flip(-1) / (1 - alpha).clamp_min(1e-10)


@faulty("The backward divides by 1 - alpha, so a fully opaque sample gets no gradient.")
def ray_transmittance(n=12, d=8):
    return Transmittance.apply, lambda a: torch.cumprod(1 - a, -1), (torch.rand(d, n).requires_grad_(),), {}


@sound("Scans each block, then merges the running total with logaddexp.")
def block_logcumsumexp(n=37, d=5):
    def fn(x):
        out = []
        for t in tiles(x.shape[-1], 16):
            local = up(x[..., t]).logcumsumexp(-1)
            out.append(torch.logaddexp(local, out[-1][..., -1:]) if out else local)
        return torch.cat(out, -1).to(x.dtype)

    return fn, lambda x: x.logcumsumexp(-1), (leaf(d, n, dtype=torch.float64),), {}


@sound("Computes the returns by a reversed parallel scan whose gate is zero where an episode ends.")
def discounted_returns(n=25, d=4):
    def fn(reward, done, gamma=0.99):
        gate = (~done).to(up(reward).dtype) * gamma
        return Scan.apply(gate.flip(-1), reward.flip(-1)).flip(-1)

    def reference(reward, done, gamma=0.99):
        running, out = 0, []
        for t in reversed(range(reward.shape[-1])):
            running = torch.where(done[..., t], reward[..., t], reward[..., t] + gamma * running)
            out.append(running)
        return torch.stack(out[::-1], -1)

    return fn, reference, (leaf(d, n), torch.rand(d, n) < 0.15), {"gamma": 0.95}
