"""Attention variants and sequence scans."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    param,
    tiles,
    uniform,
)


def scaled_scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def lags(queries, keys):
    """How far each key lies behind each query, with the last query at the last key."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def softmax_vjp(p, dp):
    return p * (dp - (p * dp).sum(-1, keepdim=True))


class GroupedQueryAttention(Function):
    """Attention on [batch, heads, length, dim], where neighbouring query heads share a key head."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.group = q.shape[1] // k.shape[1]
        k, v = (t.repeat_interleave(ctx.group, 1) for t in (k, v))
        ctx.save_for_backward(q, k, v)
        return scaled_scores(q, k).softmax(-1) @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v = ctx.saved_tensors
        p = scaled_scores(q, k).softmax(-1)
        ds = softmax_vjp(p, grad @ v.mT) / math.sqrt(q.shape[-1])
        dk, dv = (t.unflatten(1, (ctx.group, -1)).sum(1) for t in (ds.mT @ q, p.mT @ grad))
        return ds @ k, dk, dv


def grouped_query_attention(q, k, v):
    return GroupedQueryAttention.apply(q, k, v)


def grouped_query_attention_reference(q, k, v):
    group = q.shape[1] // k.shape[1]
    return scaled_scores(q, k.repeat_interleave(group, 1)).softmax(-1) @ v.repeat_interleave(group, 1)


def build_grouped_query_attention():
    args = (param(2, 4, 5, 8), param(2, 1, 5, 8), param(2, 1, 5, 8))
    return grouped_query_attention, grouped_query_attention_reference, args, {}


class TiledCausalAttention(Function):
    """Causal attention in which the queries are the last positions of the keys."""

    @staticmethod
    def forward(ctx, q, k, v):
        if q.shape[-2] > k.shape[-2] or k.shape[:-1] != v.shape[:-1]:
            raise ValueError("expected a key for each query and a value for each key")
        future = lags(q.shape[-2], k.shape[-2]) < 0
        top, total, out = q.new_tensor(-math.inf), 0, 0
        for part in tiles(k.shape[-2], 16):
            s = scaled_scores(q, k[..., part, :]).masked_fill(future[:, part], -math.inf)
            new_top = torch.maximum(top, s.amax(-1, keepdim=True))
            p, shrink = (s - new_top).exp(), (top - new_top).exp()
            total = total * shrink + p.sum(-1, keepdim=True)
            out, top = out * shrink + p @ v[..., part, :], new_top
        out = out / total
        ctx.save_for_backward(q, k, v, out, top, total, future)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, out, top, total, future = ctx.saved_tensors
        delta = (grad * out).sum(-1, keepdim=True)
        dq, dk, dv = 0, [], []
        for part in tiles(k.shape[-2], 16):
            s = scaled_scores(q, k[..., part, :]).masked_fill(future[:, part], -math.inf)
            p = (s - top).exp() / total
            ds = p * (grad @ v[..., part, :].mT - delta) / math.sqrt(q.shape[-1])
            dq = dq + ds @ k[..., part, :]
            dk.append(ds.mT @ q)
            dv.append(p.mT @ grad)
        return dq, torch.cat(dk, -2), torch.cat(dv, -2)


def tiled_causal_attention(q, k, v):
    return TiledCausalAttention.apply(q, k, v)


def tiled_causal_attention_reference(q, k, v):
    future = lags(q.shape[-2], k.shape[-2]) < 0
    return scaled_scores(q, k).masked_fill(future, -math.inf).softmax(-1) @ v


def build_tiled_causal_attention():
    args = (param(2, 2, 20, 8), param(2, 2, 20, 8), param(2, 2, 20, 8))
    return tiled_causal_attention, tiled_causal_attention_reference, args, {}


def sliding_window_attention(q, k, v, lookback=4):
    """Each position attends to itself and to the lookback positions before it."""
    lag, out = lags(q.shape[-2], q.shape[-2]), []
    for part in tiles(q.shape[-2], 16):
        keys = slice(max(part.start - lookback + 1, 0) // 16 * 16, part.stop)
        hidden = (lag[part, keys] < 0) | (lag[part, keys] > lookback)
        s = scaled_scores(q[..., part, :], k[..., keys, :]).masked_fill(hidden, -math.inf)
        out.append(s.softmax(-1) @ v[..., keys, :])
    return torch.cat(out, -2)


def sliding_window_attention_reference(q, k, v, lookback=4):
    lag = lags(q.shape[-2], q.shape[-2])
    return scaled_scores(q, k).masked_fill((lag < 0) | (lag > lookback), -math.inf).softmax(-1) @ v


def build_sliding_window_attention():
    args = (param(2, 24, 8), param(2, 24, 8), param(2, 24, 8))
    return sliding_window_attention, sliding_window_attention_reference, args, {"lookback": 4}


def doubling_scan(a, b):
    a, b, step = a.clone(), b.clone(), 1
    while step < b.shape[1]:
        b[:, step:] = b[:, step:] + a[:, step:] * b[:, :-step]
        a[:, step:] = a[:, step:] * a[:, :-step]
        step *= 2
    return b


class GatedScan(Function):
    """h[t] = gate[t] * h[t - 1] + x[t] along dimension 1, for gates of magnitude at most 1."""

    @staticmethod
    def forward(ctx, gate, x):
        if gate.shape != x.shape or (gate.abs() > 1).any():
            raise ValueError("expected one gate in [-1, 1] for each input")
        h = doubling_scan(gate, x)
        ctx.save_for_backward(gate, h)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, h = ctx.saved_tensors
        dx = doubling_scan(gate.roll(-1, 1).flip(1), grad.flip(1)).flip(1)
        return dx * torch.cat([torch.zeros_like(h[:, :1]), h[:, :-1]], 1), dx


def gated_scan(gate, x):
    return GatedScan.apply(gate, x)


def gated_scan_reference(gate, x):
    h, out = 0, []
    for t in range(x.shape[1]):
        h = gate[:, t] * h + x[:, t]
        out.append(h)
    return torch.stack(out, 1)


def build_gated_scan():
    return gated_scan, gated_scan_reference, (uniform(2, 9, 4), param(2, 9, 4)), {}


def alibi_attention(q, k, v):
    """Causal attention on [batch, heads, length, dim] with ALiBi slopes."""
    heads, lag = q.shape[1], lags(q.shape[2], k.shape[2])
    slope = torch.exp2(-8 / heads * torch.arange(1, heads + 1).to(q))
    bias = (-slope[:, None, None] * lag).masked_fill(lag < 0, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)


def alibi_attention_reference(q, k, v):
    heads, lag = q.shape[1], lags(q.shape[2], k.shape[2])
    n = 2 ** int(math.log2(heads))
    slopes = [2 ** (-8 * (i + 1) / n) for i in range(n)]
    slopes += [2 ** (-4 * (2 * i + 1) / n) for i in range(heads - n)]
    s = scaled_scores(q, k) - q.new_tensor(slopes)[:, None, None] * lag
    return s.masked_fill(lag < 0, -math.inf).softmax(-1) @ v


def build_alibi_attention():
    args = (param(1, 4, 6, 8), param(1, 4, 6, 8), param(1, 4, 6, 8))
    return alibi_attention, alibi_attention_reference, args, {}


class SinkAttention(Function):
    """Attention with one learned logit for each head that absorbs probability."""

    @staticmethod
    def forward(ctx, q, k, v, sink):
        s, sink = scaled_scores(q, k), sink[:, None, None]
        top = torch.maximum(s.amax(-1, keepdim=True), sink)
        p, rest = (s - top).exp(), (sink - top).exp()
        total = p.sum(-1, keepdim=True) + rest
        p = p / total
        ctx.save_for_backward(q, k, v, p, rest / total)
        return p @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, p, rest = ctx.saved_tensors
        dp = grad @ v.mT
        delta = (p * dp).sum(-1, keepdim=True)
        ds = p * (dp - delta) / math.sqrt(q.shape[-1])
        return ds @ k, ds.mT @ q, p.mT @ grad, -(rest * delta).sum((-1, -2))


def sink_attention(q, k, v, sink):
    return SinkAttention.apply(q, k, v, sink)


def sink_attention_reference(q, k, v, sink):
    s = scaled_scores(q, k)
    column = sink[:, None, None].expand(*s.shape[:-1], 1)
    return torch.cat([s, column], -1).softmax(-1)[..., :-1] @ v


def build_sink_attention():
    args = (param(2, 3, 5, 8), param(2, 3, 5, 8), param(2, 3, 5, 8), param(3))
    return sink_attention, sink_attention_reference, args, {}


def chunked_retention(q, k, v, decay=0.95):
    """Causal linear attention with exponential decay, one chunk at a time."""
    state, out = q.new_zeros(*k.shape[:-2], k.shape[-1], v.shape[-1]), []
    for part in tiles(q.shape[-2], 32):
        qc, kc, vc = (t[..., part, :] for t in (q, k, v))
        n = qc.shape[-2]
        at = torch.arange(n).to(q)[:, None]
        inner = (qc @ kc.mT * (decay ** (at - at.T).abs()).tril()) @ vc
        out.append(inner + (qc * decay ** (at + 1)) @ state)
        state = state + (kc * decay ** (n - 1 - at)).mT @ vc
    return torch.cat(out, -2)


def chunked_retention_reference(q, k, v, decay=0.95):
    lag = lags(q.shape[-2], q.shape[-2]).to(q)
    return (q @ k.mT * (decay ** lag.abs()).tril()) @ v


def build_chunked_retention():
    args = (param(2, 12, 4), param(2, 12, 4), param(2, 12, 4))
    return chunked_retention, chunked_retention_reference, args, {}


def latent_attention(q, latent, key_weight, value_weight):
    """Attention of [batch, heads, length, dim] queries over a [batch, length, rank] compressed cache."""
    absorbed = torch.einsum("bhtd,hrd->bhtr", q, key_weight) / math.sqrt(q.shape[-1])
    p = torch.einsum("bhtr,bsr->bhts", absorbed, latent).softmax(-1)
    return torch.einsum("bhts,bsr->bhtr", p, latent) @ value_weight


def latent_attention_reference(q, latent, key_weight, value_weight):
    return scaled_scores(q, latent[:, None] @ key_weight).softmax(-1) @ (latent[:, None] @ value_weight)


def build_latent_attention():
    args = (param(2, 3, 4, 8), param(2, 6, 5), param(3, 5, 8, scale=0.4), param(3, 5, 8))
    return latent_attention, latent_attention_reference, args, {}


class PairBiasAttention(Function):
    """Attention with a trained additive bias."""

    @staticmethod
    def forward(ctx, q, k, v, bias):
        p = (scaled_scores(q, k) + bias).softmax(-1)
        ctx.save_for_backward(q, k, v, p)
        return p @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, p = ctx.saved_tensors
        ds = softmax_vjp(p, grad @ v.mT) / math.sqrt(q.shape[-1])
        return ds @ k, ds.mT @ q, p.mT @ grad, ds


def pair_bias_attention(q, k, v, bias):
    return PairBiasAttention.apply(q, k, v, bias)


def pair_bias_attention_reference(q, k, v, bias):
    return (scaled_scores(q, k) + bias).softmax(-1) @ v


def build_pair_bias_attention():
    args = (param(2, 2, 5, 8), param(2, 2, 5, 8), param(2, 2, 5, 8), param(2, 5, 5))
    return pair_bias_attention, pair_bias_attention_reference, args, {}


class MergeAttentionStates(Function):
    """Combine the attention outputs of two disjoint sets of keys."""

    @staticmethod
    def forward(ctx, out_a, lse_a, out_b, lse_b):
        if out_a.shape != out_b.shape or not lse_a.shape == lse_b.shape == out_a.shape[:-1]:
            raise ValueError("expected two states of the same shape")
        wa, wb = (lse_a - lse_b).sigmoid(), (lse_b - lse_a).sigmoid()
        ctx.save_for_backward(out_a, out_b, wa, wb)
        return wa[..., None] * out_a + wb[..., None] * out_b, torch.logaddexp(lse_a, lse_b)

    @staticmethod
    @once_differentiable
    def backward(ctx, dout, dlse):
        out_a, out_b, wa, wb = ctx.saved_tensors
        gap = (dout * (out_a - out_b)).sum(-1) * wa * wb
        return dout * wa[..., None], dlse * wa + gap, dout * wb[..., None], dlse * wb - gap


def merge_attention_states(out_a, lse_a, out_b, lse_b):
    return MergeAttentionStates.apply(out_a, lse_a, out_b, lse_b)


def merge_attention_states_reference(out_a, lse_a, out_b, lse_b):
    lse = torch.stack([lse_a, lse_b])
    return (lse.softmax(0)[..., None] * torch.stack([out_a, out_b])).sum(0), lse.logsumexp(0)


def build_merge_attention_states():
    args = (param(4, 3, 8), param(4, 3), param(4, 3, 8), param(4, 3))
    return merge_attention_states, merge_attention_states_reference, args, {}
