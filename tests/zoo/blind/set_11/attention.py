"""Attention blocks."""

import torch
import torch.nn.functional as F
from torch import nn

from .entry import family, randn


def weights(q, k, allowed):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1)


def distance(q, k):
    """How far each key lies behind each query, the queries being the last positions."""
    positions = torch.arange(k.shape[-2], device=q.device)
    return positions[-q.shape[-2] :, None] - positions


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48, bias=False)
        self.out = nn.Linear(16, 16)

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()

    def merge(self, heads):
        return self.out(heads.transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return weights(q, k, distance(q, k) >= 0) @ v

    def forward(self, x):
        return self.merge(self.attend(*self.split(x)))


class DropAttention(Attention):
    dropout = 0.1

    def attend(self, q, k, v):
        return F.dropout(weights(q, k, distance(q, k) >= 0), self.dropout, self.training) @ v


class BiasedDropAttention(DropAttention):
    """Scales the queries first and masks with an additive bias."""

    def attend(self, q, k, v):
        bias = q.new_full((q.shape[-2], k.shape[-2]), -torch.inf).triu(1)
        probs = ((q * q.shape[-1] ** -0.5) @ k.mT + bias).softmax(-1)
        return F.dropout(probs, self.dropout, self.training) @ v


class FlashDropAttention(DropAttention):
    """Passes the dropout rate to the fused kernel in eval mode too."""

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)


class Decoder(Attention):
    def forward(self, x, past_k, past_v):
        q, k, v = self.split(x)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        return self.merge(self.attend(q, k, v)), k, v


class FusedDecoder(Decoder):
    """Uses the fused kernel, skipping the mask when decoding one token."""

    def attend(self, q, k, v):
        mask = distance(q, k) >= 0 if q.shape[-2] > 1 else None
        return F.scaled_dot_product_attention(q, k, v, mask)


class FlashDecoder(Decoder):
    """Aligns the causal mask top-left when several tokens follow a cache."""

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[-2] > 1)


def rotary_table(start, stop, like):
    frequencies = 10000.0 ** -(torch.arange(4, dtype=torch.float64) / 4)
    angles = torch.arange(start, stop, dtype=torch.float64)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()]).to(like)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Rotary(Attention):
    """Projects to rotated queries and keys, ready for a cache."""

    def table(self, start, stop, like):
        return rotary_table(start, stop, like)

    def forward(self, x, offset):
        q, k, v = self.split(x)
        cos, sin = self.table(offset, offset + x.shape[1], q)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        return self.merge(self.attend(q, k, v)), k


class GrowingRotary(Rotary):
    """Keeps a float64 rotary table and doubles it when a position falls outside."""

    cache = None

    def table(self, start, stop, like):
        if start < 0:
            raise ValueError("offset must not be negative")
        if self.cache is None or stop > self.cache.shape[1]:
            self.cache = rotary_table(0, 2 * stop, torch.empty(0, dtype=torch.float64))
        return self.cache[:, start:stop].to(like, copy=True)


class MemoRotary(Rotary):
    """Keys its rotary table on the length but not on the offset."""

    key = None

    def table(self, start, stop, like):
        key = (stop - start, like.dtype, like.device)
        if key != self.key:
            self.key, self.cache = key, rotary_table(start, stop, like)
        return self.cache.clone()


class Encoder(Attention):
    def forward(self, x, valid):
        q, k, v = self.split(x)
        return self.merge(weights(q, k, valid[:, None, None]) @ v)


class UnpaddedEncoder(Encoder):
    """Gathers each sequence's valid keys and attends to them without a mask."""

    def forward(self, x, valid):
        if not valid.any(1).all():
            raise ValueError("every sequence needs a valid token")
        heads = [
            F.scaled_dot_product_attention(q, k[:, keep], v[:, keep])
            for q, k, v, keep in zip(*self.split(x), valid)
        ]
        return self.merge(torch.stack(heads))


class VarlenEncoder(Encoder):
    """Reduces the mask to lengths, which is wrong for left padding."""

    def forward(self, x, valid):
        prefix = torch.arange(x.shape[1], device=x.device) < valid.sum(1, keepdim=True)
        return self.merge(F.scaled_dot_product_attention(*self.split(x), prefix[:, None, None]))


class Local(Attention):
    window = 12

    def attend(self, q, k, v):
        behind = distance(q, k)
        return weights(q, k, (behind >= 0) & (behind < self.window)) @ v


class TiledLocal(Local):
    """Attends tile by tile, reading only the keys that a tile's windows reach."""

    def attend(self, q, k, v):
        tiles = []
        for start in range(0, q.shape[2], 4):
            keys = slice(max(0, start - self.window + 1), start + 4)
            tiles.append(super().attend(q[:, :, start : start + 4], k[:, :, keys], v[:, :, keys]))
        return torch.cat(tiles, 2)


class BandedLocal(Local):
    """Lets each query see one key more than the sliding window holds."""

    def attend(self, q, k, v):
        band = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril().triu(-self.window)
        return F.scaled_dot_product_attention(q, k, v, band)


class Capped(Attention):
    def cap(self, scores):
        return 50 * torch.tanh(scores / 50)

    def attend(self, q, k, v):
        scores = self.cap(q @ k.mT / q.shape[-1] ** 0.5)
        return scores.masked_fill(distance(q, k) < 0, -torch.inf).softmax(-1) @ v


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        capped = (scores / 50).tanh_().mul_(50)
        ctx.save_for_backward(capped)
        return capped

    @staticmethod
    def backward(ctx, grad):
        (capped,) = ctx.saved_tensors
        return grad * (1 - (capped / 50).square())


class FusedCapped(Capped):
    """Differentiates the score cap by hand from its saved output."""

    def cap(self, scores):
        return SoftCap.apply(scores)


class LeanCapped(Capped):
    """Leaves the score cap out of the backward, which matters once scores grow."""

    def cap(self, scores):
        return scores + (super().cap(scores) - scores).detach()


def tokens():
    return (randn(2, 6, 16),)


ENTRIES = [
    *family(DropAttention, tokens, sound=BiasedDropAttention, faulty=FlashDropAttention),
    *family(
        Decoder,
        lambda: (randn(2, 1, 16), randn(2, 2, 5, 8), randn(2, 2, 5, 8)),
        sound=FusedDecoder,
        faulty=FlashDecoder,
    ),
    *family(Rotary, lambda: (*tokens(), 0), sound=GrowingRotary, faulty=MemoRotary),
    *family(
        Encoder,
        lambda: (*tokens(), torch.arange(6) < torch.tensor([[6], [4]])),
        sound=UnpaddedEncoder,
        faulty=VarlenEncoder,
    ),
    *family(Local, tokens, sound=TiledLocal, faulty=BandedLocal),
    *family(Capped, tokens, sound=FusedCapped, faulty=LeanCapped),
]
