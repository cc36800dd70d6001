"""Scans and state-space models."""

import torch

from .common import faulty, kernel, leaf, sound, tiles, up


def doubling(a, b):
    """Solve h[t] = a[t] * h[t-1] + b[t] along dimension 1; also return a's running product."""
    step = 1
    while step < a.shape[1]:
        b = torch.cat([b[:, :step], b[:, step:] + a[:, step:] * b[:, :-step]], 1)
        a = torch.cat([a[:, :step], a[:, step:] * a[:, :-step]], 1)
        step *= 2
    return a, b


def adjoint(a, g):
    shifted = torch.cat([a[:, 1:], torch.zeros_like(a[:, :1])], 1)
    return doubling(shifted.flip(1), g.flip(1))[1].flip(1)


def recurrence(bug, n=13, d=5):
    def forward(ctx, a, b, h0):
        decay, h = doubling(up(a), up(b))
        h = h + decay * h0[:, None]
        ctx.save_for_backward(a, h, h0)
        return h.to(b.dtype, copy=True)

    def backward(ctx, g):
        a, h, h0 = map(up, ctx.saved_tensors)
        dh = adjoint(a, up(g))
        first = torch.zeros_like(h0) if bug else h0
        return dh * torch.cat([first[:, None], h[:, :-1]], 1), dh, dh[:, 0] * a[:, 0]

    def reference(a, b, h0):
        states = [h0]
        for t in range(a.shape[1]):
            states.append(a[:, t] * states[-1] + b[:, t])
        return torch.stack(states[1:], 1)

    args = torch.rand(2, n, d).requires_grad_(), leaf(2, n, d), leaf(2, d, scale=0.0 if bug else 1.0)
    return kernel("LinearRecurrence", forward, backward), reference, args, {}


def selective(bug, n=16, d=4, state=3):
    def fn(x, dt, a_log, b, c):
        dt = torch.nn.functional.softplus(up(dt))[..., None]
        a, u = (-dt * up(a_log).exp()).exp(), dt * x[..., None] * b[:, :, None]
        carry, out = torch.zeros_like(u[:, :1]), []
        for t in tiles(x.shape[1], 8):
            decay, local = doubling(a[:, t], u[:, t])
            h = local + decay * carry
            carry = (local if bug else h)[:, -1:]
            out.append((h * c[:, t, None]).sum(-1))
        return torch.cat(out, 1).to(x.dtype)

    def reference(x, dt, a_log, b, c):
        h, out = 0, []
        for t in range(x.shape[1]):
            step = torch.nn.functional.softplus(dt[:, t, :, None])
            h = torch.exp(-step * a_log.exp()) * h + step * x[:, t, :, None] * b[:, t, None]
            out.append(torch.einsum("bdn,bn->bd", h, c[:, t]))
        return torch.stack(out, 1)

    a_log = (torch.randn(d, state) * 0.5 - 2).requires_grad_()
    return fn, reference, (leaf(2, n, d), leaf(2, n, d), a_log, leaf(2, n, state), leaf(2, n, state)), {}


def cumprod(bug, b=4, n=11):
    def forward(ctx, x):
        y = doubling(up(x), torch.zeros_like(up(x)))[0]
        ctx.save_for_backward(x, y)
        return y.to(x.dtype, copy=True)

    def backward(ctx, g):
        x, y = map(up, ctx.saved_tensors)
        if bug:
            return (g * y).flip(1).cumsum(1).flip(1) / x
        return adjoint(x, up(g)) * torch.cat([torch.ones_like(y[:, :1]), y[:, :-1]], 1)

    def reference(x):
        return x.cumprod(1)

    return kernel("Cumprod", forward, backward), reference, ((torch.rand(b, n) + 0.3).requires_grad_(),), {}


def returns(bug, b=3, n=20):
    def fn(reward, done, gamma=0.99):
        a = gamma * (~done).to(up(reward).dtype)
        carry, out = a.new_zeros(len(a), 1), []
        for t in reversed(tiles(a.shape[1], 16)):
            local = a[:, t].flip(1)
            if bug:
                local[:, 0] = gamma
            decay, h = doubling(local, up(reward[:, t]).flip(1))
            out.insert(0, (h + decay * carry).flip(1))
            carry = out[0][:, :1]
        return torch.cat(out, 1).to(reward.dtype)

    def reference(reward, done, gamma=0.99):
        total, out = torch.zeros_like(reward[:, 0]), []
        for t in reversed(range(reward.shape[1])):
            total = reward[:, t] + gamma * total * ~done[:, t]
            out.append(total)
        return torch.stack(out[::-1], 1)

    done = (torch.arange(n) % 9 == 4).repeat(b, 1)
    return fn, reference, (leaf(b, n), done), {"gamma": 0.95}


def log_scan(bug, b=3, n=21):
    def fn(x):
        z, step = up(x), 1
        while step < x.shape[-1]:
            z = torch.cat([z[..., :step], torch.logaddexp(z[..., step:], z[..., :-step])], -1)
            step *= 2
        return z.to(x.dtype, copy=True)

    def reference(x):
        return x.logcumsumexp(-1)

    return fn, reference, (leaf(b, n, dtype=torch.float64),), {}


ENTRIES = [
    sound("linear_recurrence", recurrence, "A doubling scan, with a reversed scan as its backward."),
    faulty("gated_recurrence", recurrence, "h0", "The first gate's gradient assumes a zero initial state."),
    sound("selective_scan", selective, "Parallel within chunks, with the state carried between them."),
    faulty("selective_chunks", selective, "carry", "The carry drops older state; shows from chunk three."),
    sound("cumprod", cumprod, "The backward has no division, so zeros are safe."),
    faulty("transmittance", cumprod, "divide", "The backward divides by the input: NaN at a zero."),
    sound("discounted_returns", returns, "A chunked reverse scan that resets at episode ends."),
    faulty("returns_chunked", returns, "edge", "Misses an episode end on a chunk's last step."),
    sound("logcumsumexp", log_scan, "A doubling scan of logaddexp, for finite input."),
]
