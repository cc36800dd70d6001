"""Attention variants. Tensors are (batch, heads, time, width)."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, sound, tiles, up, ups


def attend(q, k, v, keep=None, scale=None):
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if keep is not None:
        scores = scores.masked_fill(~keep, -math.inf)
    return scores.softmax(-1) @ v


def causal_reference(q, k, v):
    """The last query sees every key, as in decoding with a cache."""
    tq, tk = q.shape[-2], k.shape[-2]
    return attend(q, k, v, torch.ones(tq, tk, dtype=torch.bool).tril(tk - tq))


def online(q, k, v, keep, scale, guard=True):
    top = q.new_full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for t in tiles(k.shape[-2], 16):
        s = q @ k[..., t, :].mT * scale
        if keep is not None:
            s = s.masked_fill(~keep[..., t], -math.inf)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        shift = new.masked_fill(new == -math.inf, 0) if guard else new
        p, decay = (s - shift).exp(), (top - shift).exp()
        total = total * decay + p.sum(-1, keepdim=True)
        out, top = out * decay + p @ v[..., t, :], new
    return out / total


class Flash(Function):
    @staticmethod
    def forward(ctx, q, k, v, keep, scale, guard):
        ctx.save_for_backward(q, k, v, keep)
        ctx.scale = q.shape[-1] ** -0.5 if scale is None else scale
        return online(*ups(q, k, v), keep, ctx.scale, guard).to(q.dtype)

    @first_order
    def backward(ctx, g):
        *inputs, keep = ctx.saved_tensors
        q, k, v, g = ups(*inputs, g)
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for t in tiles(q.shape[-2], 16):
            s = q[..., t, :] @ k.mT * ctx.scale
            if keep is not None:
                s = s.masked_fill(~keep.expand(*q.shape[:-1], k.shape[-2])[..., t, :], -math.inf)
            p, dp = s.softmax(-1), g[..., t, :] @ v.mT
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * ctx.scale
            dq[..., t, :] = ds @ k
            dk += ds.mT @ q[..., t, :]
            dv += p.mT @ g[..., t, :]
        return dq, dk, dv, None, None, None


def qkv(t, d, dtype=torch.float32):
    return tuple(leaf(2, 2, t, d, dtype=dtype) for _ in range(3))


@faulty("The last key tile is zero-filled but not masked, so lengths not divisible by 16 leak weight.")
def flash_full(t=32, d=8):
    def fn(q, k, v):
        pad = (0, 0, 0, -k.shape[-2] % 16)
        return Flash.apply(q, F.pad(k, pad), F.pad(v, pad), None, None, True)

    return fn, lambda q, k, v: attend(q, k, v), qkv(t, d), {}


@faulty("The causal mask is aligned top-left, which is wrong when there are more keys than queries.")
def cached_causal_attention(t=16, d=8):
    def fn(q, k, v):
        keep = torch.arange(q.shape[-2])[:, None] >= torch.arange(k.shape[-2])
        return Flash.apply(q, k, v, keep, None, True)

    return fn, causal_reference, qkv(t, d), {}


@faulty("A fully masked first tile (left padding) gives exp(-inf + inf) = NaN in the online softmax.")
def padded_attention(t=32, d=8):
    def fn(q, k, v, mask):
        return Flash.apply(q, k, v, mask[:, None, None], None, False)

    def reference(q, k, v, mask):
        return attend(q, k, v, mask[:, None, None])

    return fn, reference, (*qkv(t, d), torch.arange(t) < torch.tensor([[t], [t - 9]])), {}


def grouped_reference(q, k, v):
    group = q.shape[1] // k.shape[1]
    return attend(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


@faulty("Query head h reads key head h % Hkv, not h // group: right only for one or all key heads.")
def shared_kv_attention(heads=4, kv_heads=1):
    def fn(q, k, v):
        head = torch.arange(q.shape[1]) % k.shape[1]
        return Flash.apply(q, k[:, head], v[:, head], None, None, True)

    args = leaf(2, heads, 12, 8), leaf(2, kv_heads, 12, 8), leaf(2, kv_heads, 12, 8)
    return fn, grouped_reference, args, {}


class Softcap(Function):
    @staticmethod
    def forward(ctx, q, k, v, cap):
        p = (cap * torch.tanh(up(q) @ up(k).mT * (q.shape[-1] ** -0.5 / cap))).softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        return (p @ up(v)).to(q.dtype)

    @first_order
    def backward(ctx, g):
        q, k, v, p, g = ups(*ctx.saved_tensors, g)
        dp = g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return ds @ k, ds.mT @ q, p.mT @ g, None


@faulty("The backward omits the soft cap's 1 - tanh^2, which matters once scores approach the cap.")
def softcap_attention(t=16, d=16):
    def reference(q, k, v, cap=50.0):
        return ((q @ k.mT / math.sqrt(q.shape[-1]) / cap).tanh() * cap).softmax(-1) @ v

    return lambda q, k, v, cap=50.0: Softcap.apply(q, k, v, cap), reference, qkv(t, d, torch.bfloat16), {}


@sound("Online softmax with a bottom-right causal mask; rejects more queries than keys.")
def flash_causal(t=24, d=8):
    def fn(q, k, v):
        tq, tk = q.shape[-2], k.shape[-2]
        require(tq <= tk, "more queries than keys")
        return Flash.apply(q, k, v, torch.arange(tk - tq, tk)[:, None] >= torch.arange(tk), None, True)

    return fn, causal_reference, qkv(t, d), {}


@sound("Folds each group of query heads into the time axis and accumulates in float32.")
def packed_gqa(t=12, d=8):
    def fn(q, k, v):
        b, h, n, width = q.shape
        require(h % k.shape[1] == 0, "key heads must divide query heads")
        require(width in (8, 16, 32, 64, 128), "unsupported head width")
        out = Flash.apply(q.reshape(b, k.shape[1], -1, width), k, v, None, None, True)
        return out.reshape(b, h, n, v.shape[-1])

    return fn, grouped_reference, tuple(leaf(2, h, t, d, dtype=torch.bfloat16) for h in (4, 2, 2)), {}


@sound("Online softmax whose running maximum is guarded against fully masked tiles.")
def sliding_window_attention(t=40, d=8):
    def fn(q, k, v, window, scale=None):
        require(window >= 1 and q.shape[-2] == k.shape[-2], "needs self-attention and a positive window")
        lag = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        return Flash.apply(q, k, v, (lag >= 0) & (lag < window), scale, True)

    def reference(q, k, v, window, scale=None):
        keep = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril().triu(1 - window)
        return attend(q, k, v, keep, scale)

    return fn, reference, qkv(t, d), {"window": 6}


@sound("Flash decoding: partial softmaxes over key splits, merged by their maxima and sums.")
def split_kv_decode(t=40, d=8):
    def fn(q, k, v, split=16):
        tops, sums, outs = [], [], []
        for part in tiles(k.shape[-2], split):
            s = up(q) @ up(k[..., part, :]).mT * q.shape[-1] ** -0.5
            tops.append(s.detach().amax(-1, keepdim=True))
            p = (s - tops[-1]).exp()
            sums.append(p.sum(-1, keepdim=True))
            outs.append(p @ up(v[..., part, :]))
        weight = torch.stack(tops).softmax(0)
        return ((weight * torch.stack(outs)).sum(0) / (weight * torch.stack(sums)).sum(0)).to(q.dtype)

    return fn, lambda q, k, v, split=16: attend(q, k, v), (leaf(2, 2, 1, d), *qkv(t, d)[1:]), {}


def chunked_linear(q, k, v):
    state, out = q.new_zeros(*q.shape[:-2], q.shape[-1], v.shape[-1]), []
    for t in tiles(q.shape[-2], 8):
        a, b, c = q[..., t, :], k[..., t, :], v[..., t, :]
        out.append(a @ state + (a @ b.mT).tril() @ c)
        state = state + b.mT @ c
    return torch.cat(out, -2)


class LinearAttention(Function):
    @staticmethod
    def forward(ctx, q, k, v):
        require(q.shape[:-1] == k.shape[:-1] == v.shape[:-1], "needs self-attention")
        ctx.save_for_backward(q, k, v)
        return chunked_linear(*ups(q, k, v)).to(q.dtype)

    @first_order
    def backward(ctx, g):
        q, k, v, g = ups(*ctx.saved_tensors, g)
        rq, rk, rv, rg = (x.flip(-2) for x in (q, k, v, g))
        dk, dv = chunked_linear(rv, rg, rq), chunked_linear(rk, rq, rg)
        return chunked_linear(g, v, k), dk.flip(-2), dv.flip(-2)


@sound("Carries a key-value state between chunks; the backward is the same kernel, reversed in time.")
def chunked_linear_attention(t=20, d=8):
    return LinearAttention.apply, lambda q, k, v: (q @ k.mT).tril() @ v, qkv(t, d), {}
