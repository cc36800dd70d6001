"""Attention layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import activations, modules


def future(queries, keys, device):
    """Mark the keys that come after each query, where the queries are the last positions."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(keys - queries + 1)


class Attention(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.scale = self.head_width**-0.5
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def project(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, self.head_width)).permute(2, 0, 3, 1, 4)

    def merge(self, y):
        return self.out(y.transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return (q @ k.mT * self.scale).softmax(-1) @ v

    def forward(self, x):
        return self.merge(self.attend(*self.project(x)))


class TiledAttention(Attention):
    tile = 32

    def attend(self, q, k, v):
        peak = q.new_full((*q.shape[:-1], 1), -torch.inf)
        total, y = 0, 0
        for keys, values in zip(k.split(self.tile, -2), v.split(self.tile, -2)):
            scores = q @ keys.mT * self.scale
            new_peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
            weights = (scores - new_peak).exp()
            total = total * (peak - new_peak).exp() + weights.sum(-1, keepdim=True)
            y = y + weights @ values
            peak = new_peak
        return y / total


class SplitKeyAttention(Attention):
    tile = 4

    def attend(self, q, k, v):
        partials, masses = [], []
        for keys, values in zip(k.split(self.tile, -2), v.split(self.tile, -2)):
            scores = q @ keys.mT * self.scale
            partials.append(scores.softmax(-1) @ values)
            masses.append(scores.logsumexp(-1, keepdim=True))
        return (torch.stack(masses).softmax(0) * torch.stack(partials)).sum(0)


class DropoutAttention(Attention):
    dropout = 0.1

    def attend(self, q, k, v):
        return F.dropout((q @ k.mT * self.scale).softmax(-1), self.dropout, self.training) @ v


class FusedDropoutAttention(DropoutAttention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout)


class LateNormalisedAttention(DropoutAttention):
    def attend(self, q, k, v):
        scores = (q * self.scale) @ k.mT
        weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
        return F.dropout(weights, self.dropout, self.training) @ v / weights.sum(-1, keepdim=True)


class RotaryAttention(Attention):
    def table(self, length, like):
        options = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
        rates = 10000 ** -(torch.arange(0, self.head_width, 2, **options) / self.head_width)
        angles = torch.arange(length, **options)[:, None] * rates
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)

    def forward(self, x, stride=1):
        """Attend with token `i` at position `i * stride`, as for subsampled frames."""
        q, k, v = self.project(x)
        cos, sin = self.rotations(x.shape[1], stride, q)

        def rotate(t):
            a, b = t.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        return self.merge(self.attend(rotate(q), rotate(k), v))

    def rotations(self, length, stride, like):
        cos, sin = self.table(length * stride, like)
        return cos[::stride], sin[::stride]


class MemoisedRotaryAttention(RotaryAttention):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def rotations(self, length, stride, like):
        key = (length, like.dtype, like.device)
        if key not in self.tables:
            with torch.inference_mode(False):
                self.tables[key] = super().rotations(length, stride, like)
        return self.tables[key]


class GrowingRotaryAttention(RotaryAttention):
    def __init__(self):
        super().__init__()
        self.tables = {}

    def rotations(self, length, stride, like):
        key, span = (like.dtype, like.device), length * stride
        if key not in self.tables or len(self.tables[key][0]) < span:
            with torch.inference_mode(False):
                self.tables[key] = self.table(2 * span, like)
        return tuple(t[:span:stride] for t in self.tables[key])


class DecoderAttention(Attention):
    def attend(self, q, k, v):
        hidden = future(q.shape[-2], k.shape[-2], q.device)
        return (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    def forward(self, x, past_keys, past_values):
        q, k, v = self.project(x)
        k, v = torch.cat([past_keys, k], -2), torch.cat([past_values, v], -2)
        return self.merge(self.attend(q, k, v)), k, v


class CausalFlagDecoder(DecoderAttention):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)


class DispatchingDecoder(DecoderAttention):
    def attend(self, q, k, v):
        queries, keys = q.shape[-2], k.shape[-2]
        if queries in (1, keys):
            return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=~future(queries, keys, q.device))


TOKENS = activations((2, 6, 16))

ENTRIES = [
    *modules(
        Attention,
        TOKENS,
        faulty=(
            "tiled_attention",
            TiledAttention,
            "The output accumulator is not rescaled when a later tile of 32 keys raises the maximum.",
        ),
        sound=(
            "split_key_attention",
            SplitKeyAttention,
            "Partial attentions over tiles of keys are merged by their log-sum-exp.",
        ),
    ),
    *modules(
        DropoutAttention,
        TOKENS,
        faulty=(
            "fused_dropout_attention",
            FusedDropoutAttention,
            "The fused kernel is given the dropout rate in eval mode too.",
        ),
        sound=(
            "late_normalised_attention",
            LateNormalisedAttention,
            "The softmax denominator is applied after dropout and the product with the values.",
        ),
    ),
    *modules(
        RotaryAttention,
        lambda: (TOKENS()[0], {"stride": 1}),
        faulty=(
            "memoised_rotary_attention",
            MemoisedRotaryAttention,
            "The rotary cache is keyed by length but not stride, so a new stride gets old angles.",
        ),
        sound=(
            "growing_rotary_attention",
            GrowingRotaryAttention,
            "A rotary table for each dtype and device grows on demand and is sliced.",
        ),
    ),
    *modules(
        DecoderAttention,
        activations((2, 1, 16), (2, 2, 5, 8), (2, 2, 5, 8)),
        faulty=(
            "causal_flag_decoder",
            CausalFlagDecoder,
            "The causal mask is aligned top left, which is wrong for several new tokens after a cache.",
        ),
        sound=(
            "dispatching_decoder",
            DispatchingDecoder,
            "Decoding, prefill and chunked prefill each call the fused kernel with the right mask.",
        ),
    ),
]
