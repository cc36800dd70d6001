"""Masked and variable-length attention. Tensors end in (length, width)."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import labels, randn, require, wide

ENTRIES = []
sound, faulty = labels(ENTRIES)
TILE = 32


def qkv(*shape, dtype=torch.float32):
    return tuple(randn(*shape, dtype=dtype) for _ in range(3))


def logits(q, k, cap=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores if cap is None else cap * torch.tanh(scores / cap)


def masked_softmax(scores, mask):
    """A row with nothing to attend to gets zero weights."""
    live = mask.any(-1, keepdim=True)
    return scores.masked_fill(~mask & live, -torch.inf).softmax(-1) * live


def dense(q, k, v, mask, cap=None):
    return masked_softmax(logits(q, k, cap), mask) @ v


def band(q, k, window=None):
    """Each query sees the `window` keys that end at its own position."""
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    return mask if window is None else mask.triu(1 - window)


def causal(q, k, v, window=None, cap=None):
    return dense(q, k, v, band(q, k, window), cap)


class Tiled(torch.autograd.Function):
    """Online softmax over key tiles. The backward recomputes weights under its own mask and cap."""

    @staticmethod
    def forward(ctx, q, k, v, mask, cap, backward_mask, backward_cap):
        require(q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1], "shapes do not match")
        ctx.save_for_backward(q, k, v, backward_mask)
        ctx.cap, dtype = backward_cap, q.dtype
        q, k, v = wide(q), wide(k), wide(v)
        peak = q.new_full((*q.shape[:-1], 1), torch.finfo(q.dtype).min)
        total, out = torch.zeros_like(peak), q.new_zeros(*q.shape[:-1], v.shape[-1])
        for keys, values, allowed in zip(
            k.split(TILE, -2), v.split(TILE, -2), mask.split(TILE, -1), strict=True
        ):
            scores = logits(q, keys, cap).masked_fill(~allowed, -torch.inf)
            previous, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = (scores - peak).exp(), (previous - peak).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + weights @ values
        return (out / total.masked_fill(total == 0, 1)).to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        *inputs, mask = ctx.saved_tensors
        q, k, v, grad = map(wide, (*inputs, grad))
        scores = logits(q, k, ctx.cap)
        weights, dweights = masked_softmax(scores, mask), grad @ v.mT
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        if ctx.cap is not None:
            dscores = dscores * (1 - (scores / ctx.cap).square())
        return dscores @ k, dscores.mT @ q, weights.mT @ grad, None, None, None, None


def tiled(q, k, v, mask, cap=None):
    return Tiled.apply(q, k, v, mask, cap, mask, cap)


def tiled_causal(q, k, v, window=None, cap=None):
    return tiled(q, k, v, band(q, k, window), cap)


@sound
def causal_online(n=100):
    """It uses an online softmax in float32 and recomputes the weights in the backward."""
    return tiled_causal, causal, qkv(6, 8, n, 64, dtype=torch.float16), {}


@sound
def causal_softcap(n=40):
    """Its tiled forward and its backward both apply the tanh cap."""
    return tiled_causal, causal, qkv(2, 2, n, 16, dtype=torch.bfloat16), {"cap": 20.0}


@faulty
def softcap_recompute(n=24):
    """Its backward omits the tanh cap, which matters once logits approach the cap."""

    def attend(q, k, v, cap):
        return Tiled.apply(q, k, v, band(q, k), cap, band(q, k), None)

    return attend, causal, qkv(2, 2, n, 16, dtype=torch.bfloat16), {"cap": 50.0}


@faulty
def window_recompute(n=48):
    """Its backward window is one key too wide, which shows on sequences longer than the window."""

    def attend(q, k, v, window):
        return Tiled.apply(q, k, v, band(q, k, window), None, band(q, k, window + 1), None)

    return attend, causal, qkv(1, 2, n, 16), {"window": 64}


@sound
def window_unfolded(n=45):
    """It gathers each query's window of keys and never forms the square score matrix."""

    def attend(q, k, v, window):
        require(q.shape == k.shape and window > 0, "expected self-attention with a positive window")
        keys, values = (F.pad(t, (0, 0, window - 1, 0)).unfold(-2, window, 1) for t in (k, v))
        position = torch.arange(1 - window, q.shape[-2], device=q.device).unfold(0, window, 1)
        scores = (q[..., None] * keys).sum(-2) * q.shape[-1] ** -0.5
        return (scores.masked_fill(position < 0, -torch.inf).softmax(-1)[..., None, :] * values).sum(-1)

    return attend, causal, qkv(2, 2, n, 8), {"window": 7}


@faulty
def encoder_padded_tiles(n=64):
    """It pads keys to a whole tile and leaves the padding unmasked."""

    def attend(q, k, v):
        k, v = (F.pad(t, (0, 0, 0, -t.shape[-2] % TILE)) for t in (k, v))
        return tiled(q, k, v, q.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool))

    return attend, lambda q, k, v: logits(q, k).softmax(-1) @ v, qkv(10, 8, n, 64, dtype=torch.float16), {}


def key_padding(q, k, v, keep):
    return dense(q, k, v, keep[:, None, None])


def padded_batch(n, dtype):
    return *qkv(3, 2, n, 8, dtype=dtype), torch.arange(n) < torch.tensor([[n], [n // 2 + 1], [n // 3 + 1]])


@sound
def padding_online(n=40):
    """Its online softmax survives fully masked tiles and gives zero for fully masked rows."""

    def attend(q, k, v, keep):
        return tiled(q, k, v, keep[:, None, None])

    return attend, key_padding, padded_batch(n, torch.bfloat16), {}


@faulty
def padding_additive(n=20):
    """It masks by adding -10000, so padding leaks into empty rows and under large logits."""

    def attend(q, k, v, keep):
        return (logits(q, k) - 10000.0 * ~keep[:, None, None]).softmax(-1) @ v

    return attend, key_padding, padded_batch(n, torch.float32), {}


def block_sparse(q, k, v, layout):
    """The layout cuts queries and keys into equal blocks, of which the last may be short."""
    rows, cols = (block_ids(t, count) for t, count in zip((q, k), layout.shape, strict=True))
    return dense(q, k, v, layout[rows][:, cols])


def block_ids(x, count):
    return torch.arange(x.shape[-2], device=x.device) // -(-x.shape[-2] // count)


@sound
def block_sparse_gathered(n=48):
    """Each query block gathers only the key blocks that it sees."""

    def attend(q, k, v, layout):
        require(k.shape[-2] == v.shape[-2], "expected one value per key")
        rows, cols = block_ids(q, layout.shape[0]), block_ids(k, layout.shape[1])
        out = []
        for row, active in enumerate(layout):
            seen = active[cols]
            out.append(logits(q[..., rows == row, :], k[..., seen, :]).softmax(-1) @ v[..., seen, :])
        return torch.cat(out, -2)

    layout = (torch.rand(6, 6) < 0.3) | torch.eye(6, dtype=torch.bool)
    return attend, block_sparse, (*qkv(2, 2, n, 8), layout), {}


def packed(q, k, v, cu_seqlens):
    """Causal attention within each sequence of a packed batch."""
    sequence = (torch.arange(q.shape[-2], device=q.device)[:, None] >= cu_seqlens[1:]).sum(1)
    return dense(q, k, v, band(q, k) & (sequence[:, None] == sequence))


def spans(q, k, v, cu_seqlens):
    require(q.shape[-2] == k.shape[-2] == v.shape[-2], "lengths do not match")
    ends = cu_seqlens.tolist()
    require(ends == sorted(ends) and ends[0] == 0 and ends[-1] == q.shape[-2], "invalid cu_seqlens")
    return [slice(start, stop) for start, stop in pairwise(ends) if stop > start]


def packed_batch(n, dtype):
    return *qkv(2, n, 16, dtype=dtype), torch.tensor([0, n // 5, n // 2, n], dtype=torch.int32)


@sound
def varlen_loop(n=70):
    """It validates the offsets and runs the tiled kernel on each nonempty sequence."""

    def attend(q, k, v, cu_seqlens):
        parts = [tiled_causal(q[..., s, :], k[..., s, :], v[..., s, :]) for s in spans(q, k, v, cu_seqlens)]
        return torch.cat(parts, -2)

    return attend, packed, packed_batch(n, torch.float16), {}


@faulty
def varlen_strided(n=30):
    """It addresses each sequence of values with the strides of the keys."""

    def attend(q, k, v, cu_seqlens):
        parts = []
        for s in spans(q, k, v, cu_seqlens):
            keys = k[..., s, :]
            values = v.as_strided(v[..., s, :].shape, k.stride(), v.storage_offset() + s.start * k.stride(-2))
            parts.append(tiled_causal(q[..., s, :], keys, values))
        return torch.cat(parts, -2)

    return attend, packed, packed_batch(n, torch.float32), {}


def grouped(q, k, v):
    return causal(q, *(t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v)))


@sound
def grouped_folded(n=19):
    """It stacks the queries of a group along the length axis instead of repeating keys."""

    def attend(q, k, v):
        require(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
        group = q.shape[1] // k.shape[1]
        out = tiled(q.unflatten(1, (-1, group)).flatten(2, 3), k, v, band(q, k).repeat(group, 1))
        return out.unflatten(2, (group, -1)).flatten(1, 2)

    return attend, grouped, (randn(2, 6, n, 8), randn(2, 2, n, 8), randn(2, 2, n, 8)), {}


@faulty
def grouped_repeated(n=19):
    """It tiles key heads instead of interleaving them, which is wrong for several heads in groups."""

    def attend(q, k, v):
        return tiled_causal(q, *(t.repeat(1, q.shape[1] // t.shape[1], 1, 1) for t in (k, v)))

    return attend, grouped, (randn(2, 6, n, 8), randn(2, 1, n, 8), randn(2, 1, n, 8)), {}


@sound
def linear_chunked(n=75):
    """It carries a key-value state between chunks instead of forming the masked score matrix."""

    def attend(q, k, v):
        require(q.shape == k.shape and k.shape[:-1] == v.shape[:-1], "shapes do not match")
        state, out = wide(q).new_zeros(*q.shape[:-2], q.shape[-1], v.shape[-1]), []
        for queries, keys, values in zip(*(wide(t).split(TILE, -2) for t in (q, k, v)), strict=True):
            out.append(queries @ state + (queries @ keys.mT).tril() @ values)
            state = state + keys.mT @ values
        return torch.cat(out, -2).to(q.dtype)

    return attend, lambda q, k, v: (q @ k.mT).tril() @ v, qkv(2, 2, n, 8, dtype=torch.bfloat16), {}
