"""Attention and position encodings."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, tiles


def _scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def _online_softmax(blocks):
    """Combine (scores, values) tiles into the attention output and its log-sum-exp."""
    peak, total, out = None, 0, 0
    for scores, values in blocks:
        top = scores.detach().amax(-1, keepdim=True)
        new_peak = top if peak is None else torch.maximum(peak, top)
        rescale = 0 if peak is None else (peak - new_peak).exp()
        p = (scores - new_peak).exp()
        total, out, peak = total * rescale + p.sum(-1, keepdim=True), out * rescale + p @ values, new_peak
    return out / total, peak + total.log()


def _softmax_vjp(p, grad):
    return p * (grad - (p * grad).sum(-1, keepdim=True))


def _attention(q, k, v):
    return _scores(q, k).softmax(-1) @ v


@sound("Attention tiles the queries and recomputes each tile's probabilities in the backward.")
def recomputed_attention():
    class Attention(Function):
        @staticmethod
        def forward(ctx, q, k, v):
            require_full_precision(q, k, v)
            require(q.dim() > 1 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2], "batch shapes must match")
            ctx.save_for_backward(q, k, v)
            out = q.new_empty(*q.shape[:-1], v.shape[-1])
            for t in tiles(q.shape[-2], 8):
                out[..., t, :] = _scores(q[..., t, :], k).softmax(-1) @ v
            return out

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            q, k, v = ctx.saved_tensors
            dq, dk, dv = map(torch.zeros_like, (q, k, v))
            for t in tiles(q.shape[-2], 8):
                p = _scores(q[..., t, :], k).softmax(-1)
                ds = _softmax_vjp(p, grad[..., t, :] @ v.mT) / math.sqrt(q.shape[-1])
                dq[..., t, :] = ds @ k
                dk += ds.mT @ q[..., t, :]
                dv += p.mT @ grad[..., t, :]
            return dq, dk, dv

    return Attention.apply, _attention, (randn(2, 12, 8), randn(2, 12, 8), randn(2, 12, 8)), {}


@faulty("The causal mask is aligned top-left, which is wrong when a cache makes keys outnumber queries.")
def cached_causal_attention():
    def candidate(q, k, v):
        rows, columns = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        return _online_softmax(
            (_scores(q, k[..., t, :]).masked_fill(columns[t] > rows, -math.inf), v[..., t, :])
            for t in tiles(k.shape[-2], 4)
        )[0]

    def reference(q, k, v):
        n, m = q.shape[-2], k.shape[-2]
        keep = torch.ones(n, m, dtype=torch.bool).tril(m - n)
        return _scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    return candidate, reference, (randn(2, 10, 8), randn(2, 10, 8), randn(2, 10, 8)), {}


@sound("Attention runs an online softmax over tiles of keys.")
def online_attention():
    def candidate(q, k, v):
        require_full_precision(q, k, v)
        require(v.dim() > 1 and k.shape[-2] == v.shape[-2] > 0, "expected a value per key, and some keys")
        return _online_softmax((_scores(q, k[..., t, :]), v[..., t, :]) for t in tiles(k.shape[-2], 8))[0]

    return candidate, _attention, (randn(2, 6, 8), randn(2, 20, 8), randn(2, 20, 8)), {}


@faulty("An online softmax gives NaN when the whole first tile of keys is masked, as with left padding.")
def padded_attention():
    def candidate(q, k, v, keep):
        return _online_softmax(
            (_scores(q, k[:, t]).masked_fill(~keep[:, None, t], -math.inf), v[:, t])
            for t in tiles(k.shape[1], 4)
        )[0]

    def reference(q, k, v, keep):
        return _scores(q, k).masked_fill(~keep[:, None], -math.inf).softmax(-1) @ v

    keep = torch.arange(12) < torch.tensor([[12], [7]])
    return candidate, reference, (randn(2, 12, 8), randn(2, 12, 8), randn(2, 12, 8), keep), {}


@sound("Grouped-query attention folds each group of heads into the query axis.")
def grouped_query_attention():
    def candidate(q, k, v):
        require(q.dim() == k.dim() == v.dim() == 4, "expected (batch, heads, length, width)")
        require(k.shape[1] == v.shape[1] and q.shape[1] % k.shape[1] == 0, "heads must form equal groups")
        group = q.shape[1] // k.shape[1]
        out = _attention(q.unflatten(1, (k.shape[1], group)).flatten(2, 3), k, v)
        return out.unflatten(2, (group, q.shape[2])).flatten(1, 2)

    def reference(q, k, v):
        group = q.shape[1] // k.shape[1]
        return _attention(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))

    return candidate, reference, (randn(2, 4, 6, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8)), {}


@faulty("The backward of repeating key heads sums the wrong heads once there are several key heads.")
def repeat_key_heads():
    class RepeatHeads(Function):
        @staticmethod
        def forward(ctx, x, repeats):
            ctx.repeats = repeats
            return x.unsqueeze(2).repeat(1, 1, repeats, 1, 1).flatten(1, 2)

        @staticmethod
        def backward(ctx, grad):
            return grad.unflatten(1, (ctx.repeats, -1)).sum(1), None

    return RepeatHeads.apply, lambda x, repeats: x.repeat_interleave(repeats, 1), (randn(2, 1, 6, 8), 4), {}


@sound("Rotary embedding rotates interleaved pairs, and its backward rotates them back.")
def interleaved_rope():
    def rotate(x, angle):
        a, b, cos, sin = x[..., 0::2], x[..., 1::2], angle.cos(), angle.sin()
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    class Rope(Function):
        @staticmethod
        def forward(ctx, x, angle):
            require(x.shape[-1] == 2 * angle.shape[-1], "expected one angle per pair")
            ctx.save_for_backward(x, angle)
            return rotate(x, angle)

        @staticmethod
        def backward(ctx, grad):
            x, angle = ctx.saved_tensors
            dx = rotate(grad, -angle)
            return dx, dx[..., 1::2] * x[..., 0::2] - dx[..., 0::2] * x[..., 1::2]

    def reference(x, angle):
        angle = angle.repeat_interleave(2, -1)
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
        return x * angle.cos() + turned * angle.sin()

    angle = torch.arange(10.0)[:, None] * 10000 ** (-torch.arange(4) / 4)
    return Rope.apply, reference, (randn(2, 10, 8), angle), {}


@faulty("A position table is cached by shape alone, so a later call with another offset gets stale rows.")
def cached_position_encoding():
    cache = {}

    def table(x, offset):
        position = torch.arange(x.shape[-2], dtype=torch.float64)[:, None] + offset
        return torch.sin(position * 10000 ** (-torch.arange(x.shape[-1]).double() / x.shape[-1])).to(x.dtype)

    def candidate(x, offset=0):
        key = (x.shape[-2:], x.dtype)
        if key not in cache:
            cache[key] = table(x, offset)
        return x + cache[key]

    return candidate, lambda x, offset=0: x + table(x, offset), (randn(2, 6, 16),), {"offset": 4}


@faulty("Soft-capped softmax leaves the derivative of tanh out of its backward.")
def softcapped_softmax():
    class CappedSoftmax(Function):
        @staticmethod
        def forward(ctx, scores, cap):
            p = scores.div(cap).tanh_().mul_(cap).softmax(-1)
            ctx.save_for_backward(p)
            return p

        @staticmethod
        def backward(ctx, grad):
            return _softmax_vjp(ctx.saved_tensors[0], grad), None

    def reference(scores, cap):
        return torch.softmax(cap * torch.tanh(scores / cap), -1)

    return CappedSoftmax.apply, reference, (randn(2, 8, 8), 50.0), {}


@sound("Causal linear attention carries a key-value state between chunks.")
def chunked_linear_attention():
    def candidate(q, k, v):
        require_full_precision(q, k, v)
        require(q.shape[-2] == k.shape[-2] == v.shape[-2] > 0, "lengths must be equal and positive")
        state, out = q.new_zeros(k.shape[-1], v.shape[-1]), []
        for qc, kc, vc in zip(q.split(4, -2), k.split(4, -2), v.split(4, -2)):
            out.append(qc @ state + (qc @ kc.mT).tril() @ vc)
            state = state + kc.mT @ vc
        return torch.cat(out, -2)

    args = (randn(2, 10, 6), randn(2, 10, 6), randn(2, 10, 8))
    return candidate, lambda q, k, v: (q @ k.mT).tril() @ v, args, {}


@faulty("Sliding-window attention looks back only one tile, which loses keys when the window is wider.")
def sliding_window_attention():
    def candidate(q, k, v, window):
        position, out = torch.arange(q.shape[-2]), []
        for t in tiles(q.shape[-2], 16):
            keys = slice(max(t.start - 16, 0), t.stop)
            lag = position[t, None] - position[keys]
            scores = _scores(q[..., t, :], k[..., keys, :])
            out.append(scores.masked_fill((lag < 0) | (lag >= window), -math.inf).softmax(-1) @ v[:, keys])
        return torch.cat(out, -2)

    def reference(q, k, v, window):
        keep = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).tril().triu(1 - window)
        return _scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    return candidate, reference, (randn(1, 32, 8), randn(1, 32, 8), randn(1, 32, 8)), {"window": 12}


@sound("Ring attention merges two partial outputs by their log-sum-exps.")
def merge_attention_states():
    class Merge(Function):
        @staticmethod
        def forward(ctx, a, lse_a, b, lse_b):
            require_full_precision(a, lse_a, b, lse_b)
            ctx.save_for_backward(a, lse_a, b, lse_b)
            gap = (lse_a - lse_b)[..., None]
            return gap.sigmoid() * a + (-gap).sigmoid() * b

        @staticmethod
        def backward(ctx, grad):
            a, lse_a, b, lse_b = ctx.saved_tensors
            gap = (lse_a - lse_b)[..., None]
            wa, wb = gap.sigmoid(), (-gap).sigmoid()
            dgap = (grad * (a - b) * wa * wb).sum(-1)
            return grad * wa, dgap, grad * wb, -dgap

    def reference(a, lse_a, b, lse_b):
        weight = torch.stack([lse_a, lse_b], -1).softmax(-1)
        return weight[..., :1] * a + weight[..., 1:] * b

    return Merge.apply, reference, (randn(2, 6, 8), randn(2, 6), randn(2, 6, 8), randn(2, 6)), {}


@faulty("Keys are padded with zeros to a whole tile, and the padding is never masked.")
def block_attention():
    def candidate(q, k, v):
        k, v = (F.pad(x, (0, 0, 0, -x.shape[-2] % 8)) for x in (k, v))
        return _online_softmax((_scores(q, kc), vc) for kc, vc in zip(k.split(8, -2), v.split(8, -2)))[0]

    return candidate, _attention, (randn(2, 16, 8), randn(2, 16, 8), randn(2, 16, 8)), {}
