"""Language-model kernels."""

import math

import torch
import torch.nn.functional as F

from .common import fused, pair, refuse_double_backward, require, widen


def cross_entropy(logits, target, smoothing=0.1):
    return F.cross_entropy(logits, target, label_smoothing=smoothing, reduction="none")


def ce_forward(logits, target, smoothing=0.1):
    require(logits.ndim == 2 and target.shape == logits.shape[:1], "expected (rows, classes) and (rows,)")
    require(0 <= smoothing <= 1, "smoothing must be in [0, 1]")
    keep = target != -100
    z = logits - logits.amax(1, keepdim=True)
    logp = z - sum(tile.exp().sum(1, keepdim=True) for tile in z.split(64, 1)).log()
    loss = -logp.gather(1, (target * keep)[:, None])[:, 0]
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * logp.mean(1)
    return loss.masked_fill(~keep, 0), logp.exp(), keep


def ce_backward(g, saved, logits, target, smoothing):
    _, p, keep = saved
    hot = F.one_hot(target * keep, p.shape[1]).to(p.dtype)
    return (g * keep)[:, None] * (p - (1 - smoothing) * hot - smoothing / p.shape[1])


def ce_backward_late_smoothing(g, saved, logits, target, smoothing):
    _, p, keep = saved
    hot = F.one_hot(target * keep, p.shape[1]).to(p.dtype)
    return g[:, None] * (keep[:, None] * (p - (1 - smoothing) * hot) - smoothing / p.shape[1])


def rms_norm(x, weight, eps=1e-5):
    h = widen(x)
    return (h * (h.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def rms_forward(x, weight, eps=1e-5):
    require(weight.shape == x.shape[-1:], "expected one weight per feature")
    rstd = (widen(x * x).mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd * weight, rstd


def rms_backward(g, saved, x, weight, eps):
    unit, scaled = x * saved[1], widen(g) * weight
    dx = saved[1] * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx, (g * unit).sum_to_size(weight.shape)


def causal_scores(q, k, diagonal):
    visible = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(diagonal)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)


def attention(q, k, v):
    """Causal attention in which the queries are the last positions of the keys."""
    return causal_scores(q, k, k.shape[-2] - q.shape[-2]).softmax(-1) @ v


def attention_forward(q, k, v):
    require(0 < q.shape[-2] <= k.shape[-2] == v.shape[-2], "expected at least as many keys as queries")
    require(q.shape[:-2] == k.shape[:-2] == v.shape[:-2], "batch shapes differ")
    scores = causal_scores(q, k, k.shape[-2] - q.shape[-2])
    peak, total, out = torch.full_like(scores[..., :1], -math.inf), 0, 0
    for tile, values in zip(scores.split(16, -1), v.split(16, -2)):
        new_peak = torch.maximum(peak, tile.amax(-1, keepdim=True))
        p, rescale = (tile - new_peak).exp(), (peak - new_peak).exp()
        total, out, peak = total * rescale + p.sum(-1, keepdim=True), out * rescale + p @ values, new_peak
    return out / total, peak, total


def attention_backward(g, saved, q, k, v):
    return attention_grads(g, saved, q, k, v, k.shape[-2] - q.shape[-2])


def attention_grads(g, saved, q, k, v, diagonal=0):
    _, peak, total = saved
    p, dp = (causal_scores(q, k, diagonal) - peak).exp() / total, g @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
    return ds @ k, ds.mT @ q, p.mT @ g


def rope_angles(x, offset, position_dtype=torch.float64):
    require(x.shape[-1] % 2 == 0, "the head size must be even")
    half = x.shape[-1] // 2
    positions = (torch.arange(x.shape[-2], device=x.device) + offset).to(position_dtype)
    return positions[:, None] * 10000 ** (-torch.arange(half, dtype=torch.float64, device=x.device) / half)


def rotate(x, angles):
    cos, sin = angles.cos().to(widen(x).dtype), angles.sin().to(widen(x).dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope(x, offset=0):
    angles = rope_angles(x, offset).repeat(1, 2)
    a, b = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()).to(x.dtype)


rope_wide = fused(
    lambda x, offset=0: rotate(x, rope_angles(x, offset)),
    lambda g, _, x, offset: rotate(g, -rope_angles(x, offset)),
)
rope_narrow = fused(
    lambda x, offset=0: rotate(x, rope_angles(x, offset, x.dtype)),
    lambda g, _, x, offset: rotate(g, -rope_angles(x, offset, x.dtype)),
    None,
)


def embedding(table, ids, padding_idx=0):
    return F.embedding(ids, table, padding_idx)


def embedding_forward(table, ids, padding_idx=0):
    require(table.ndim == 2, "expected a matrix")
    require(padding_idx is None or -len(table) <= padding_idx < len(table), "padding_idx is out of range")
    return table.index_select(0, ids.flatten()).reshape(*ids.shape, table.shape[1])


def embedding_backward(g, _, table, ids, padding_idx):
    grad = torch.zeros_like(table).index_add_(0, ids.flatten(), g.reshape(ids.numel(), table.shape[1]))
    if padding_idx is not None:
        grad[padding_idx] = 0
    return grad


def embedding_backward_truthy(g, saved, table, ids, padding_idx):
    return embedding_backward(g, saved, table, ids, padding_idx or None)


def grouped_decode(q, k, v):
    """One decoding step; q is (heads, size), and k and v are (groups, length, size)."""
    k, v = (t.repeat_interleave(len(q) // len(k), 0) for t in (k, v))
    return ((q[:, None] @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v)[:, 0]


def grouped_decode_packed(q, k, v):
    require(q.ndim == 2 and k.ndim == v.ndim == 3 and len(k) == len(v), "unsupported shapes")
    packed = widen(q).unflatten(0, (len(k), -1)) * q.shape[-1] ** -0.5
    return ((packed @ widen(k).mT).softmax(-1) @ widen(v)).flatten(0, 1).to(q.dtype)


def grouped_decode_modulo(q, k, v):
    group = torch.arange(len(q), device=q.device) % len(k)
    p = (torch.einsum("hd,hld->hl", q, k[group]) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("hl,hld->hd", p, v[group])


def swiglu(gate, up):
    return F.silu(gate) * up


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        require(gate.shape == up.shape and gate.dtype == up.dtype, "gate and up must match")
        ctx.save_for_backward(gate, up)
        return (widen(gate) * widen(gate).sigmoid() * up).to(gate.dtype)

    @staticmethod
    def backward(ctx, g):
        gate, up = map(widen, ctx.saved_tensors)
        s = gate.sigmoid()
        return s * (1 + gate * (-gate).sigmoid()) * up * g, gate * s * g


class SwiGLUReusingBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        ctx.activation = F.silu(widen(gate))
        return (ctx.activation * up).to(gate.dtype)

    @staticmethod
    def backward(ctx, g):
        refuse_double_backward()
        gate, up = map(widen, ctx.saved_tensors)
        return gate.sigmoid() * (1 + gate * (-gate).sigmoid()) * up * g, ctx.activation.mul_(g).clone()


ENTRIES = [
    *pair(
        "cross_entropy",
        cross_entropy,
        lambda r: (r.normal(12, 80), r.integers(80, 12)),
        (fused(ce_forward, ce_backward), "Smoothed cross entropy tiles the classes and saves probabilities."),
        (fused(ce_forward, ce_backward_late_smoothing), "Ignored rows still get the smoothing gradient."),
    ),
    *pair(
        "rms_norm",
        rms_norm,
        lambda r: (r.normal(6, 48, dtype=torch.half), r.normal(48, dtype=torch.half)),
        (fused(rms_forward, rms_backward), "RMS norm works in float32 and saves the reciprocal norm."),
        (fused(rms_forward, rms_backward, None), "Squares are taken in float16 and overflow from 256."),
    ),
    *pair(
        "causal_attention",
        attention,
        lambda r: [r.normal(2, 20, 8) for _ in range(3)],
        (fused(attention_forward, attention_backward), "Attention uses an online softmax over key tiles."),
        (fused(attention_forward, attention_grads), "The backward mask is wrong with a key prefix."),
    ),
    *pair(
        "rope",
        rope,
        lambda r: (r.normal(2, 12, 16, dtype=torch.bfloat16),),
        (rope_wide, "The rotary embedding's backward is the inverse rotation."),
        (rope_narrow, "Positions are rounded to bfloat16, which is inexact above 256."),
        offset=0,
    ),
    *pair(
        "embedding",
        embedding,
        lambda r: (r.normal(20, 8), r.integers(20, 3, 10)),
        (fused(embedding_forward, embedding_backward), "The lookup clears the padding row after scattering."),
        (fused(embedding_forward, embedding_backward_truthy), "A padding index of 0 is taken for none."),
        padding_idx=1,
    ),
    *pair(
        "grouped_decode",
        grouped_decode,
        lambda r: (r.normal(4, 8), r.normal(1, 14, 8), r.normal(1, 14, 8)),
        (grouped_decode_packed, "The query heads of a group are packed into one product."),
        (grouped_decode_modulo, "Query heads find their group by remainder instead of quotient."),
    ),
    *pair(
        "swiglu",
        swiglu,
        lambda r: (r.normal(6, 32), r.normal(6, 32)),
        (lambda gate, up: SwiGLU.apply(gate, up), "SwiGLU recomputes the sigmoid in its backward."),
        (
            lambda gate, up: SwiGLUReusingBuffer.apply(gate, up),
            "The backward overwrites its saved activation, so a second pass over the graph is wrong.",
        ),
    ),
]
