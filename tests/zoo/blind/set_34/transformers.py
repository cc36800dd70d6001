"""Position encodings, caches and expert routing."""

from typing import ClassVar

import torch
from torch.autograd.function import once_differentiable

from .common import param


def rotary_angles(x, base):
    length, width = x.shape[-2:]
    steps = torch.arange(0, width, 2, dtype=torch.float64, device=x.device)
    return torch.arange(length, device=x.device)[:, None] * base ** (-steps / width)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Rope(torch.autograd.Function):
    tables: ClassVar[dict] = {}

    @staticmethod
    def forward(ctx, x, base):
        key = (x.shape[-2:], x.dtype, x.device)
        if key not in Rope.tables:
            angles = rotary_angles(x, base)
            Rope.tables[key] = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        ctx.cos, ctx.sin = Rope.tables[key]
        return rotate_halves(x, ctx.cos, ctx.sin)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return rotate_halves(grad, ctx.cos, -ctx.sin), None


def rope(x, base=10000.0):
    return Rope.apply(x, base)


def rope_reference(x, base=10000.0):
    angles = rotary_angles(x, base)
    return rotate_halves(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


def build_rope():
    return rope, rope_reference, (param(2, 2, 6, 8),), {"base": 10000.0}


class PartialRope(torch.autograd.Function):
    tables: ClassVar[dict] = {}

    @staticmethod
    def forward(ctx, x, width, base):
        head, length = x[..., :width], x.shape[-2]
        key = (head.shape[-1], float(base), x.dtype, x.device)
        if key not in PartialRope.tables or len(PartialRope.tables[key][0]) < length:
            angles = rotary_angles(head, base)
            PartialRope.tables[key] = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        ctx.cos, ctx.sin = (table[:length] for table in PartialRope.tables[key])
        ctx.width = width
        return torch.cat([rotate_halves(head, ctx.cos, ctx.sin), x[..., width:]], -1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        head = rotate_halves(grad[..., : ctx.width], ctx.cos, -ctx.sin)
        return torch.cat([head, grad[..., ctx.width :]], -1), None, None


def partial_rope(x, width, base=10000.0):
    return PartialRope.apply(x, width, base)


def partial_rope_reference(x, width, base=10000.0):
    angles = rotary_angles(x[..., :width], base)
    turned = torch.complex(*x[..., :width].double().chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real.to(x.dtype), turned.imag.to(x.dtype), x[..., width:]], -1)


def build_partial_rope():
    return partial_rope, partial_rope_reference, (param(2, 2, 6, 12), 8), {}


class RelativePositionBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, length):
        reach = table.shape[1] // 2
        buckets = torch.arange(1 - length, length, device=table.device).clamp(-reach, reach) + reach
        ctx.save_for_backward(buckets)
        ctx.shape = table.shape
        return table[:, buckets].unfold(1, length, 1).flip(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (buckets,) = ctx.saved_tensors
        length = grad.shape[-1]
        sums = torch.stack([grad.diagonal(d, 1, 2).sum(-1) for d in range(1 - length, length)], 1)
        return grad.new_zeros(ctx.shape).index_add_(1, buckets, sums), None


def relative_position_bias(table, length):
    return RelativePositionBias.apply(table, length)


def relative_position_bias_reference(table, length):
    reach, positions = table.shape[1] // 2, torch.arange(length, device=table.device)
    return table[:, (positions - positions[:, None]).clamp(-reach, reach) + reach]


def build_relative_position_bias():
    return relative_position_bias, relative_position_bias_reference, (param(2, 7), 6), {}


@torch.no_grad()
def ring_cache_write(cache, tokens, position):
    start = position % cache.shape[1]
    count = min(tokens.shape[1], cache.shape[1] - start)
    cache.narrow(1, start, count).copy_(tokens[:, :count])
    return cache


@torch.no_grad()
def ring_cache_write_reference(cache, tokens, position):
    for step in range(tokens.shape[1]):
        cache[:, (position + step) % cache.shape[1]] = tokens[:, step]
    return cache


def build_ring_cache_write():
    return ring_cache_write, ring_cache_write_reference, (torch.randn(2, 8, 4), torch.randn(2, 3, 4), 2), {}


class MergeAttentionStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, left_lse, right, right_lse):
        gap = (left_lse - right_lse)[..., None]
        a, b = gap.sigmoid(), (-gap).sigmoid()
        ctx.save_for_backward(left, right, a, b)
        return a * left + b * right

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        left, right, a, b = ctx.saved_tensors
        dgap = (grad * (left - right) * a * b).sum(-1)
        return grad * a, dgap, grad * b, -dgap


def merge_attention_states(left, left_lse, right, right_lse):
    return MergeAttentionStates.apply(left, left_lse, right, right_lse)


def merge_attention_states_reference(left, left_lse, right, right_lse):
    weights = torch.stack([left_lse, right_lse], -1).softmax(-1)
    return weights[..., :1] * left + weights[..., 1:] * right


def build_merge_attention_states():
    return (
        merge_attention_states,
        merge_attention_states_reference,
        (param(5, 2, 8), param(5, 2), param(5, 2, 8), param(5, 2)),
        {},
    )


class TopKRouter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, k):
        probs = logits.softmax(-1)
        gates, chosen = probs.topk(k, -1)
        total = gates.sum(-1, keepdim=True)
        ctx.save_for_backward(probs, chosen, total)
        return gates / total

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        probs, chosen, total = ctx.saved_tensors
        dprobs = torch.zeros_like(probs).scatter_(-1, chosen, grad / total)
        return probs * (dprobs - (dprobs * probs).sum(-1, keepdim=True)), None


def top_k_router(logits, k):
    return TopKRouter.apply(logits, k)


def top_k_router_reference(logits, k):
    return logits.topk(k, -1).values.softmax(-1)


def build_top_k_router():
    return top_k_router, top_k_router_reference, (param(6, 8), 2), {}


class ExpertMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, experts):
        if len(experts) != len(x):
            raise ValueError("each token needs one expert")
        ctx.groups = experts.argsort(stable=True).split(experts.bincount(minlength=len(weights)).tolist())
        ctx.save_for_backward(x, weights)
        out = x.new_empty(len(x), weights.shape[-1])
        for rows, weight in zip(ctx.groups, weights, strict=True):
            out[rows] = x[rows] @ weight
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weights = ctx.saved_tensors
        dx, dweights = x.new_empty(x.shape), weights.new_empty(weights.shape)
        for expert, rows in enumerate(ctx.groups):
            dx[rows] = grad[rows] @ weights[expert].T
            dweights[expert] = x[rows].T @ grad[rows]
        return dx, dweights, None


def expert_matmul(x, weights, experts):
    return ExpertMatmul.apply(x, weights, experts)


def expert_matmul_reference(x, weights, experts):
    return torch.einsum("ti,tio->to", x, weights[experts])


def build_expert_matmul():
    return expert_matmul, expert_matmul_reference, (param(10, 6), param(4, 6, 5), torch.randint(4, (10,))), {}
