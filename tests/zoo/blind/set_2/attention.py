"""Flash-style attention on (batch, heads, length, dim). Causal masks align at the last key."""

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, INF, finite_or_zero, kernel, randn, require, tiles, wide, widen
from .entry import faulty, sound

QUERY_TILE, KEY_TILE = 128, 32


def reference(q, k, v, causal=False, window=None, softcap=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    n, m = scores.shape[-2:]
    seen = torch.ones(n, m, dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril(m - n)
    if window is not None:
        seen = seen.triu(m - n - window + 1)
    return scores.masked_fill(~seen, -INF).softmax(-1) @ v


def _scores(q, k, i, j, causal, window, softcap):
    """Return one tile's masked scores and their slope with respect to q.k."""
    slope = q.shape[-1] ** -0.5
    scores = q[:, :, i] @ k[:, :, j].mT * slope
    if softcap is not None:
        squashed = torch.tanh(scores / softcap)
        scores, slope = softcap * squashed, slope * (1 - squashed**2)
    if causal:
        query = torch.arange(i.start, i.stop, device=q.device) + k.shape[2] - q.shape[2]
        age = query[:, None] - torch.arange(j.start, j.stop, device=q.device)
        scores = scores.masked_fill((age < 0) | (age >= (window or k.shape[2])), -INF)
    return scores, slope


def _key_tiles(i, n, m, causal, window):
    first = max(0, i.start + m - n - window + 1) // KEY_TILE * KEY_TILE if window else 0
    return tiles(i.stop + m - n if causal else m, KEY_TILE, first)


@kernel
class Flash(torch.autograd.Function):
    def forward(ctx, q, k, v, causal, window, softcap, fault):
        inputs = q, k, v
        head = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
        q, k, v = widen(q, k[:, head], v[:, head])
        if fault == "tail" and not causal:
            k, v = (F.pad(t, (0, 0, 0, -t.shape[2] % KEY_TILE)) for t in (k, v))
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        peak, total = q.new_full((*q.shape[:3], 1), -INF), q.new_zeros(*q.shape[:3], 1)
        for i in tiles(q.shape[2], QUERY_TILE):
            for j in _key_tiles(i, q.shape[2], k.shape[2], causal, window):
                scores, _ = _scores(q, k, i, j, causal, window, softcap)
                new_peak = torch.maximum(peak[:, :, i], scores.amax(-1, keepdim=True))
                base = finite_or_zero(new_peak)
                p, rescale = (scores - base).exp(), (peak[:, :, i] - base).exp()
                total[:, :, i] = total[:, :, i] * rescale + p.sum(-1, keepdim=True)
                out[:, :, i] = out[:, :, i] * rescale + p @ v[:, :, j]
                peak[:, :, i] = new_peak
        out = out / total
        ctx.save_for_backward(*inputs, out, peak, total, head)
        ctx.options = causal, window, softcap, fault
        return out.to(inputs[0].dtype)

    def backward(ctx, grad):
        q, k, v, out, peak, total, head = ctx.saved_tensors
        causal, window, softcap, fault = ctx.options
        (batch, heads, n, _), (_, kv_heads, m, _) = q.shape, k.shape
        q, k, v, grad = widen(q, k[:, head], v[:, head], grad)
        delta = (grad * out).sum(-1).flatten()
        head_stride = min(n, QUERY_TILE) if fault == "head offset" else n
        starts = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1) * head_stride
        if fault == "window edge" and window:
            window += 1
        dq, dk, dv = (torch.zeros_like(t) for t in (q, k, v))
        for i in tiles(n, QUERY_TILE):
            row_delta = delta[starts + torch.arange(i.start, i.stop, device=q.device)[:, None]]
            reach = KEY_TILE if fault == "window reach" and window else window
            for j in _key_tiles(i, n, m, causal, reach):
                scores, slope = _scores(q, k, i, j, causal, window, softcap)
                if fault == "softcap slope":
                    slope = q.shape[-1] ** -0.5
                p = (scores - peak[:, :, i]).exp() / total[:, :, i]
                ds = p * (grad[:, :, i] @ v[:, :, j].mT - row_delta) * slope
                dq[:, :, i] += ds @ k[:, :, j]
                dk[:, :, j] += ds.mT @ q[:, :, i]
                dv[:, :, j] += p.mT @ grad[:, :, i]
        if fault == "group order":
            return dq, *(t.unflatten(1, (-1, kv_heads)).sum(1) for t in (dk, dv))
        return dq, *(t.unflatten(1, (kv_heads, -1)).sum(2) for t in (dk, dv))


def _check(q, k, v):
    require(q.ndim == k.ndim == v.ndim == 4, "expected (batch, heads, length, dim)")
    require(q.numel() and k.numel() and v.numel(), "empty inputs are not supported")
    require(k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3], "shapes do not match")


def flash(fault):
    def attention(q, k, v, causal=False, window=None, softcap=None):
        _check(q, k, v)
        require(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
        require(not causal or q.shape[2] <= k.shape[2], "causal needs at least as many keys as queries")
        require(window is None or (causal and window > 0), "a window must be positive and causal")
        require(softcap is None or softcap > 0, "softcap must be positive")
        return Flash.apply(q, k, v, causal, window, softcap, fault)

    return attention


def example(dtype=F32, heads=2, kv_heads=2, n=64, m=None, dim=16, scale=1.0, **kwargs):
    q = randn(2, heads, n, dim, dtype=dtype, scale=scale)
    return (q, *(randn(2, kv_heads, m or n, dim, dtype=dtype) for _ in "kv")), kwargs


@kernel
class SplitKeys(torch.autograd.Function):
    """Flash decoding: attend to each split of the keys alone, then merge the splits."""

    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        parts = []
        for j in tiles(k.shape[2], -(-k.shape[2] // 4)):
            scores = wide(q) @ wide(k[:, :, j]).mT * q.shape[-1] ** -0.5
            peak = scores.amax(-1, keepdim=True)
            p = (scores - peak).exp()
            parts.append((peak, p.sum(-1, keepdim=True), p @ wide(v[:, :, j])))
        peak, total, out = (torch.stack(part) for part in zip(*parts, strict=True))
        weight = (peak - peak.amax(0)).exp()
        return ((weight * out).sum(0) / (weight * total).sum(0)).to(q.dtype)

    def backward(ctx, grad):
        q, k, v, grad = widen(*ctx.saved_tensors, grad)
        scale = q.shape[-1] ** -0.5
        p, dp = (q @ k.mT * scale).softmax(-1), grad @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        return ds @ k, ds.mT @ q, p.mT @ grad


def decode(_):
    def attention(q, k, v):
        _check(q, k, v)
        require(q.shape[1] == k.shape[1], "head counts must match")
        return SplitKeys.apply(q, k, v)

    return attention


def decode_reference(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


ENTRIES = [
    faulty(
        "flash_softcap_slope",
        "Backward omits the derivative of the tanh that caps the scores.",
        flash,
        "softcap slope",
        reference,
        example,
        softcap=10.0,
    ),
    faulty(
        "flash_window_edge",
        "Backward's window is one key wider than forward's.",
        flash,
        "window edge",
        reference,
        example,
        dtype=BF16,
        causal=True,
        window=24,
    ),
    faulty(
        "flash_key_tail",
        "Zero padding in the last key tile is not masked and takes softmax weight.",
        flash,
        "tail",
        reference,
        example,
        dtype=F16,
    ),
    faulty(
        "flash_head_offset",
        "Backward steps between heads' row sums by one query tile, which is wrong past 128 queries.",
        flash,
        "head offset",
        reference,
        example,
        dtype=BF16,
        causal=True,
    ),
    faulty(
        "flash_group_order",
        "Key and value gradients go to head h % kv_heads, which is wrong for true groups.",
        flash,
        "group order",
        reference,
        example,
        heads=4,
        kv_heads=1,
        n=40,
        causal=True,
    ),
    faulty(
        "flash_window_reach",
        "Backward looks only one key tile behind a query tile, however wide the window is.",
        flash,
        "window reach",
        reference,
        example,
        n=96,
        causal=True,
        window=48,
    ),
    sound(
        "flash_causal",
        "Online softmax over masked tiles, with scores recomputed in backward.",
        flash,
        reference,
        example,
        n=70,
        causal=True,
    ),
    sound(
        "flash_grouped",
        "Each group's key and value gradients are summed in float32 and rounded once.",
        flash,
        reference,
        example,
        dtype=BF16,
        heads=4,
        n=48,
        causal=True,
    ),
    sound(
        "flash_windowed",
        "Only key tiles wholly outside the window are skipped.",
        flash,
        reference,
        example,
        dtype=F16,
        n=80,
        causal=True,
        window=20,
    ),
    sound(
        "flash_softcap",
        "The cap's derivative is recomputed for each tile.",
        flash,
        reference,
        example,
        n=24,
        m=50,
        softcap=5.0,
    ),
    sound(
        "flash_decode",
        "Splits of the keys are merged under their common maximum.",
        decode,
        decode_reference,
        example,
        dtype=BF16,
        n=2,
        m=90,
    ),
]
