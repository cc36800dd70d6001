"""Mixture-of-experts routing and dispatch."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, rows, sound, up, ups


class TopKGate(Function):
    @staticmethod
    def forward(ctx, logits, k):
        require(1 <= k <= logits.shape[1], "k must lie between 1 and the number of experts")
        best = up(logits).sort(dim=1, descending=True, stable=True)
        weight = best.values[:, :k].softmax(1)
        ctx.save_for_backward(weight, best.indices[:, :k])
        ctx.shape = logits.shape
        return weight.to(logits.dtype)

    @first_order
    def backward(ctx, g):
        weight, index = ctx.saved_tensors
        local = weight * (g - (g * weight).sum(1, keepdim=True))
        return local.new_zeros(ctx.shape).scatter_(1, index, local), None


@sound("Takes the softmax of the top logits alone; ties go to the lowest expert, an equally valid choice.")
def topk_gate(t=12, d=8):
    def reference(logits, k):
        weight = logits.softmax(1).topk(k, 1).values
        return weight / weight.sum(1, keepdim=True)

    return TopKGate.apply, reference, (leaf(t, d), 2), {}


@faulty("The renormalising sum is treated as a constant in the backward.")
def sigmoid_gate(t=12, d=8):
    def fn(logits, k):
        weight = up(logits).topk(k, 1).values.sigmoid()
        return (weight / weight.sum(1, keepdim=True).detach()).to(logits.dtype)

    return fn, lambda logits, k: F.normalize(logits.sigmoid().topk(k, 1).values, p=1), (leaf(t, d), 2), {}


class GroupedMatmul(Function):
    @staticmethod
    def forward(ctx, x, w, expert):
        ctx.save_for_backward(x, w, expert)
        out = x.new_empty(len(x), w.shape[2])
        groups = expert.argsort(stable=True).split(expert.bincount(minlength=len(w)).tolist())
        for e, index in enumerate(groups):
            out[index] = (up(x[index]) @ up(w[e])).to(x.dtype)
        return out

    @first_order
    def backward(ctx, g):
        x, w, expert = ctx.saved_tensors
        x, w, g = ups(x, w, g)
        dx, dw = torch.zeros_like(x), torch.zeros_like(w)
        for e in range(len(w)):
            mine = expert == e
            dx[mine], dw[e] = g[mine] @ w[e].T, x[mine].T @ g[mine]
        return dx, dw, None


def grouped_reference(x, w, expert):
    return torch.einsum("td,tdo->to", x, w[expert])


@sound("Sorts tokens by expert; experts without tokens get a zero gradient.")
def grouped_gemm(t=20, d=8):
    return GroupedMatmul.apply, grouped_reference, (leaf(t, d), leaf(4, d, 6), torch.randint(4, (t,))), {}


@faulty("Groups are numbered from the experts present, so an idle expert shifts later experts' weights.")
def expert_linear(t=32, d=8):
    def fn(x, w, expert):
        return GroupedMatmul.apply(x, w, expert.unique(return_inverse=True)[1])

    return fn, grouped_reference, (leaf(t, d), leaf(4, d, 8), torch.randperm(t) % 4), {}


@faulty("Dispatch buffers hold twice the mean load, and skewed routing silently drops the overflow.")
def dropless_dispatch(t=32, d=8):
    def fn(x, w, expert):
        capacity = 2 * math.ceil(len(x) / len(w))
        slot = F.one_hot(expert, len(w)).cumsum(0).gather(1, expert[:, None])
        return GroupedMatmul.apply(x * (slot <= capacity), w, expert)

    return fn, grouped_reference, (leaf(t, d), leaf(4, d, 8), torch.randint(4, (t,))), {}


class Combine(Function):
    @staticmethod
    def forward(ctx, y, weight, slot):
        ctx.save_for_backward(y, weight, slot)
        return sum(up(y[slot[:, j]]) * weight[:, j, None] for j in range(slot.shape[1])).to(y.dtype)

    @first_order
    def backward(ctx, g):
        y, weight, slot = ctx.saved_tensors
        g = up(g)[:, None]
        dy = torch.zeros_like(up(y)).index_add_(0, slot.flatten(), rows(g * weight[..., None]))
        return dy, (g * y[slot]).sum(-1), None


class FastCombine(Combine):
    @first_order
    def backward(ctx, g):
        y, weight, slot = ctx.saved_tensors
        if not ctx.needs_input_grad[0]:
            return None, None, None
        dy = torch.zeros_like(y).index_add_(0, slot.flatten(), rows(g[:, None] * weight[..., None]))
        return dy, (g[:, None] * y[slot]).sum(-1), None


def combine_reference(y, weight, slot):
    return torch.einsum("tkd,tk->td", y[slot], weight)


def combine_args(t, d, dtype):
    weight = torch.randn(t, 2).softmax(1).to(dtype).requires_grad_()
    return leaf(2 * t, d, dtype=dtype), weight, torch.randperm(2 * t).view(t, 2)


@sound("Accumulates the k expert outputs in float32 and scatters gradients with adds.")
def unpermute_combine(t=10, d=16):
    return Combine.apply, combine_reference, combine_args(t, d, torch.bfloat16), {}


@faulty("Skips the whole backward when expert outputs need no gradient, so router-only training gets none.")
def weighted_combine(t=10, d=16):
    return FastCombine.apply, combine_reference, combine_args(t, d, torch.float32), {}


class Balance(Function):
    @staticmethod
    def forward(ctx, logits, chosen):
        p = up(logits).softmax(1)
        load = (
            chosen.flatten().bincount(minlength=p.shape[1]).to(p.dtype) * p.shape[1] / chosen.numel() / len(p)
        )
        ctx.save_for_backward(p, load)
        return (p @ load).sum().to(logits.dtype)

    @first_order
    def backward(ctx, g):
        p, load = ctx.saved_tensors
        return g * p * (load - (p @ load)[:, None]), None


@sound("Counts assignments with a histogram instead of a one-hot tensor.")
def load_balance_loss(t=24, d=6):
    def reference(logits, chosen):
        n = logits.shape[1]
        return n * (F.one_hot(chosen, n).to(logits.dtype).mean((0, 1)) * logits.softmax(1).mean(0)).sum()

    return Balance.apply, reference, (leaf(t, d), torch.randint(d, (t, 2))), {}
