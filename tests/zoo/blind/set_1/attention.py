import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import BF16, F16, F32, INF, faulty, leaf, randn, sound, tiles, up


def flash(fault=None, dtype=F32, n=32, d=16, causal=True):
    block = 16

    def scores(q, k, t, causal, scale):
        s = q @ k[:, :, t].mT * scale
        if causal:
            rows = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2]
            s = s.masked_fill(torch.arange(t.start, t.stop) > rows, -INF)
        return s

    class Flash(Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, scale):
            group = q.shape[1] // k.shape[1]
            qf, kf, vf = up(q), up(k).repeat_interleave(group, 1), up(v).repeat_interleave(group, 1)
            m = qf.new_full((*q.shape[:3], 1), -INF)
            total, acc = torch.zeros_like(m), qf.new_zeros(*q.shape[:3], v.shape[-1])
            for t in tiles(k.shape[2], block):
                s, vt = scores(qf, kf, t, causal, scale), vf[:, :, t]
                if fault == "tail":
                    pad = block - s.shape[-1]
                    s, vt = F.pad(s, (0, pad)), F.pad(vt, (0, 0, 0, pad))
                new = torch.maximum(m, s.amax(-1, keepdim=True))
                p, shrink = (s - new).exp(), (m - new).exp()
                total, acc, m = total * shrink + p.sum(-1, keepdim=True), acc * shrink + p @ vt, new
            ctx.save_for_backward(qf, kf, vf, acc / total, m, total)
            ctx.meta = causal, scale, group
            return (acc / total).to(q.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            q, k, v, out, m, total = ctx.saved_tensors
            causal, scale, group = ctx.meta
            g = up(g)
            delta = (g * out).sum(-1, keepdim=True)
            dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
            for t in tiles(k.shape[2], block):
                p = (scores(q, k, t, causal, scale) - m).exp() / total
                ds = p * (g @ v[:, :, t].mT - delta) * scale
                dq += ds @ k[:, :, t]
                dk[:, :, t], dv[:, :, t] = ds.mT @ q, p.mT @ g
            if fault == "groups":
                dk, dv = (x.unflatten(1, (group, -1)).sum(1) for x in (dk, dv))
            else:
                dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dk, dv))
            return dq, dk, dv, None, None

    def fn(q, k, v, causal=False):
        if causal and q.shape[2] > k.shape[2]:
            raise ValueError("causal attention needs at least as many keys as queries")
        return Flash.apply(q, k, v, causal, q.shape[-1] ** -0.5)

    def reference(q, k, v, causal=False):
        group = q.shape[1] // k.shape[1]
        s = up(q) @ up(k).repeat_interleave(group, 1).mT * q.shape[-1] ** -0.5
        if causal:
            keep = torch.ones(s.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            s = s.masked_fill(~keep, -INF)
        return (s.softmax(-1) @ up(v).repeat_interleave(group, 1)).to(q.dtype)

    return fn, reference, tuple(leaf(2, h, n, d, dtype=dtype) for h in (4, 2, 2)), {"causal": causal}


def decode(fault=None, dtype=F16, n=48, d=16):
    def fn(q, k, v, lengths):
        outs, lses = [], []
        for t in tiles(k.shape[2], 32):
            s = torch.einsum("bhd,bhnd->bhn", up(q), up(k[:, :, t])) * q.shape[-1] ** -0.5
            s = s.masked_fill(torch.arange(t.start, t.stop) >= lengths[:, None, None], -INF)
            lse, p = s.logsumexp(-1, keepdim=True), s.softmax(-1)
            if fault != "empty":
                p = p.masked_fill(lse == -INF, 0)
            outs.append(torch.einsum("bhn,bhnd->bhd", p, up(v[:, :, t])))
            lses.append(lse)
        return (torch.stack(lses).softmax(0) * torch.stack(outs)).sum(0).to(q.dtype)

    def reference(q, k, v, lengths):
        s = (up(k) @ up(q)[..., None]).squeeze(-1) * q.shape[-1] ** -0.5
        s = s.masked_fill(torch.arange(k.shape[2]) >= lengths[:, None, None], -INF)
        return (s.softmax(-1)[:, :, None] @ up(v)).squeeze(2).to(q.dtype)

    k, v = randn(3, 2, n, d, dtype=dtype), randn(3, 2, n, d, dtype=dtype)
    lengths = torch.tensor([n, n - 7, n - 11]).clamp_min(1)
    return fn, reference, (randn(3, 2, d, dtype=dtype), k, v, lengths), {}


def rope(fault=None, dtype=BF16, n=24, d=16):
    def angles(x, positions, base):
        inv = base ** (-torch.arange(0, x.shape[-1], 2, dtype=torch.float64) / x.shape[-1])
        return positions.double()[:, None] * inv

    class Rope(Function):
        @staticmethod
        def forward(ctx, x, positions, base):
            a = angles(x, positions.to(x.dtype) if fault == "positions" else positions, base)
            z = torch.complex(*up(x).chunk(2, -1))
            ctx.turn = torch.polar(torch.ones_like(a), a).to(z.dtype)
            z = z * ctx.turn
            return torch.cat([z.real, z.imag], -1).to(x.dtype)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            z = torch.complex(*up(g).chunk(2, -1)) * ctx.turn.conj()
            return torch.cat([z.real, z.imag], -1), None, None

    def fn(x, positions, base=10000.0):
        return Rope.apply(x, positions, base)

    def reference(x, positions, base=10000.0):
        a, (lo, hi) = angles(x, positions, base), up(x).chunk(2, -1)
        cos, sin = a.cos().to(lo.dtype), a.sin().to(lo.dtype)
        return torch.cat([lo * cos - hi * sin, hi * cos + lo * sin], -1).to(x.dtype)

    return fn, reference, (leaf(2, 3, n, d, dtype=dtype), torch.arange(n)), {}


def sinks(fault=None, dtype=F32, n=20, d=8):
    def band(n, window):
        gap = torch.arange(n)[:, None] - torch.arange(n)
        return (gap >= 0) & (gap < window)

    class Sinks(Function):
        @staticmethod
        def forward(ctx, q, k, v, sink, window, cap):
            dt = q.dtype
            q, k, v, sink = up(q), up(k), up(v), up(sink)[:, None, None]
            t = torch.tanh(q @ k.mT * (q.shape[-1] ** -0.5 / cap))
            s = (cap * t).masked_fill(~band(q.shape[2], window + (fault == "window")), -INF)
            m = torch.maximum(s.amax(-1, keepdim=True), sink)
            e, es = (s - m).exp(), (sink - m).exp()
            z = e.sum(-1, keepdim=True) + es
            ctx.save_for_backward(q, k, v, t, e / z, es / z)
            return (e / z @ v).to(dt)

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            q, k, v, t, p, ps = ctx.saved_tensors
            dp = up(g) @ v.mT
            delta = (p * dp).sum(-1, keepdim=True)
            ds = p * (dp - delta) * q.shape[-1] ** -0.5
            if fault != "cap":
                ds = ds * (1 - t * t)
            return ds @ k, ds.mT @ q, p.mT @ up(g), -(ps * delta).sum((0, 2, 3)), None, None

    def fn(q, k, v, sink, window=32, cap=30.0):
        return Sinks.apply(q, k, v, sink, window, cap)

    def reference(q, k, v, sink, window=32, cap=30.0):
        s = cap * torch.tanh(up(q) @ up(k).mT * q.shape[-1] ** -0.5 / cap)
        s = s.masked_fill(~band(q.shape[2], window), -INF)
        s = torch.cat([s, up(sink)[:, None, None].expand(*s.shape[:3], 1)], -1)
        return (s.softmax(-1)[..., :-1] @ up(v)).to(q.dtype)

    qkv = [leaf(2, 3, n, d, dtype=dtype) for _ in range(3)]
    return fn, reference, (*qkv, leaf(3, dtype=dtype)), {"window": 32, "cap": 30.0}


def latent(dtype=F32, n=14, d=12):
    def fn(q, cache, wk, wv):
        # Absorbing the up-projections keeps keys and values compressed.
        s = torch.einsum("bhnc,bmc->bhnm", q @ wk.mT, cache) * q.shape[-1] ** -0.5
        return torch.einsum("bhnm,bmc->bhnc", s.softmax(-1), cache) @ wv

    def reference(q, cache, wk, wv):
        k, v = cache[:, None] @ wk, cache[:, None] @ wv
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    weights = leaf(3, d, 8, std=0.3), leaf(3, d, 8, std=0.3)
    return fn, reference, (leaf(2, 3, 5, 8, dtype=dtype), leaf(2, n, d), *weights), {}


ENTRIES = [
    sound("flash_gqa", flash, "Online softmax over tiles, with probabilities recomputed in backward."),
    sound("flash_gqa_bf16", flash, "Tiled grouped attention with a ragged last tile.", dtype=BF16, n=21),
    sound("split_decode", decode, "Splits wholly past a sequence's end get zero weight in the merge."),
    sound("rope_complex", rope, "Rotates by complex product and inverts the rotation in backward."),
    sound("sink_window", sinks, "The sink enters only the denominator and has a hand-written gradient."),
    sound("sink_window_f16", sinks, "Soft cap, window and sink fused, past the window.", dtype=F16, n=40),
    sound("latent_absorbed", latent, "Reassociates the projections so that keys are never formed."),
    faulty("flash_encoder", flash, "tail", "Padded keys of a partial tile are not masked.", causal=False),
    faulty("flash_grouped", flash, "groups", "Key gradients are summed over the wrong heads.", dtype=F16),
    faulty("flash_decoding", decode, "empty", "A split wholly past a sequence's end yields NaN."),
    faulty("rope_fused", rope, "positions", "Positions are cast to bfloat16, which rounds those past 256."),
    faulty("local_attention", sinks, "window", "The sliding window admits one key too many."),
    faulty("capped_attention", sinks, "cap", "Backward omits the derivative of the tanh soft cap."),
]
