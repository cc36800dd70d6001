"""Stand-ins for CUDA's flash, efficient and cuDNN attention.

As those do, they accumulate in float32, round the weights to the input's dtype before a product, and rebuild
them in the backward from the saved logsumexp.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch.nn import functional

from tests.auditing.cuda_kernels import kernel


@dataclass
class Attention:
    """Its tensors are [batch, heads, length, width]."""

    scale: float | None
    p: float = 0.0
    causal: bool = False
    lower_right: bool = False
    bias: torch.Tensor | None = None
    left: int | None = None
    right: int | None = None
    starts: tuple = (None, None)
    used: torch.Tensor | None = None

    def band(self, height, width):
        shift, mask = width - height if self.lower_right else 0, torch.ones(height, width)
        if self.causal or self.right not in (None, -1):
            mask = mask.tril(shift + (0 if self.causal else self.right))
        return mask if self.left in (None, -1) else mask.triu(shift - self.left)

    def mask(self, height, width):
        if self.starts[0] is None:
            return self.band(height, width)
        heights, widths = ([b - a for a, b in pairwise(starts.tolist())] for starts in self.starts)
        used = widths if self.used is None else self.used.tolist()
        bands = (functional.pad(self.band(h, u), (0, w - u)) for h, w, u in zip(heights, widths, used))
        return torch.block_diag(*bands)

    def prepared(self, query, key, value, seed):
        """The scores, what dropout multiplies the weights by, the keys and values of each head, the scale."""
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = query.float() @ key.mT * scale + (0 if self.bias is None else self.bias)
        drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed.flatten()[0])))
        scores = scores.masked_fill(self.mask(*scores.shape[-2:]) == 0, -torch.inf)
        return scores, (drawn >= self.p) / (1 - self.p), key, value, scale

    def forward(self, query, key, value):
        seed = torch.randint(1 << 30, ())
        scores, factors, _, value, _ = self.prepared(query, key, value, seed)
        sums = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
        weights = ((scores - sums[..., None]).exp() * factors).to(query.dtype)
        return (weights.float() @ value).to(query.dtype), sums, seed

    def backward(self, g, query, key, value, output, sums, seed):
        scores, factors, keys, values, scale = self.prepared(query, key, value, seed)
        weights, g = (scores - sums[..., : query.shape[2], None]).exp(), g.float()
        to_scores = weights * (g @ values.mT * factors - (g * output).sum(-1, keepdim=True))
        dropped, to_scores = (x.to(query.dtype).float() for x in (weights * factors, to_scores))
        shared = (to_scores.mT @ query.float() * scale, dropped.mT @ g)
        found = (
            to_scores @ keys * scale,
            *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared),
            to_scores,
        )
        return [x.to(query.dtype) for x in found]


def _inward(*tensors):
    """From [batch, length, heads, width], or from packed [length, heads, width]."""
    return [(x if x.ndim == 4 else x[None]).transpose(1, 2) for x in tensors]


def _outward(tensors, like):
    return [x.transpose(1, 2) if like.ndim == 4 else x[0].transpose(0, 1) for x in tensors]


def _swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def _flash(starts, p, causal, scale=None, window_size_left=None, window_size_right=None, seqused_k=None, **_):
    return Attention(scale, p, causal, True, None, window_size_left, window_size_right, starts, seqused_k)


@kernel("_flash_attention_forward")
def flash(query, key, value, starts_q, starts_k, max_q, max_k, p, causal, debug, **options):
    y, sums, seed = _flash((starts_q, starts_k), p, causal, **options).forward(*_inward(query, key, value))
    state, unused = seed.repeat(2).to(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return *_outward([y], query), sums if starts_q is None else sums[0], state, unused, query.new_empty(0)


@kernel("_flash_attention_backward")
def flash_backward(
    g, query, key, value, y, sums, starts_q, starts_k, _, __, p, causal, state, ___, **options
):
    attention = _flash((starts_q, starts_k), p, causal, **options)
    return tuple(_outward(attention.backward(*_inward(g, query, key, value, y), sums, state)[:3], query))


@kernel("_scaled_dot_product_flash_attention")
def _(query, key, value, p=0.0, causal=False, debug=False, scale=None):
    lengths = query.shape[2], key.shape[2]
    y, sums, *rest = flash(*_swapped(query, key, value), None, None, *lengths, p, causal, debug, scale=scale)
    return *_swapped(y), sums, None, None, *lengths, *rest


@kernel("_scaled_dot_product_flash_attention_backward")
def _(*args, scale=None):
    return tuple(_swapped(*flash_backward(*_swapped(*args[:5]), *args[5:], scale=scale)))


def _efficient(bias, starts, p, mask_type, scale=None, window_size=None, seqlen_k=None, **_):
    left = window_size - 1 if window_size else None
    return Attention(scale, p, mask_type > 0, mask_type == 2, bias, left, None, starts, seqlen_k)


@kernel("_efficient_attention_forward")
def efficient(
    query, key, value, bias, starts_q, starts_k, max_q, max_k, p, mask_type, saves=False, **options
):
    attention = _efficient(bias, (starts_q, starts_k), p, mask_type, **options)
    y, sums, seed = attention.forward(*_inward(query, key, value))
    # There is a row for each sequence, padded with infinity to a multiple of 32.
    rows = sums if starts_q is None else sums[0].tensor_split(starts_q[1:-1].tolist(), -1)
    lengths = max_q or query.shape[1], max_k or key.shape[1]
    width = (lengths[0] + 31) // 32 * 32
    sums = torch.stack([functional.pad(row, (0, width - row.shape[-1]), value=torch.inf) for row in rows])
    return *_swapped(y), sums[..., : width * saves], seed, seed.clone(), *lengths


@kernel("_efficient_attention_backward")
def efficient_backward(g, query, key, value, bias, y, starts_q, starts_k, *rest, **options):
    _, _, sums, p, seed, _, mask_type, to_bias = rest
    if starts_q is not None:
        sums = torch.cat([row[:, :length] for row, length in zip(sums, starts_q.diff())], -1)[None]
    attention = _efficient(bias, (starts_q, starts_k), p, mask_type, **options)
    found = attention.backward(*_inward(g, query, key, value, y), sums, seed)
    return *_swapped(*found[:3]), found[3] if to_bias else None


@kernel("_scaled_dot_product_efficient_attention")
def _(query, key, value, bias, saves, p=0.0, causal=False, scale=None):
    y, *rest = efficient(*_swapped(query, key, value), bias, *[None] * 4, p, causal, saves, scale=scale)
    return *_swapped(y), *rest[:3]


@kernel("_scaled_dot_product_efficient_attention_backward")
def _(g, query, key, value, bias, y, sums, seed, offset, p, wanted, causal=False, scale=None):
    tensors = *_swapped(g, query, key, value), bias, *_swapped(y), *[None] * 4, sums
    *found, to_bias = efficient_backward(*tensors, p, seed, offset, causal, wanted[3], scale=scale)
    return *_swapped(*found), to_bias


@kernel("_cudnn_attention_forward")
def cudnn(
    query, key, value, bias, starts_q, starts_k, max_q, max_k, saves, p=0.0, causal=False, *_, scale=None
):
    attention = Attention(scale, p, causal, bias=bias, starts=(starts_q, starts_k))
    y, sums, seed = attention.forward(
        *((query, key, value) if starts_q is None else _inward(query, key, value))
    )
    y = y if starts_q is None else _outward([y], query)[0]
    return y, sums[..., None], starts_q, starts_k, max_q, max_k, seed, seed.clone(), None


@kernel("_scaled_dot_product_cudnn_attention")
def _(query, key, value, bias, *rest, scale=None):
    return cudnn(query, key, value, bias, None, None, query.shape[2], key.shape[2], *rest, scale=scale)


@kernel("_cudnn_attention_backward", "_scaled_dot_product_cudnn_attention_backward")
def _(g, query, key, value, y, sums, seed, offset, bias, *rest, scale=None):
    attention, tensors = Attention(scale, *rest[-2:], bias=bias, starts=rest[:2]), (g, query, key, value, y)
    if query.ndim == 3:
        return tuple(_outward(attention.backward(*_inward(*tensors), sums[..., 0], seed)[:3], query))
    return tuple(attention.backward(*tensors, sums[..., 0], seed)[:3])
