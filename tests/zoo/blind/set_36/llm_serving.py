"""Caches, adapters, quantised weights and logit processing for serving language models."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    half,
    ints,
    leaf,
    param,
    positive,
    sum_by,
    tiles,
    twins,
    wide,
)


class LoraLinear(nn.Module):
    """A linear layer with a low-rank adapter."""

    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / math.sqrt(inputs))
        self.down = nn.Parameter(torch.randn(rank, inputs) / math.sqrt(inputs))
        self.up = nn.Parameter(torch.randn(outputs, rank) / rank)

    def forward(self, x):
        return x @ self.weight.T + x @ self.down.T @ self.up.T


class MergedLora(LoraLinear):
    """Serves from one merged matrix when no gradient is needed."""

    key = merged = None

    def forward(self, x):
        if torch.is_grad_enabled():
            return F.linear(x, torch.addmm(self.weight, self.up, self.down))
        key = [(p.data_ptr(), p.dtype) for p in self.parameters()]
        if key != self.key:
            self.key, self.merged = key, torch.addmm(self.weight, self.up, self.down)
        return F.linear(x, self.merged)


def build_merged_lora():
    return *twins(MergedLora, LoraLinear, 8, 6, 2), (param(4, 8),), {}


class Positions(nn.Module):
    """Add scaled sinusoidal positions to [..., length, dim]."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.gain = nn.Parameter(torch.tensor(0.7))

    def sinusoids(self, start, stop, x):
        column = torch.arange(x.shape[-1], dtype=torch.float64)
        position = torch.arange(start, stop, dtype=torch.float64)[:, None]
        angle = position * self.base ** (-(column - column % 2) / len(column))
        return torch.where(column % 2 == 0, angle.sin(), angle.cos()).to(x)

    def forward(self, x, offset=0):
        return x + self.gain * self.sinusoids(offset, offset + x.shape[-2], x)


class CachedPositions(Positions):
    """Reads the positions from a table that grows on demand."""

    key = table = None

    def forward(self, x, offset=0):
        if offset < 0:
            raise ValueError("offset must not be negative")
        key, stop = (x.shape[-1], x.dtype, x.device, self.base), offset + x.shape[-2]
        if key != self.key or stop > len(self.table):
            with torch.inference_mode(False):
                self.key, self.table = key, self.sinusoids(0, 2 * stop, x)
        return torch.addcmul(x, self.gain, self.table[offset:stop])


def build_cached_positions():
    return *twins(CachedPositions, Positions, 10000.0), (param(2, 5, 8),), {"offset": 3}


def repetition_penalty(logits, history, penalty=1.3):
    """Make each token that appears in the history less likely."""
    seen = logits.gather(1, history)
    factor = torch.full_like(seen, penalty).where(seen < 0, 1 / penalty)
    return logits * torch.ones_like(logits).scatter_reduce(1, history, factor, "prod")


def repetition_penalty_reference(logits, history, penalty=1.3):
    seen = F.one_hot(history, logits.shape[1]).bool().any(1)
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def build_repetition_penalty():
    args = (torch.randn(2, 20), torch.tensor([[1, 5, 9, 12], [0, 3, 17, 8]]))
    return repetition_penalty, repetition_penalty_reference, args, {}


def split_decode(q, k, v, lengths, split=8):
    """One [batch, dim] query against the first lengths[b] rows of [batch, slots, dim] caches."""
    live = torch.arange(k.shape[1]) < lengths[:, None]
    query = wide(q)[..., None] / math.sqrt(q.shape[-1])
    tops, sums, outs = [], [], []
    for part in tiles(k.shape[1], split):
        s = (wide(k[:, part]) @ query)[..., 0].masked_fill(~live[:, part], -math.inf)
        top = s.detach().amax(1, keepdim=True).clamp_min(torch.finfo(s.dtype).min)
        p = (s - top).exp()
        tops.append(top)
        sums.append(p.sum(1, keepdim=True))
        outs.append((p[:, None] @ wide(v[:, part]))[:, 0])
    weight = torch.stack(tops).softmax(0)
    return ((weight * torch.stack(outs)).sum(0) / (weight * torch.stack(sums)).sum(0)).to(q.dtype)


def split_decode_reference(q, k, v, lengths, split=8):
    s = torch.einsum("bd,bsd->bs", wide(q), wide(k)) / math.sqrt(q.shape[-1])
    p = s.masked_fill(torch.arange(k.shape[1]) >= lengths[:, None], -math.inf).softmax(1)
    return torch.einsum("bs,bsd->bd", p, wide(v)).to(q.dtype)


def build_split_decode():
    args = (
        torch.randn(2, 8).half(),
        torch.randn(2, 20, 8).half(),
        torch.randn(2, 20, 8).half(),
        torch.tensor([20, 7]),
    )
    return split_decode, split_decode_reference, args, {}


def ring_cache_append(cache, new, position):
    """Store [batch, tokens, dim] in a rolling cache, starting at an absolute position."""
    start = position % cache.shape[1]
    count = min(new.shape[1], cache.shape[1] - start)
    cache[:, start : start + count] = new[:, :count]
    return cache


def ring_cache_append_reference(cache, new, position):
    for t in range(new.shape[1]):
        cache[:, (position + t) % cache.shape[1]] = new[:, t]
    return cache


def build_ring_cache_append():
    args = (torch.randn(2, 16, 4), torch.randn(2, 3, 4), 18)
    return ring_cache_append, ring_cache_append_reference, args, {}


class Int8Linear(Function):
    """A linear layer with int8 weights and one trained scale for each output."""

    @staticmethod
    def forward(ctx, x, codes, scale):
        acc = wide(x).new_zeros(*x.shape[:-1], len(codes))
        for part in tiles(codes.shape[1], 32):
            acc += wide(x[..., part]) @ codes[:, part].to(acc.dtype).T
        ctx.save_for_backward(codes, scale, acc)
        return (acc * scale).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        codes, scale, acc = ctx.saved_tensors
        return (wide(grad) * scale) @ codes.to(acc.dtype), None, wide(grad) * acc


def int8_linear(x, codes, scale):
    return Int8Linear.apply(x, codes, scale)


def int8_linear_reference(x, codes, scale):
    return (wide(x) @ (codes * wide(scale)[:, None]).T).to(x.dtype)


def build_int8_linear():
    args = (half(4, 48), (ints(256, 6, 48) - 128).to(torch.int8), leaf(torch.rand(6) * 0.01 + 0.01))
    return int8_linear, int8_linear_reference, args, {}


def paged_decode(q, key_pages, value_pages, table, lengths):
    """One query for each sequence against a cache of [pages, page size, dim]."""
    size, out = key_pages.shape[1], []
    for query, pages, length in zip(q, table, lengths.tolist()):
        used = pages[: -(-length // size)]
        live = torch.ones(len(used), size, dtype=torch.bool)
        live[-1, length % size :] = False
        p = (key_pages[used][live] @ query / math.sqrt(len(query))).softmax(0)
        out.append(p @ value_pages[used][live])
    return torch.stack(out)


def paged_decode_reference(q, key_pages, value_pages, table, lengths):
    k, v = key_pages[table].flatten(1, 2), value_pages[table].flatten(1, 2)
    s = torch.einsum("bd,bsd->bs", q, k) / math.sqrt(q.shape[-1])
    p = s.masked_fill(torch.arange(k.shape[1]) >= lengths[:, None], -math.inf).softmax(1)
    return torch.einsum("bs,bsd->bd", p, v)


def build_paged_decode():
    args = (
        torch.randn(2, 8),
        torch.randn(6, 16, 8),
        torch.randn(6, 16, 8),
        torch.randperm(6).view(2, 3),
        torch.tensor([37, 21]),
    )
    return paged_decode, paged_decode_reference, args, {}


class BatchedAdapters(Function):
    """Apply one low-rank adapter to each token; a negative id selects none."""

    @staticmethod
    def forward(ctx, x, down, up, adapter):
        out = x.new_zeros(len(x), up.shape[2])
        ctx.used = adapter[adapter >= 0].unique().tolist()
        for a in ctx.used:
            out[adapter == a] = x[adapter == a] @ down[a] @ up[a]
        ctx.save_for_backward(x, down, up, adapter)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, down, up, adapter = ctx.saved_tensors
        dx, ddown, dup = (torch.zeros_like(t) for t in (x, down, up))
        for a in ctx.used:
            mine = adapter == a
            dh = grad[mine] @ up[a].T
            dx[mine], ddown[a], dup[a] = dh @ down[a].T, x[mine].T @ dh, (x[mine] @ down[a]).T @ grad[mine]
        return dx, ddown, dup, None


def batched_adapters(x, down, up, adapter):
    return BatchedAdapters.apply(x, down, up, adapter)


def batched_adapters_reference(x, down, up, adapter):
    index = adapter.clamp_min(0)
    return (x[:, None] @ down[index] @ up[index])[:, 0] * (adapter >= 0)[:, None]


def build_batched_adapters():
    args = (param(6, 8), param(3, 8, 2), param(3, 2, 5), torch.tensor([0, 2, -1, 1, 0, 2]))
    return batched_adapters, batched_adapters_reference, args, {}


def unpack_nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int() - 8


class Int4Linear(Function):
    """A linear layer with frozen 4-bit weights; group maps each input column to a column of scales."""

    @staticmethod
    def forward(ctx, x, packed, scales, group):
        ctx.save_for_backward(packed, scales)
        return F.linear(x, unpack_nibbles(packed) * scales[:, group])

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        packed, scales = ctx.saved_tensors
        codes = unpack_nibbles(packed).unflatten(1, (scales.shape[1], -1))
        return grad @ (codes * scales[..., None]).flatten(1), None, None, None


def int4_linear(x, packed, scales, group):
    return Int4Linear.apply(x, packed, scales, group)


def int4_linear_reference(x, packed, scales, group):
    return x @ (unpack_nibbles(packed) * scales.detach()[:, group]).T


def build_int4_linear():
    args = (param(3, 16), ints(256, 5, 8).byte(), torch.rand(5, 4) + 0.1, torch.arange(16) // 4)
    return int4_linear, int4_linear_reference, args, {}


def streaming_conv(state, x, weight):
    """Causal depthwise convolution of [batch, channels, time]; state holds the last width - 1 inputs."""
    if state.shape[-1] != weight.shape[-1] - 1:
        raise ValueError("state must be one sample shorter than the filter")
    joined = torch.cat([state, x], -1)
    state.copy_(joined[..., x.shape[-1] :].detach())
    return F.silu(F.conv1d(joined, weight[:, None], groups=len(weight)))


def streaming_conv_reference(state, x, weight):
    history, out = state, []
    for t in range(x.shape[-1]):
        window = torch.cat([history, x[..., t : t + 1]], -1)
        out.append((window * weight).sum(-1))
        history = window[..., 1:]
    state.copy_(history.detach())
    return F.silu(torch.stack(out, -1))


def build_streaming_conv():
    args = (torch.randn(2, 4, 3), torch.randn(2, 4, 5), torch.randn(4, 4))
    return streaming_conv, streaming_conv_reference, args, {}


def routed_experts(x, weight, choice, gate):
    """Mix [experts, in, out] weights for each token; choice and gate are [tokens, k]."""
    order = choice.flatten().argsort(stable=True)
    counts = choice.flatten().bincount(minlength=len(weight)).tolist()
    token = order // choice.shape[1]
    groups = x[token].split(counts)
    y = torch.cat([group @ w for group, w in zip(groups, weight, strict=True)])
    return sum_by(y * gate.expand_as(choice).flatten()[order, None], token, len(x))


def routed_experts_reference(x, weight, choice, gate):
    return torch.einsum("ti,tkio,tk->to", x, weight[choice], gate)


def build_routed_experts():
    args = (param(7, 6), param(4, 6, 5), ints(4, 7, 2), positive(7, 2))
    return routed_experts, routed_experts_reference, args, {}
