"""Mixture-of-experts routing."""

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, sound, up


def router(bug, n=10, experts=8):
    def forward(ctx, logits, k, renormalise):
        top, index = up(logits).sort(dim=-1, descending=True, stable=True)
        p = (top[:, :k] if renormalise else top).softmax(-1)
        ctx.save_for_backward(p, index)
        ctx.k = k
        out = torch.zeros_like(top).scatter(1, index[:, :k], p[:, :k])
        return out.to(logits.dtype)

    def backward(ctx, g):
        p, index = ctx.saved_tensors
        if bug:
            p = p[:, : ctx.k]
        picked = F.pad(up(g).gather(1, index[:, : ctx.k]), (0, p.shape[1] - ctx.k))
        ds = p * (picked - (picked * p).sum(1, keepdim=True))
        return torch.zeros_like(up(g)).scatter(1, index[:, : p.shape[1]], ds), None, None

    apply = kernel("TopKRouter", forward, backward)

    def fn(logits, k=2, renormalise=True):
        if not 1 <= k <= logits.shape[1]:
            raise ValueError("k must be between 1 and the number of experts")
        return apply(logits, k, renormalise)

    def reference(logits, k=2, renormalise=True):
        p = logits.softmax(-1) * torch.zeros_like(logits).scatter(1, logits.topk(k).indices, 1)
        return p / p.sum(-1, keepdim=True) if renormalise else p

    return fn, reference, (leaf(n, experts),), {"k": 2, "renormalise": True}


def grouped_gemm(bug, n=24, experts=4, d=8, out=6):
    def segments(assign, experts):
        order = assign.argsort(stable=True)
        counts = torch.bincount(assign, minlength=experts)
        if bug == "empty":
            counts = assign.unique(return_counts=True)[1]
        return [ids[:16] if bug == "tile" else ids for ids in order.split(counts.tolist())]

    def forward(ctx, x, w, assign):
        ctx.save_for_backward(x, w, assign)
        y = x.new_zeros(len(x), w.shape[-1])
        for e, ids in enumerate(segments(assign, len(w))):
            y[ids] = (up(x[ids]) @ up(w[e])).to(x.dtype)
        return y

    def backward(ctx, g):
        x, w, assign = ctx.saved_tensors
        dx, dw = torch.zeros_like(up(x)), torch.zeros_like(up(w))
        for e, ids in enumerate(segments(assign, len(w))):
            dx[ids], dw[e] = up(g[ids]) @ up(w[e]).T, up(x[ids]).T @ up(g[ids])
        return dx, dw, None

    def reference(x, w, assign):
        return torch.einsum("nd,ndo->no", x, w[assign])

    args = leaf(n, d), leaf(experts, d, out), torch.randperm(n) % experts
    return kernel("GroupedGemm", forward, backward), reference, args, {}


def balance(bug, n=16, experts=6):
    def forward(ctx, logits, assign):
        p = up(logits).softmax(-1)
        load = torch.bincount(assign, minlength=p.shape[1]).to(p.dtype) * p.shape[1] / len(p) ** 2
        ctx.save_for_backward(p, load)
        return (p.sum(0) @ load).to(logits.dtype)

    def backward(ctx, g):
        p, load = ctx.saved_tensors
        return g * p * (load - (p @ load)[:, None]), None

    def reference(logits, assign):
        load = F.one_hot(assign, logits.shape[1]).to(logits.dtype).mean(0)
        return logits.shape[1] * (load * logits.softmax(-1).mean(0)).sum()

    args = leaf(n, experts), torch.randint(experts, (n,))
    return kernel("LoadBalance", forward, backward), reference, args, {}


ENTRIES = [
    sound("topk_router", router, "Softmax over the winners; ties go to the lowest index."),
    faulty("topk_softmax", router, "losers", "Losing logits get no gradient when renormalise=False."),
    sound("grouped_gemm", grouped_gemm, "Sorts tokens by expert and runs one product for each."),
    faulty("expert_dispatch", grouped_gemm, "empty", "An expert with no tokens shifts later experts."),
    faulty("expert_tiles", grouped_gemm, "tile", "One tile per expert: tokens past the 16th are dropped."),
    sound("load_balance", balance, "Uses a histogram in place of a one-hot mean."),
]
