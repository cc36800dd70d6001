"""Attention variants."""

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, sound, tiles, up

NEG = float("-inf")


def online(q, k, v, keep, scale, block=8, guard=True):
    """Online softmax over key tiles; returns the output and the log-sum-exp."""
    top = q.new_full((*q.shape[:-1], 1), NEG)
    total, acc = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for t in tiles(k.shape[-2], block):
        s = (q @ k[..., t, :].mT * scale).masked_fill(~keep[..., t], NEG)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        shift = new.masked_fill(new == NEG, 0) if guard else new
        p, alpha = (s - shift).exp(), (top - shift).exp()
        total, acc, top = total * alpha + p.sum(-1, keepdim=True), acc * alpha + p @ v[..., t, :], new
    empty = total == 0
    return acc / total.masked_fill(empty, 1), (top + total.log()).masked_fill(empty, 0)


def recompute_grads(q, k, v, keep, scale, g):
    p = (q @ k.mT * scale).masked_fill(~keep, NEG).softmax(-1).masked_fill(~keep, 0)
    dp = g @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
    return ds @ k, ds.mT @ q, p.mT @ g


def plain(q, k, v, keep, scale=None):
    """Reference attention; a query that sees no key gives zero."""
    s = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    live = keep.any(-1, keepdim=True)
    return (s.masked_fill(~keep & live, NEG).softmax(-1) * live) @ v


def flash(bug, b=2, n=16, m=16, d=8, causal=True):
    def forward(ctx, q, k, v, causal, scale):
        n, m = q.shape[-2], k.shape[-2]
        keep = torch.ones(n, m, dtype=torch.bool)
        if causal:
            keep = torch.arange(m) <= torch.arange(n)[:, None] + (0 if bug == "align" else m - n)
        ctx.save_for_backward(q, k, v, keep)
        ctx.scale = q.shape[-1] ** -0.5 if bug == "scale" else scale
        if bug == "tail":
            k, v = (F.pad(t, (0, 0, 0, -m % 8)) for t in (k, v))
            keep = F.pad(keep, (0, -m % 8), value=not causal)
        return online(up(q), up(k), up(v), keep, scale)[0].to(q.dtype)

    def backward(ctx, g):
        q, k, v, keep = ctx.saved_tensors
        return *recompute_grads(up(q), up(k), up(v), keep, ctx.scale, up(g)), None, None

    apply = kernel("FlashAttention", forward, backward)

    def fn(q, k, v, causal=False, scale=None):
        return apply(q, k, v, causal, q.shape[-1] ** -0.5 if scale is None else scale)

    def reference(q, k, v, causal=False, scale=None):
        keep = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
        return plain(q, k, v, keep.tril(k.shape[-2] - q.shape[-2]) if causal else keep, scale)

    return fn, reference, (leaf(b, 2, n, d), leaf(b, 2, m, d), leaf(b, 2, m, d)), {"causal": causal}


def grouped(bug, kv=2, group=2, n=12, d=8):
    def forward(ctx, q, k, v):
        if q.shape[1] % k.shape[1]:
            raise ValueError("query heads must be a multiple of key heads")
        h = torch.arange(q.shape[1])
        ctx.head = h % k.shape[1] if bug else h // (q.shape[1] // k.shape[1])
        ctx.keep = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
        ctx.save_for_backward(q, k, v)
        out, _ = online(up(q), up(k)[:, ctx.head], up(v)[:, ctx.head], ctx.keep, q.shape[-1] ** -0.5)
        return out.to(q.dtype)

    def backward(ctx, g):
        q, k, v = map(up, ctx.saved_tensors)
        dq, dk, dv = recompute_grads(q, k[:, ctx.head], v[:, ctx.head], ctx.keep, q.shape[-1] ** -0.5, up(g))
        return dq, *(torch.zeros_like(t).index_add_(1, ctx.head, dt) for t, dt in ((k, dk), (v, dv)))

    def reference(q, k, v):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    args = leaf(2, kv * group, n, d), leaf(2, kv, n, d), leaf(2, kv, n, d)
    return kernel("GroupedQuery", forward, backward), reference, args, {}


def padded(bug, b=3, n=20, d=8):
    def forward(ctx, q, k, v, mask):
        ctx.save_for_backward(q, k, v, mask)
        return online(up(q), up(k), up(v), mask[:, None], q.shape[-1] ** -0.5, guard=not bug)[0].to(q.dtype)

    def backward(ctx, g):
        q, k, v, mask = ctx.saved_tensors
        return *recompute_grads(up(q), up(k), up(v), mask[:, None], q.shape[-1] ** -0.5, up(g)), None

    def reference(q, k, v, mask):
        return plain(q, k, v, mask[:, None])

    mask = torch.arange(n) < torch.randint(n // 2 + 1, n + 1, (b, 1))
    args = leaf(b, n, d), leaf(b, n, d), leaf(b, n, d), mask
    return kernel("KeyPadding", forward, backward), reference, args, {}


def softcap(bug, n=12, d=16):
    def forward(ctx, q, k, v, cap):
        ctx.save_for_backward(q, k, v)
        ctx.cap = cap
        t = (up(q) @ up(k).mT * (q.shape[-1] ** -0.5 / cap)).tanh()
        return ((cap * t).softmax(-1) @ up(v)).to(q.dtype)

    def backward(ctx, g):
        q, k, v = map(up, ctx.saved_tensors)
        scale = q.shape[-1] ** -0.5
        t = (q @ k.mT * (scale / ctx.cap)).tanh()
        p, dp = (ctx.cap * t).softmax(-1), up(g) @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        if not bug:
            ds = ds * (1 - t * t)
        return ds @ k, ds.mT @ q, p.mT @ up(g), None

    def reference(q, k, v, cap):
        return (cap * torch.tanh(q @ k.mT / q.shape[-1] ** 0.5 / cap)).softmax(-1) @ v

    args = *(leaf(2, n, d, dtype=torch.bfloat16) for _ in range(3)), 50.0
    return kernel("SoftCap", forward, backward), reference, args, {}


def sliding(bug, n=24, d=8, window=8):
    def fn(q, k, v, window):
        if window < 1:
            raise ValueError("window must be positive")
        out, pos = [], torch.arange(q.shape[-2])
        for t in tiles(q.shape[-2], 8):
            back = window // 8 if bug else -(-window // 8)
            seen = slice(max(0, t.start - 8 * back), t.stop)
            gap = pos[t, None] - pos[seen]
            s = up(q[..., t, :]) @ up(k[..., seen, :]).mT * q.shape[-1] ** -0.5
            out.append(s.masked_fill((gap < 0) | (gap >= window), NEG).softmax(-1) @ up(v[..., seen, :]))
        return torch.cat(out, -2).to(q.dtype)

    def reference(q, k, v, window):
        return plain(q, k, v, torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril().triu(1 - window))

    return fn, reference, (leaf(2, n, d), leaf(2, n, d), leaf(2, n, d)), {"window": window}


def linear(bug, n=20, d=6):
    def chunked(q, k, v):
        state, out = q.new_zeros(*q.shape[:-2], k.shape[-1], v.shape[-1]), v.new_empty(v.shape)
        for t in tiles(q.shape[-2], 8):
            a, b, c = q[..., t, :], k[..., t, :], v[..., t, :]
            out[..., t, :] = a @ state + (a @ b.mT).tril() @ c
            state = state + b.mT @ c
        return out

    def reverse(*tensors):
        return chunked(*(t.flip(-2) for t in tensors)).flip(-2)

    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return chunked(up(q), up(k), up(v)).to(q.dtype)

    def backward(ctx, g):
        q, k, v, g = map(up, (*ctx.saved_tensors, g))
        return chunked(g, v, k), reverse(v, g, q), reverse(k, q, g)

    def reference(q, k, v):
        return (q @ k.mT).tril() @ v

    return kernel("LinearAttention", forward, backward), reference, tuple(leaf(2, n, d) for _ in "qkv"), {}


def paged(bug, b=3, pages=3, size=4, d=8):
    def fn(q, keys, values, table, lengths):
        out, size = q.new_zeros(q.shape[0], values.shape[-1]), keys.shape[1]
        for i in range(len(q)):
            parts, lses = [], []
            for j, t in enumerate(tiles(min(int(lengths[i]), table.shape[1] * size), size)):
                page = (table[i, 0] + j) % len(keys) if bug else table[i, j]
                s = up(keys[page, : t.stop - t.start]) @ up(q[i]) * q.shape[-1] ** -0.5
                parts.append(s.softmax(0) @ up(values[page, : t.stop - t.start]))
                lses.append(s.logsumexp(0))
            if parts:
                out[i] = torch.stack(lses).softmax(0) @ torch.stack(parts)
        return out

    def reference(q, keys, values, table, lengths):
        k, v = keys[table].flatten(1, 2), values[table].flatten(1, 2)
        return plain(q[:, None], k, v, torch.arange(k.shape[1]) < lengths[:, None, None])[:, 0]

    keys, values = torch.randn(2, b * pages, size, d)
    table = torch.arange(b * pages).view(b, pages)
    lengths = torch.randint(pages * size // 2 + 1, pages * size + 1, (b,))
    return fn, reference, (torch.randn(b, d), keys.clone(), values.clone(), table, lengths), {}


ENTRIES = [
    sound("flash_online", flash, "Online softmax over key tiles; the backward recomputes probabilities."),
    faulty("flash_decode", flash, "align", "The causal mask is top-left aligned when lengths differ."),
    faulty("flash_scaled", flash, "scale", "The backward uses the default scale whatever is passed."),
    faulty(
        "flash_encoder",
        flash,
        "tail",
        "Padding keys in the last tile are not masked.",
        causal=False,
        n=12,
        m=12,
    ),
    sound("gqa", grouped, "Indexes shared heads and sums their gradients."),
    faulty("gqa_shared", grouped, "modulo", "Maps heads by modulo; right only for MQA and MHA.", kv=1),
    sound("key_padding", padded, "Guards the running maximum on fully masked tiles."),
    faulty("key_padding_tiled", padded, "guard", "NaN when the first key tile is all masked (left padding)."),
    sound("softcap", softcap, "Recomputes the capped scores in float32."),
    faulty("softcap_fused", softcap, "tanh", "The backward omits tanh's derivative; shows on large scores."),
    sound("sliding_window", sliding, "Skips only tiles that lie wholly outside the window."),
    faulty("local_attention", sliding, "floor", "Skips a needed tile when the window is not tile aligned."),
    sound("linear_attention", linear, "Chunked form with a carried state, in both directions."),
    sound("paged_decode", paged, "Splits by page and merges by log-sum-exp."),
    faulty("paged_prefetch", paged, "table", "Assumes that a sequence's pages are consecutive."),
]
