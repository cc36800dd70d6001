"""Attention layers."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .common import upcast
from .entry import FAULTY, SOUND, activations, module, tokens


class Projections(nn.Module):
    def __init__(self, width=16, heads=2):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.heads = heads

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def merge(self, x):
        return self.out(x.transpose(1, 2).flatten(2))


def scores(q, k):
    return q @ k.mT / math.sqrt(q.shape[-1])


def distances(q, k):
    """How far each key lies behind each query, where the queries are the last positions."""
    positions = torch.arange(k.shape[-2], device=k.device)
    return positions[k.shape[-2] - q.shape[-2] :, None] - positions


def attend(q, k, v, allowed):
    return scores(q, k).masked_fill(~allowed, -math.inf).softmax(-1) @ v


class CausalAttention(Projections):
    def forward(self, x):
        q, k, v = self.split(x)
        return self.merge(attend(q, k, v, distances(q, k) >= 0))


class OnlineAttention(Projections):
    def forward(self, x):
        q, k, v = map(upcast, self.split(x))
        future = distances(q, k) < 0
        peak, total, out = torch.full_like(q[..., :1], -math.inf), 0, torch.zeros_like(q)
        for start in range(0, x.shape[1], 16):
            block = slice(start, start + 16)
            logits = scores(q, k[:, :, block]).masked_fill(future[:, block], -math.inf)
            new_peak = torch.maximum(peak, logits.detach().amax(-1, keepdim=True))
            weights, rescale = (logits - new_peak).exp(), (peak - new_peak).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            out = out * rescale + weights @ v[:, :, block]
            peak = new_peak
        return self.merge((out / total).to(x.dtype))


class QueryChunkedAttention(Projections):
    def forward(self, x):
        q, k, v = self.split(x)
        chunks = [F.scaled_dot_product_attention(chunk, k, v, is_causal=True) for chunk in q.split(64, 2)]
        return self.merge(torch.cat(chunks, 2))


class PrefixAttention(Projections):
    """Causal attention of new tokens that also see cached keys and values."""

    def forward(self, x, past_k, past_v):
        q, k, v = self.split(x)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        return self.merge(attend(q, k, v, distances(q, k) >= 0)), k, v


class DecodeAttention(Projections):
    def forward(self, x, past_k, past_v):
        q, k, v = self.split(x)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        return self.merge(F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)), k, v


class IncrementalAttention(Projections):
    def forward(self, x, past_k, past_v):
        q, k, v = self.split(x)
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
        mask = None
        if q.shape[2] > 1:
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(past_k.shape[2])
        return self.merge(F.scaled_dot_product_attention(q, k, v, mask)), k, v


class DropoutAttention(Projections):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.dropout = dropout
        self.eval()

    def forward(self, x):
        q, k, v = self.split(x)
        return self.merge(F.dropout(scores(q, k).softmax(-1), self.dropout, self.training) @ v)


class SDPAttention(DropoutAttention):
    def forward(self, x):
        return self.merge(F.scaled_dot_product_attention(*self.split(x)))


class PaddedAttention(Projections):
    """Attention to the keys that `keep` marks; each sequence keeps at least one."""

    def forward(self, x, keep):
        return self.merge(attend(*self.split(x), keep[:, None, None, :]))


class TrimmedAttention(Projections):
    def forward(self, x, keep):
        q, k, v = self.split(x)
        longest = int(keep.sum(1).max())
        mask = keep[:, None, None, :longest]
        return self.merge(F.scaled_dot_product_attention(q, k[:, :, :longest], v[:, :, :longest], mask))


class WindowAttention(Projections):
    window = 8

    def forward(self, x):
        q, k, v = self.split(x)
        behind = distances(q, k)
        return self.merge(attend(q, k, v, (behind >= 0) & (behind < self.window)))


class BandedAttention(WindowAttention):
    def forward(self, x):
        q, k, v = self.split(x)
        outputs = []
        for index, chunk in enumerate(q.split(self.window, 2)):
            start = index * self.window
            first, stop = max(0, start - self.window + 1), start + chunk.shape[2]
            mask = q.new_ones(chunk.shape[2], stop - first, dtype=torch.bool)
            mask = mask.tril(start - first).triu(start - first - self.window + 1)
            keys, values = k[:, :, first:stop], v[:, :, first:stop]
            outputs.append(F.scaled_dot_product_attention(chunk, keys, values, mask))
        return self.merge(torch.cat(outputs, 2))


class LocalAttention(WindowAttention):
    def forward(self, x):
        q, k, v = self.split(x)
        mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-self.window)
        return self.merge(F.scaled_dot_product_attention(q, k, v, mask))


class GroupedAttention(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, width, bias=False)

    def split(self, x, memory):
        k, v = self.key_value(memory).unflatten(-1, (2, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.query(x).unflatten(-1, (4, -1)).transpose(1, 2), k, v

    def forward(self, x, memory):
        q, k, v = self.split(x, memory)
        heads = [scores(q[:, head], k[:, head // 2]).softmax(-1) @ v[:, head // 2] for head in range(4)]
        return torch.cat(heads, -1)


class FoldedGroupedAttention(GroupedAttention):
    def forward(self, x, memory):
        q, k, v = self.split(x, memory)
        out = F.scaled_dot_product_attention(q.unflatten(1, (2, 2)).flatten(2, 3), k, v)
        return out.unflatten(2, (2, x.shape[1])).permute(0, 3, 1, 2, 4).flatten(2)


class LinearAttention(Projections):
    def forward(self, x):
        q, k, v = self.split(x)
        return self.merge(scores(q, k).tril() @ v)


class ChunkedLinearAttention(Projections):
    def forward(self, x):
        q, k, v = map(upcast, self.split(x))
        q = q * q.shape[-1] ** -0.5
        state, outputs = q.new_zeros(*q.shape[:2], q.shape[-1], q.shape[-1]), []
        for query, key, value in zip(q.split(4, 2), k.split(4, 2), v.split(4, 2), strict=True):
            outputs.append(query @ state + (query @ key.mT).tril() @ value)
            state = state + key.mT @ value
        return self.merge(torch.cat(outputs, 2).to(x.dtype))


def decoding(new):
    return lambda: (activations(2, new, 16), activations(2, 2, 5, 8), activations(2, 2, 5, 8))


def padded():
    return activations(2, 6, 16), torch.arange(6) < torch.tensor([[6], [4]])


def with_memory():
    return activations(2, 5, 32), activations(2, 7, 32)


ENTRIES = [
    module(
        "attention_online_softmax",
        SOUND,
        OnlineAttention,
        CausalAttention,
        tokens,
        "Causal attention over blocks of keys with an online softmax.",
    ),
    module(
        "attention_query_chunks",
        FAULTY,
        QueryChunkedAttention,
        CausalAttention,
        tokens,
        "The causal mask restarts at position zero in every chunk of 64 queries.",
    ),
    module(
        "attention_decode",
        FAULTY,
        DecodeAttention,
        PrefixAttention,
        decoding(1),
        "With a cache and several new tokens, the causal mask is aligned to the top left.",
    ),
    module(
        "attention_incremental",
        SOUND,
        IncrementalAttention,
        PrefixAttention,
        decoding(1),
        "Attention with a key and value cache that skips the mask for a single new token.",
    ),
    module(
        "attention_sdpa_dropout",
        FAULTY,
        SDPAttention,
        DropoutAttention,
        tokens,
        "The dropout rate is never passed on, so training mode drops nothing.",
    ),
    module(
        "attention_trimmed_padding",
        FAULTY,
        TrimmedAttention,
        PaddedAttention,
        padded,
        "Keys are cut to the longest kept count, which loses real tokens under left padding.",
    ),
    module(
        "attention_banded",
        SOUND,
        BandedAttention,
        WindowAttention,
        tokens,
        "Sliding-window attention that visits only the keys near each block of queries.",
    ),
    module(
        "attention_local",
        FAULTY,
        LocalAttention,
        WindowAttention,
        tokens,
        "The sliding window is one token too wide.",
    ),
    module(
        "attention_grouped_query",
        SOUND,
        FoldedGroupedAttention,
        GroupedAttention,
        with_memory,
        "Grouped-query cross-attention that folds each group into the query axis.",
    ),
    module(
        "attention_linear_chunks",
        SOUND,
        ChunkedLinearAttention,
        LinearAttention,
        tokens,
        "Causal linear attention in chunks with a running state.",
    ),
]
