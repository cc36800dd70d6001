"""Functions that differ from their references in ways that are no fault."""

import math
from functools import partial

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional

from tests.zoo.entries import XW, XY, add, custom, randn, rms_norm, softmax, softmax_backward, vjp_of, wide

sound = partial(add, "sound")
QKV = randn(*[(2, 2, 8, 16)] * 3)
XWB = randn((6, 32), (32,), (32,))


def one_after_another(x):
    return torch.from_numpy(
        wide(x).detach().numpy().cumsum(-1).take(-1, -1) if x.shape[-1] else wide(x).detach().numpy().sum(-1)
    ).to(x.dtype)


def in_any_order(g, x, b):
    rows = wide(g).reshape(math.prod(g.shape[:-1]), g.shape[-1])
    return g, rows[torch.randperm(len(rows), generator=shuffler)].sum(0).to(g.dtype)


def online_softmax(x):
    scores = wide(x)
    peak, total = torch.full_like(scores[..., :1], torch.finfo(scores.dtype).min), 0
    for block in scores.split(16, -1):
        new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
        total = total * (peak - new_peak).exp() + (block - new_peak).exp().sum(-1, keepdim=True)
        peak = new_peak
    return ((scores - peak).exp() / total).to(x.dtype)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


class FusedAttention(torch.autograd.Function):
    """Saves the logsumexp and the rounded output, and recomputes the probabilities."""

    @staticmethod
    def forward(ctx, q, k, v):
        scores = wide(q) @ wide(k).mT / q.shape[-1] ** 0.5
        total = scores.logsumexp(-1, keepdim=True)
        output = (scores.softmax(-1) @ wide(v)).to(q.dtype)
        ctx.save_for_backward(q, k, v, total, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        dtype = g.dtype
        q, k, v, total, output, g = map(wide, (*ctx.saved_tensors, g))
        scale = q.shape[-1] ** -0.5
        p = (q @ k.mT * scale - total).exp()
        to_scores = p * (g @ v.mT - (g * output).sum(-1, keepdim=True)) * scale
        return (to_scores @ k).to(dtype), (to_scores.mT @ q).to(dtype), (p.mT @ g).to(dtype)


def from_output(forward, slope):
    return custom(forward, lambda g, x: g * slope(forward(x)))


def first_maximum(g, x):
    return torch.zeros_like(x).scatter(-1, x.argmax(-1, keepdim=True), g[..., None])


def refuses_float64(x):
    if x.dtype == torch.float64:
        raise NotImplementedError("no float64 kernel")
    return x.sin()


def dense_whole_blocks_only(x):
    if not x.is_contiguous() or x.shape[-1] % 32:
        raise ValueError("x must be contiguous, with rows of whole blocks")
    return softmax(x)


def plain_layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w + b


def bare_layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def plain_cross_entropy(x, target):
    return (x.logsumexp(-1) - x.gather(-1, target[:, None])[:, 0]).mean()


def plain_gelu(x):
    return x * (1 + torch.erf(x / 2**0.5)) / 2


def plain_swiglu(a, b):
    return a * a.sigmoid() * b


def fused(fn):
    """Computed in float32 at least and rounded once, with a backward of its own."""

    def rounded_once(*inputs):
        return fn(*map(wide, inputs)).to(inputs[0].dtype)

    return custom(rounded_once, vjp_of(rounded_once))


shuffler = torch.Generator()
sound(
    "sequential_sum",
    custom(one_after_another, lambda g, x: g[..., None].expand(x.shape)),
    lambda x: x.sum(-1),
)
sound("reversed_sum", lambda x: x.flip(-1).sum(-1), lambda x: x.sum(-1))
sound("atomics", custom(torch.add, in_any_order), torch.add, XW)
sound("relu_slope_one_at_zero", custom(torch.relu, lambda g, x: g * (x >= 0)), torch.relu)
sound("abs_slope_one_at_zero", custom(torch.abs, lambda g, x: torch.where(x >= 0, g, -g)), torch.abs)
sound("first_of_tied_maxima", custom(lambda x: x.amax(-1), first_maximum), lambda x: x.amax(-1))
sound("split_between_tied_maxima", lambda x: x.amax(-1), lambda x: x.max(-1).values)
sound("largest_magnitude", lambda x: x.abs().flatten().max(0).values, lambda x: x.abs().max())
sound("maximum_prefers_the_first", lambda a, b: torch.where(a >= b, a, b), torch.maximum, XY)
sound("sort_in_another_order", lambda x: x.flip(-1).sort(-1).values, lambda x: x.sort(-1).values)
sound("online_softmax", custom(online_softmax, softmax_backward), softmax)
sound("fused_attention", FusedAttention.apply, attention, QKV)
sound("stock_attention", functional.scaled_dot_product_attention, attention, QKV)
sound("fused_rms_norm", fused(rms_norm), rms_norm, XW)
sound("fused_swiglu", fused(lambda a, b: functional.silu(a) * b), plain_swiglu, XY)
sound("stock_layer_norm", lambda x, w, b: functional.layer_norm(x, x.shape[-1:], w, b), plain_layer_norm, XWB)
sound("bare_layer_norm", bare_layer_norm, lambda x: functional.layer_norm(x, x.shape[-1:]))
sound("stock_gelu", functional.gelu, plain_gelu)
sound("stock_log_softmax", lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, keepdim=True))
sound(
    "stock_cross_entropy",
    functional.cross_entropy,
    plain_cross_entropy,
    lambda: [torch.randn(6, 32), torch.randint(32, (6,))],
)
sound("stock_linear", functional.linear, lambda x, w, b: x @ w.T + b, randn((6, 32), (16, 32), (16,)))
sound(
    "stock_embedding",
    lambda w, i: functional.embedding(i, w),
    lambda w, i: w[i],
    lambda: [torch.randn(10, 8), torch.randint(10, (6,))],
)
sound("tanh_from_output", from_output(torch.tanh, lambda y: 1 - y * y), torch.tanh)
sound("sigmoid_from_output", from_output(torch.sigmoid, lambda y: y * (1 - y)), torch.sigmoid)
sound("no_float64_kernel", refuses_float64, torch.sin)
sound("refuses_other_layouts_and_shapes", dense_whole_blocks_only, softmax)
sound(
    "straight_through",
    custom(torch.round, lambda g, x: g),
    lambda x: x + (x.round() - x).detach(),
    alone=False,
)
sound("overflows_and_underflows", torch.exp, lambda x: x.exp(), lambda: [torch.randn(6, 32) * 8])
sound(
    "log_near_zero",
    custom(torch.log, lambda g, x: g / x),
    torch.log,
    lambda: [(torch.rand(6, 32) + 1) * 1e-4],
)
sound("huge_gradient", lambda x: (wide(x).sin() * 1e12).to(x.dtype), lambda x: x.sin() * 1e12)
sound("tiny_gradient", lambda x: (wide(x).sin() * 1e-12).to(x.dtype), lambda x: x.sin() * 1e-12)
