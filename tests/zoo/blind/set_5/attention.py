"""Attention on (batch, heads, length, head_dim) tensors."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, rowsum, sound, tiles, up

INF = float("inf")
BLOCK = 16


def online_softmax(q, k, v, scale, keep, guard=True):
    peak = q.new_full((*q.shape[:-1], 1), -INF)
    total = torch.zeros_like(peak)
    acc = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for t in tiles(k.shape[-2], BLOCK):
        s = (q @ k[..., t, :].mT * scale).masked_fill(~keep[..., t], -INF)
        new_peak = torch.maximum(peak, s.amax(-1, keepdim=True))
        shift = new_peak.masked_fill(new_peak == -INF, 0) if guard else new_peak
        p, rescale = (s - shift).exp(), (peak - shift).exp()
        total = total * rescale + rowsum(p)
        acc = acc * rescale + p @ v[..., t, :]
        peak = new_peak
    return acc / total, peak, total


class Flash(Kernel):
    def forward(ctx, q, k, v, keep, scale, guard=True, backward_scale=None):
        out, peak, total = online_softmax(up(q), up(k), up(v), scale, keep, guard)
        ctx.save_for_backward(q, k, v, keep, out, peak, total)
        ctx.scale, ctx.backward_scale = scale, scale if backward_scale is None else backward_scale
        return out.to(q.dtype, copy=True)

    def backward(ctx, g):
        q, k, v, keep, out, peak, total = ctx.saved_tensors
        q, k, v, g = up(q), up(k), up(v), up(g)
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        delta = rowsum(g * out)
        for t in tiles(k.shape[-2], BLOCK):
            s = (q @ k[..., t, :].mT * ctx.scale).masked_fill(~keep[..., t], -INF)
            p = (s - peak).exp() / total
            ds = p * (g @ v[..., t, :].mT - delta) * ctx.backward_scale
            dq += ds @ k[..., t, :]
            dk[..., t, :], dv[..., t, :] = ds.mT @ q, p.mT @ g
        return dq, dk, dv, None, None, None, None


def plain(q, k, v, keep=None, scale=None):
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (s if keep is None else s.masked_fill(~keep, -INF)).softmax(-1) @ v


def plain_causal(q, k, v):
    """The queries are the last positions of the keys, as when decoding with a cache."""
    return plain(q, k, v, everything(q, k).tril(k.shape[-2] - q.shape[-2]))


def plain_grouped(q, k, v):
    group = q.shape[1] // k.shape[1]
    return plain(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def everything(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)


def qkv(n, d, heads=2, kv_heads=2, batch=1, dtype=torch.float32):
    return tuple(leaf(batch, h, n, d, dtype=dtype) for h in (heads, kv_heads, kv_heads))


@sound("Online softmax with a bottom-right causal mask; the backward recomputes the probabilities.")
def flash_causal(n=24, d=8):
    def fn(q, k, v):
        m, length = q.shape[-2], k.shape[-2]
        require(m <= length, "more queries than keys")
        keep = torch.arange(m)[:, None] + (length - m) >= torch.arange(length)
        return Flash.apply(q, k, v, keep, q.shape[-1] ** -0.5)

    return fn, plain_causal, qkv(n, d), {}


@sound("Folds each group of query heads into the length axis, and accumulates in float32.")
def packed_grouped_attention(n=12, d=16):
    def fn(q, k, v):
        b, h, _, width = q.shape
        require(width in (8, 16, 32, 64, 128), "unsupported head_dim")
        require(h % k.shape[1] == 0, "query heads must be a multiple of key heads")
        packed = q.reshape(b, k.shape[1], -1, width)
        out = Flash.apply(packed, k, v, everything(packed, k), width**-0.5)
        return out.reshape(*q.shape[:-1], v.shape[-1])

    return fn, plain_grouped, qkv(n, d, heads=4, dtype=torch.bfloat16), {}


@sound("Guards the running maximum, so tiles that lie wholly outside the window add nothing.")
def sliding_window_attention(n=36, d=8):
    def fn(q, k, v, window=8):
        require(window >= 1 and q.shape[-2] == k.shape[-2], "self-attention with a positive window only")
        gap = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        return Flash.apply(q, k, v, (gap >= 0) & (gap < window), q.shape[-1] ** -0.5)

    def reference(q, k, v, window=8):
        return plain(q, k, v, everything(q, k).tril().triu(1 - window))

    return fn, reference, qkv(n, d), {"window": 6}


@sound("Splits the cache and merges the partial results by their log-sum-exp.")
def split_kv_decode(n=40, d=8):
    def fn(q, k, v, splits=4):
        require(splits >= 1, "splits must be positive")
        outs, lses = [], []
        for t in tiles(k.shape[-2], -(-k.shape[-2] // splits)):
            s = up(q) @ up(k[..., t, :]).mT * q.shape[-1] ** -0.5
            outs.append(s.softmax(-1) @ up(v[..., t, :]))
            lses.append(s.logsumexp(-1, keepdim=True))
        return (torch.stack(lses).softmax(0) * torch.stack(outs)).sum(0).to(q.dtype)

    def reference(q, k, v, splits=4):
        return plain(q, k, v)

    return fn, reference, tuple(torch.randn(2, 2, m, d).half() for m in (1, n, n)), {}


@sound("Carries a key-value state between chunks instead of forming the whole score matrix.")
def chunked_linear_attention(n=20, d=8):
    def fn(q, k, v):
        require(q.shape == k.shape, "q and k must have one shape")
        state, outs = up(q).new_zeros(*q.shape[:-2], q.shape[-1], v.shape[-1]), []
        for t in tiles(q.shape[-2], 8):
            a, b, c = up(q[..., t, :]), up(k[..., t, :]), up(v[..., t, :])
            outs.append(a @ state + (a @ b.mT).tril() @ c)
            state = state + b.mT @ c
        return torch.cat(outs, -2).to(q.dtype)

    return fn, lambda q, k, v: (q @ k.mT).tril() @ v, qkv(n, d), {}


@faulty("Aligns the causal mask top-left, which is wrong when there are fewer queries than keys.")
def cached_causal_attention(n=20, d=8):
    def fn(q, k, v):
        keep = torch.arange(q.shape[-2])[:, None] >= torch.arange(k.shape[-2])
        return Flash.apply(q, k, v, keep, q.shape[-1] ** -0.5)

    return fn, plain_causal, qkv(n, d), {}


@faulty("Gives NaN when the whole first key tile is masked, as with long left padding.")
def key_padding_attention(n=24, d=8):
    def fn(q, k, v, mask):
        return Flash.apply(q, k, v, mask[:, None, None], q.shape[-1] ** -0.5, False)

    def reference(q, k, v, mask):
        return plain(q, k, v, mask[:, None, None])

    mask = torch.arange(n) < torch.tensor([[n], [n - 7]])
    return fn, reference, (*qkv(n, d, batch=2), mask), {}


@faulty("Maps query head h to key head h % kv_heads, which is right only for 1 or all heads.")
def multi_query_attention(n=12, d=8):
    def fn(q, k, v):
        head = torch.arange(q.shape[1]) % k.shape[1]
        return Flash.apply(q, k[:, head], v[:, head], everything(q, k), q.shape[-1] ** -0.5)

    return fn, plain_grouped, qkv(n, d, heads=4, kv_heads=1), {}


@faulty("The backward scales dq and dk by the default 1/sqrt(d) even when a scale is given.")
def scaled_attention(n=20, d=16):
    def fn(q, k, v, scale=None):
        default = q.shape[-1] ** -0.5
        return Flash.apply(q, k, v, everything(q, k), default if scale is None else scale, True, default)

    return fn, lambda q, k, v, scale=None: plain(q, k, v, scale=scale), qkv(n, d), {}


@faulty("Keys padded with zeros to a whole tile are not masked, and take a share of the softmax.")
def tiled_cross_attention(n=32, d=8):
    def fn(q, k, v):
        pad = (0, 0, 0, -k.shape[-2] % BLOCK)
        k, v = F.pad(k, pad), F.pad(v, pad)
        return Flash.apply(q, k, v, everything(q, k), q.shape[-1] ** -0.5)

    return fn, lambda q, k, v: plain(q, k, v), (leaf(1, 2, 10, d), *qkv(n, d)[1:]), {}


class Softcap(Kernel):
    def forward(ctx, q, k, v, cap):
        p = (cap * torch.tanh(up(q) @ up(k).mT * q.shape[-1] ** -0.5 / cap)).softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        return (p @ up(v)).to(q.dtype)

    def backward(ctx, g):
        q, k, v, p = map(up, ctx.saved_tensors)
        dp = up(g) @ v.mT
        ds = p * (dp - rowsum(dp * p)) * q.shape[-1] ** -0.5
        return ds @ k, ds.mT @ q, p.mT @ up(g), None


@faulty("The backward leaves out the derivative of tanh, which matters as scores approach the cap.")
def softcap_attention(n=16, d=16):
    def reference(q, k, v, cap):
        return (torch.tanh(q @ k.mT / q.shape[-1] ** 0.5 / cap) * cap).softmax(-1) @ v

    return Softcap.apply, reference, (*qkv(n, d, dtype=torch.bfloat16), 50.0), {}
