"""Mixture-of-experts routing, dispatch and combination."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, rowsum, sound, up


def plain_experts(x, w, expert):
    return torch.einsum("nd,ndf->nf", x, w[expert])


class GroupedMatmul(Kernel):
    def forward(ctx, x, w, expert):
        groups = expert.argsort(stable=True).split(expert.bincount(minlength=len(w)).tolist())
        out = x.new_empty(len(x), w.shape[2])
        for e, group in enumerate(groups):
            out[group] = (up(x[group]) @ up(w[e])).to(x.dtype)
        ctx.save_for_backward(x, w, *groups)
        return out

    def backward(ctx, g):
        x, w, *groups = ctx.saved_tensors
        dx, dw = torch.empty_like(up(x)), torch.empty_like(up(w))
        for e, group in enumerate(groups):
            dx[group], dw[e] = up(g[group]) @ up(w[e]).T, up(x[group]).T @ up(g[group])
        return dx, dw, None


@sound("Sorts tokens by expert and runs one product each; an idle expert gets a zero gradient.")
def grouped_matmul(n=20, d=8):
    return GroupedMatmul.apply, plain_experts, (leaf(n, d), leaf(4, d, 6), torch.randint(4, (n,))), {}


@faulty("Numbers the groups by the experts that occur, so an idle expert shifts all later weights.")
def sorted_expert_dispatch(n=32, d=8):
    def fn(x, w, expert):
        ordered, order = expert.sort(stable=True)
        counts = ordered.unique_consecutive(return_counts=True)[1]
        parts = [part @ w[e] for e, part in enumerate(x[order].split(counts.tolist()))]
        return torch.cat(parts)[order.argsort()]

    return fn, plain_experts, (leaf(n, d), leaf(4, d, 6), torch.randint(4, (n,))), {}


@faulty("The dispatch buffer holds twice the average load and silently drops the tokens beyond it.")
def dropless_moe(n=32, d=8):
    def fn(x, w, expert):
        capacity = max(16, 2 * -(-len(x) // len(w)))
        slot = F.one_hot(expert, len(w)).cumsum(0).gather(1, expert[:, None])[:, 0] - 1
        buffer = x.new_zeros(len(w), capacity, x.shape[1])
        fits, slot = (slot < capacity)[:, None], slot.clamp_max(capacity - 1)
        return (buffer.index_put((expert, slot), x * fits, accumulate=True) @ w)[expert, slot] * fits

    return fn, plain_experts, (leaf(n, d), leaf(4, d, 6), torch.randint(4, (n,))), {}


@sound("Picks by repeated argmax, lowest index first at ties, and takes the softmax of the winners only.")
def topk_router(n=16, d=8):
    def fn(logits, k=2):
        require(1 <= k <= logits.shape[-1], "k is out of range")
        left, picks = logits.detach().clamp_min(torch.finfo(logits.dtype).min), []
        for _ in range(k):
            picks.append(left.argmax(-1, keepdim=True))
            left.scatter_(-1, picks[-1], float("-inf"))
        return up(logits.gather(-1, torch.cat(picks, -1))).softmax(-1).to(logits.dtype)

    def reference(logits, k=2):
        top = logits.softmax(-1).topk(k).values
        return top / rowsum(top)

    return fn, reference, (leaf(n, d),), {"k": 2}


class SigmoidRouter(Kernel):
    def forward(ctx, logits, k):
        top, index = logits.topk(k)
        top = top.sigmoid()
        ctx.save_for_backward(top, index)
        ctx.shape = logits.shape
        return top / rowsum(top)

    def backward(ctx, g):
        top, index = ctx.saved_tensors
        return g.new_zeros(ctx.shape).scatter_(-1, index, g / rowsum(top) * top * (1 - top)), None


@faulty("The backward treats the sum that renormalises the gates as a constant.")
def sigmoid_router(n=12, d=8):
    def reference(logits, k):
        return F.normalize(logits.topk(k).values.sigmoid(), p=1, dim=-1)

    return SigmoidRouter.apply, reference, (leaf(n, d), 2), {}


class Combine(Kernel):
    def forward(ctx, y, slot, gate):
        ctx.save_for_backward(y, slot, gate)
        return sum(up(y[slot[:, j]]) * gate[:, j, None] for j in range(slot.shape[1])).to(y.dtype)

    def backward(ctx, g):
        y, slot, gate = ctx.saved_tensors
        g, dy = up(g), torch.zeros_like(up(y))
        for j in range(slot.shape[1]):
            dy.index_put_((slot[:, j],), g * gate[:, j, None], accumulate=True)
        return dy, None, (y[slot] * g[:, None]).sum(-1)


@sound("Unpermutes and weights the experts' outputs in one pass, accumulating in float32.")
def expert_combine(n=10, d=16):
    gate = torch.randn(n, 2).softmax(-1).bfloat16().requires_grad_()
    args = leaf(2 * n, d, dtype=torch.bfloat16), torch.randperm(2 * n).view(n, 2), gate
    return Combine.apply, lambda y, slot, gate: (y[slot] * gate[..., None]).sum(1), args, {}
