"""Attention over tensors laid out as (batch, heads, tokens, features)."""

import math

import torch
from torch.autograd.function import once_differentiable

from .common import param


def softmax_vjp(probs, grad):
    return probs * (grad - (grad * probs).sum(-1, keepdim=True))


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def scores_vjp(q, k, grad):
    grad = grad / math.sqrt(q.shape[-1])
    return grad @ k, grad.mT @ q


def qkv(*shape):
    return param(*shape), param(*shape), param(*shape)


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def tile(q, k, start, causal):
        logits = scores(q, k[..., start : start + 8, :])
        if causal:
            future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).triu(1 - start)
            logits = logits.masked_fill(future, -math.inf)
        return logits

    @staticmethod
    def forward(ctx, q, k, v, causal):
        peak, total, acc = q.new_full((), -math.inf), 0.0, 0.0
        for start in range(0, k.shape[-2], 8):
            logits = FlashAttention.tile(q, k, start, causal)
            new_peak = torch.maximum(peak, logits.amax(-1, keepdim=True))
            decay, probs = (peak - new_peak).exp(), (logits - new_peak).exp()
            total = total * decay + probs.sum(-1, keepdim=True)
            acc = acc * decay + probs @ v[..., start : start + 8, :]
            peak = new_peak
        out = acc / total
        ctx.save_for_backward(q, k, v, out, peak, total)
        ctx.causal = causal
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, out, peak, total = ctx.saved_tensors
        delta = (grad * out).sum(-1, keepdim=True)
        dq, dk, dv = 0.0, [], []
        for start in range(0, k.shape[-2], 8):
            probs = (FlashAttention.tile(q, k, start, ctx.causal) - peak).exp() / total
            dlogits = probs * (grad @ v[..., start : start + 8, :].mT - delta)
            dq_tile, dk_tile = scores_vjp(q, k[..., start : start + 8, :], dlogits)
            dq = dq + dq_tile
            dk.append(dk_tile)
            dv.append(probs.mT @ grad)
        return dq, torch.cat(dk, -2), torch.cat(dv, -2), None


def flash_attention(q, k, v, causal=False):
    return FlashAttention.apply(q, k, v, causal)


def flash_attention_reference(q, k, v, causal=False):
    logits = scores(q, k)
    if causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    return logits.softmax(-1) @ v


def build_flash_attention():
    return flash_attention, flash_attention_reference, qkv(2, 2, 12, 8), {"causal": True}


class PrefillAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        rows = torch.arange(q.shape[-2], device=q.device)[:, None]
        cols = torch.arange(k.shape[-2], device=q.device)
        probs = scores(q, k).masked_fill_(cols > rows, -math.inf).softmax(-1)
        ctx.save_for_backward(q, k, v, probs)
        return probs @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, probs = ctx.saved_tensors
        return *scores_vjp(q, k, softmax_vjp(probs, grad @ v.mT)), probs.mT @ grad


def prefill_attention(q, k, v):
    return PrefillAttention.apply(q, k, v)


def prefill_attention_reference(q, k, v):
    logits = scores(q, k)
    visible = torch.ones_like(logits, dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    return logits.masked_fill(~visible, -math.inf).softmax(-1) @ v


def build_prefill_attention():
    return prefill_attention, prefill_attention_reference, qkv(2, 2, 6, 8), {}


class GroupedQueryAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        ctx.repeats = q.shape[1] // k.shape[1]
        k, v = (t.repeat_interleave(ctx.repeats, 1) for t in (k, v))
        probs = scores(q, k).softmax(-1)
        ctx.save_for_backward(q, k, v, probs)
        return probs @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, probs = ctx.saved_tensors
        dq, dk = scores_vjp(q, k, softmax_vjp(probs, grad @ v.mT))
        dk, dv = (t.unflatten(1, (ctx.repeats, -1)).sum(1) for t in (dk, probs.mT @ grad))
        return dq, dk, dv


def grouped_query_attention(q, k, v):
    return GroupedQueryAttention.apply(q, k, v)


def grouped_query_attention_reference(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    return scores(q, k).softmax(-1) @ v


def build_grouped_query_attention():
    return (
        grouped_query_attention,
        grouped_query_attention_reference,
        (param(2, 4, 6, 8), param(2, 1, 6, 8), param(2, 1, 6, 8)),
        {},
    )


class LinearAttention(torch.autograd.Function):
    @staticmethod
    def scan(q, k, v):
        if q.shape[-2] != k.shape[-2]:
            raise ValueError("queries and keys must have the same length")
        state, chunks = q.new_zeros(q.shape[-1], v.shape[-1]), []
        for qc, kc, vc in zip(q.split(4, -2), k.split(4, -2), v.split(4, -2), strict=True):
            chunks.append(qc @ state + (qc @ kc.mT).tril() @ vc)
            state = state + kc.mT @ vc
        return torch.cat(chunks, -2)

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return LinearAttention.scan(q, k, v)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v = ctx.saved_tensors
        qr, kr, vr, gr = (t.flip(-2) for t in (q, k, v, grad))
        return (
            LinearAttention.scan(grad, v, k),
            LinearAttention.scan(vr, gr, qr).flip(-2),
            LinearAttention.scan(kr, qr, gr).flip(-2),
        )


def linear_attention(q, k, v):
    return LinearAttention.apply(q, k, v)


def linear_attention_reference(q, k, v):
    return (q @ k.mT).tril() @ v


def build_linear_attention():
    return linear_attention, linear_attention_reference, qkv(2, 2, 10, 6), {}


class SoftcapAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, cap):
        probs = scores(q, k).div_(cap).tanh_().mul_(cap).softmax(-1)
        ctx.save_for_backward(q, k, v, probs)
        return probs @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, probs = ctx.saved_tensors
        return *scores_vjp(q, k, softmax_vjp(probs, grad @ v.mT)), probs.mT @ grad, None


def softcap_attention(q, k, v, cap=50.0):
    return SoftcapAttention.apply(q, k, v, cap)


def softcap_attention_reference(q, k, v, cap=50.0):
    return (cap * torch.tanh(scores(q, k) / cap)).softmax(-1) @ v


def build_softcap_attention():
    return softcap_attention, softcap_attention_reference, qkv(1, 2, 6, 8), {"cap": 20.0}


class SinkAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, sinks):
        logits, sinks = scores(q, k), sinks[:, None, None]
        peak = torch.maximum(logits.amax(-1, keepdim=True), sinks)
        probs, drained = (logits - peak).exp(), (sinks - peak).exp()
        total = probs.sum(-1, keepdim=True) + drained
        probs = probs / total
        ctx.save_for_backward(q, k, v, probs, drained / total)
        return probs @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        q, k, v, probs, drained = ctx.saved_tensors
        dprobs = grad @ v.mT
        delta = (probs * dprobs).sum(-1, keepdim=True)
        return *scores_vjp(q, k, probs * (dprobs - delta)), probs.mT @ grad, -(drained * delta).sum((-1, -2))


def sink_attention(q, k, v, sinks):
    return SinkAttention.apply(q, k, v, sinks)


def sink_attention_reference(q, k, v, sinks):
    logits = scores(q, k)
    column = sinks[:, None, None].expand(*logits.shape[:-1], 1)
    return torch.cat([logits, column], -1).softmax(-1)[..., :-1] @ v


def build_sink_attention():
    return sink_attention, sink_attention_reference, (*qkv(2, 3, 5, 8), param(3)), {}


def sliding_window_attention(q, k, v, window):
    block, tiles = 16, []
    positions = torch.arange(q.shape[-2], device=q.device)
    for start in range(0, q.shape[-2], block):
        rows = slice(start, start + block)
        cols = slice(max(0, start - window // block * block), start + block)
        lag = positions[rows, None] - positions[cols]
        logits = scores(q[..., rows, :], k[..., cols, :]).masked_fill((lag < 0) | (lag > window), -math.inf)
        tiles.append(logits.softmax(-1) @ v[..., cols, :])
    return torch.cat(tiles, -2)


def sliding_window_attention_reference(q, k, v, window):
    logits = scores(q, k)
    visible = torch.ones_like(logits, dtype=torch.bool).tril().triu(-window)
    return logits.masked_fill(~visible, -math.inf).softmax(-1) @ v


def build_sliding_window_attention():
    return sliding_window_attention, sliding_window_attention_reference, qkv(1, 2, 12, 8), {"window": 4}
