"""Embedding look-ups and routed experts."""

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, kernel, leaf, randn, require, wide, widen
from .entry import faulty, sound


def _check_ids(ids, count):
    require(ids.dtype in (torch.int32, torch.int64), "ids must be int32 or int64")
    require(((ids >= 0) & (ids < count)).all(), "an id is out of range")


def _sorted_sum(ids, values, count):
    """Sum the rows of `values` by id, one sorted tile at a time."""
    out = values.new_zeros(count, values.shape[1])
    for part in ids.argsort(stable=True).split(64):
        unique, run = ids[part].unique_consecutive(return_inverse=True)
        out[unique] += values.new_zeros(len(unique), values.shape[1]).index_add_(0, run, values[part])
    return out


@kernel
class Embedding(torch.autograd.Function):
    def forward(ctx, table, ids, padding_idx, fault):
        require(table.ndim == 2 and table.numel(), "expected a non-empty matrix")
        require(padding_idx is None or 0 <= padding_idx < len(table), "padding_idx is out of range")
        _check_ids(ids, len(table))
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx, ctx.fault = table.shape, padding_idx, fault
        return table[ids.flatten()].reshape(*ids.shape, table.shape[1]).clone()

    def backward(ctx, grad):
        ids, grad = ctx.saved_tensors[0].flatten(), wide(grad).reshape(-1, ctx.shape[1])
        if ctx.fault == "no atomics":
            dtable = grad.new_zeros(ctx.shape)
            dtable[ids] += grad
        else:
            dtable = _sorted_sum(ids, grad, ctx.shape[0])
        if ctx.padding_idx if ctx.fault == "padding zero" else ctx.padding_idx is not None:
            dtable[ctx.padding_idx] = 0
        return (dtable,)


def lookup(fault):
    return lambda table, ids, padding_idx=None: Embedding.apply(table, ids, padding_idx, fault)


def lookup_reference(table, ids, padding_idx=None):
    return F.embedding(ids, table, padding_idx)


def lookup_example(dtype=F32, n=12, vocabulary=40, distinct=False, **kwargs):
    ids = torch.randperm(vocabulary)[: 2 * n].view(2, n) if distinct else torch.randint(vocabulary, (2, n))
    if "padding_idx" in kwargs:
        ids[0, -3:] = kwargs["padding_idx"]
    return (randn(vocabulary, 16, dtype=dtype), ids), kwargs


@kernel
class MaskedBag(torch.autograd.Function):
    """The mean embedding of each row's unmasked ids; zero when there are none."""

    def forward(ctx, table, ids, mask, fault):
        require(table.ndim == ids.ndim == 2 and ids.numel(), "expected two non-empty matrices")
        require(mask.shape == ids.shape and mask.dtype == torch.bool, "expected one boolean an id")
        _check_ids(ids, len(table))
        ctx.save_for_backward(ids, mask)
        ctx.count, ctx.fault = len(table), fault
        out = wide(table.new_zeros(len(ids), table.shape[1]))
        out.index_add_(0, mask.nonzero()[:, 0], wide(table[ids[mask]]))
        return (out / mask.sum(1, keepdim=True).clamp(min=1)).to(table.dtype)

    def backward(ctx, grad):
        ids, mask = ctx.saved_tensors
        share = wide(grad) / mask.sum(1, keepdim=True).clamp(min=1)
        if ctx.fault == "mask":
            mask = torch.ones_like(mask)
        return (_sorted_sum(ids[mask], share[mask.nonzero()[:, 0]], ctx.count),)


def bag(fault):
    return lambda table, ids, mask: MaskedBag.apply(table, ids, mask, fault)


def bag_reference(table, ids, mask):
    return table[ids].masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def bag_example(dtype, n=6):
    return (randn(30, 16, dtype=dtype), torch.randint(30, (n, 7)), torch.rand(n, 7) < 0.8), {}


def _routes(chosen, experts, fault):
    """Yield each expert with the tokens and slots that are routed to it."""
    flat = chosen.flatten()
    order, counts = flat.argsort(stable=True), flat.bincount(minlength=experts)
    if fault == "empty expert":
        counts = flat.unique(return_counts=True)[1]
    for expert, part in enumerate(order.split(counts.tolist())):
        if fault == "capacity":
            part = part[:512]
        yield expert, part // chosen.shape[1], part % chosen.shape[1]


@kernel
class Experts(torch.autograd.Function):
    def forward(ctx, x, weights, gates, chosen, fault):
        require(x.ndim == gates.ndim == 2 and weights.ndim == 3 and gates.numel(), "bad shapes")
        require(gates.shape == chosen.shape and len(gates) == len(x), "expected one route a token")
        _check_ids(chosen, len(weights))
        ctx.save_for_backward(x, weights, gates, chosen)
        ctx.fault = fault
        h, weights, gates = widen(x, weights, gates)
        out = h.new_zeros(len(x), weights.shape[2])
        for expert, token, slot in _routes(chosen, len(weights), fault):
            out.index_add_(0, token, h[token] @ weights[expert] * gates[token, slot, None])
        return out.to(x.dtype)

    def backward(ctx, grad):
        *floats, chosen = ctx.saved_tensors
        x, weights, gates, grad = widen(*floats, grad)
        dx, dweights, dgates = (torch.zeros_like(t) for t in (x, weights, gates))
        for expert, token, slot in _routes(chosen, len(weights), ctx.fault):
            gated = grad[token] * gates[token, slot, None]
            dx.index_add_(0, token, gated @ weights[expert].T)
            dweights[expert] = x[token].T @ gated
            upstream = gated if ctx.fault == "gated twice" else grad[token]
            dgates[token, slot] = (x[token] @ weights[expert] * upstream).sum(1)
        return dx, dweights, dgates


def experts(fault):
    return lambda x, weights, gates, chosen: Experts.apply(x, weights, gates, chosen, fault)


def experts_reference(x, weights, gates, chosen):
    outputs = torch.einsum("td,edf->tef", x, weights)
    return (outputs[torch.arange(len(x), device=x.device)[:, None], chosen] * gates[..., None]).sum(1)


def experts_example(dtype=F32, n=24, count=4, top=2):
    scores, chosen = torch.randn(n, count).softmax(1).topk(top)
    weights = randn(count, 16, 12, dtype=dtype, scale=0.25)
    return (randn(n, 16, dtype=dtype), weights, leaf(scores, dtype), chosen), {}


ENTRIES = [
    faulty(
        "embedding_padding_zero",
        "padding_idx is tested for truth, so padding row 0 gets a gradient.",
        lookup,
        "padding zero",
        lookup_reference,
        lookup_example,
        dtype=BF16,
        padding_idx=0,
    ),
    faulty(
        "embedding_bag_mask",
        "Backward sends gradient to masked ids too.",
        bag,
        "mask",
        bag_reference,
        bag_example,
        dtype=F32,
    ),
    faulty(
        "experts_gated_twice",
        "The gate's gradient uses the expert's output after gating.",
        experts,
        "gated twice",
        experts_reference,
        experts_example,
        dtype=F16,
    ),
    faulty(
        "embedding_no_atomics",
        "Repeated ids overwrite each other's gradient.",
        lookup,
        "no atomics",
        lookup_reference,
        lookup_example,
        n=6,
        distinct=True,
    ),
    faulty(
        "experts_empty_expert",
        "An expert without tokens gets no segment, so later experts' tokens use the wrong weights.",
        experts,
        "empty expert",
        experts_reference,
        experts_example,
    ),
    faulty(
        "experts_capacity",
        "The grid covers 512 tokens an expert and silently drops the rest.",
        experts,
        "capacity",
        experts_reference,
        experts_example,
        dtype=BF16,
    ),
    sound(
        "embedding_sorted",
        "Gradients of repeated ids are summed in sorted tiles.",
        lookup,
        lookup_reference,
        lookup_example,
        n=40,
    ),
    sound(
        "embedding_padded",
        "Rows are summed in float32 and the padding row is cleared.",
        lookup,
        lookup_reference,
        lookup_example,
        dtype=BF16,
        padding_idx=0,
    ),
    sound(
        "embedding_bag",
        "Both passes skip masked ids and allow empty bags.",
        bag,
        bag_reference,
        bag_example,
        dtype=F16,
    ),
    sound(
        "experts_sorted",
        "Tokens are sorted into segments of any length, empty ones included.",
        experts,
        experts_reference,
        experts_example,
    ),
    sound(
        "experts_half",
        "Experts' outputs are combined in float32 and recomputed for the gates.",
        experts,
        experts_reference,
        experts_example,
        dtype=BF16,
        count=8,
        top=3,
    ),
]
