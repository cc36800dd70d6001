"""Losses that never hold a whole row of probabilities in forward."""

import torch
import torch.nn.functional as F

from .common import BF16, F16, F32, INF, finite_or_zero, kernel, randn, require, tiles, wide, widen
from .entry import faulty, sound

IGNORED = -100


def _online_stats(logits):
    """Return each row's maximum and the log of its shifted sum of exponentials."""
    peak, total = logits.new_full((len(logits), 1), -INF), 0
    for part in logits.split(128, 1):
        new_peak = torch.maximum(peak, part.amax(1, keepdim=True))
        base = finite_or_zero(new_peak)
        total = total * (peak - base).exp() + (part - base).exp().sum(1, keepdim=True)
        peak = new_peak
    return peak, total.log()


def _log_softmax(logits):
    peak, log_total = _online_stats(logits)
    return logits - peak - log_total


def _kept(labels, n, classes):
    require(n > 0 and classes > 0, "empty inputs are not supported")
    require(labels.shape == (n,) and labels.dtype == torch.int64, "expected one int64 label a row")
    kept = labels != IGNORED
    require(((labels >= 0) & (labels < classes))[kept].all(), "a label is out of range")
    return kept, (labels * kept)[:, None]


@kernel
class CrossEntropy(torch.autograd.Function):
    def forward(ctx, logits, labels, smoothing, fault):
        require(logits.ndim == 2 and 0 <= smoothing < 1, "expected 2-d logits and smoothing in [0, 1)")
        kept, index = _kept(labels, *logits.shape)
        peak, log_total = _online_stats(wide(logits))
        loss = log_total - (1 - smoothing) * (wide(logits).gather(1, index) - peak)
        if smoothing:
            loss = loss - smoothing * (wide(logits) - peak).mean(1, keepdim=True)
        ctx.save_for_backward(logits, kept, index, peak, log_total)
        ctx.smoothing, ctx.fault = smoothing, fault
        return (loss[kept].sum() / kept.sum().clamp(min=1)).to(logits.dtype)

    def backward(ctx, grad):
        logits, kept, index, peak, log_total = ctx.saved_tensors
        d = (wide(logits) - peak - log_total).exp()
        if ctx.fault != "smoothing term":
            d -= ctx.smoothing / d.shape[1]
        d.scatter_add_(1, index, torch.full_like(peak, ctx.smoothing - 1))
        count = len(kept) if ctx.fault == "count" else kept.sum().clamp(min=1)
        return (d.masked_fill(~kept[:, None], 0) * (wide(grad) / count),)


def entropy(fault):
    return lambda logits, labels, smoothing=0.0: CrossEntropy.apply(logits, labels, smoothing, fault)


def entropy_reference(logits, labels, smoothing=0.0):
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return (wide(losses).sum() / (labels != IGNORED).sum().clamp(min=1)).to(logits.dtype)


def _labels(n, classes, ignored):
    labels = torch.randint(classes, (n,))
    labels[:ignored] = IGNORED
    return labels


def entropy_example(dtype=F32, n=12, dim=200, ignored=0, **kwargs):
    return (randn(n, dim, dtype=dtype, scale=2), _labels(n, dim, ignored)), kwargs


@kernel
class LinearCrossEntropy(torch.autograd.Function):
    """Project a chunk of rows at a time and form the gradients during forward."""

    def forward(ctx, x, weight, labels, fault):
        require(x.ndim == weight.ndim == 2, "expected two matrices")
        kept, index = _kept(labels, len(x), len(weight))
        h, w = widen(x, weight)
        loss, dx, dw, count = 0, torch.zeros_like(h), torch.zeros_like(w), kept.sum().clamp(min=1)
        for i in tiles(len(x), 32):
            log_p = _log_softmax(h[i] @ w.T)
            picked = log_p.gather(1, index[i])
            loss = loss - picked[kept[i]].sum()
            d = log_p.exp().scatter_(1, index[i], picked.expm1()).masked_fill(~kept[i, None], 0)
            dx[i] = d @ w
            dw += d.T @ h[i]
        ctx.save_for_backward(dx / count, dw / count)
        ctx.fault = fault
        return (loss / count).to(x.dtype)

    def backward(ctx, grad):
        dx, dw = ctx.saved_tensors
        return dx * wide(grad), dw if ctx.fault == "upstream" else dw * wide(grad)


def head(fault):
    return lambda x, weight, labels: LinearCrossEntropy.apply(x, weight, labels, fault)


def head_reference(x, weight, labels):
    return entropy_reference(x @ weight.T, labels)


def head_example(dtype=F32, n=40, dim=150):
    return (randn(n, 16, dtype=dtype), randn(dim, 16, dtype=dtype, scale=0.25), _labels(n, dim, n // 8)), {}


@kernel
class Distillation(torch.autograd.Function):
    """KL(target || softmax(logits)) for each row. The target need not sum to one."""

    def forward(ctx, logits, target, fault):
        require(logits.ndim == 2 and logits.numel() and logits.shape == target.shape, "bad shapes")
        require(not ctx.needs_input_grad[1], "the target has no gradient")
        require((target >= 0).all(), "the target must not be negative")
        ctx.save_for_backward(logits, target)
        t = wide(target)
        terms = t * (t.log() - _log_softmax(wide(logits)))
        if fault != "zero target":
            terms = terms.masked_fill(t == 0, 0)
        return sum(part.sum(1) for part in terms.split(128, 1)).to(logits.dtype)

    def backward(ctx, grad):
        logits, target, grad = widen(*ctx.saved_tensors, grad)
        return ((_log_softmax(logits).exp() * target.sum(1, keepdim=True) - target) * grad[:, None],)


def kl(fault):
    return lambda logits, target: Distillation.apply(logits, target, fault)


def kl_reference(logits, target):
    return (torch.xlogy(target, target) - target * logits.log_softmax(1).masked_fill(target == 0, 0)).sum(1)


def kl_example(dtype=F32, n=8, dim=50, scale=1.0):
    return (randn(n, dim, dtype=dtype), (torch.randn(n, dim) * scale).softmax(1).to(dtype)), {}


@kernel
class BinaryCrossEntropy(torch.autograd.Function):
    def forward(ctx, logits, target, pos_weight, fault):
        require(logits.shape == target.shape, "shapes do not match")
        ctx.save_for_backward(logits, target)
        ctx.pos_weight, ctx.fault = pos_weight, fault
        x, y = widen(logits, target)
        tail = (-x.abs()).exp().log1p()
        loss = (1 - y) * (x.clamp(min=0) + tail) + pos_weight * y * (tail - x.clamp(max=0))
        return loss.to(logits.dtype)

    def backward(ctx, grad):
        x, y, grad = widen(*ctx.saved_tensors, grad)
        w = ctx.pos_weight
        dx = (1 - y) * x.sigmoid() - w * y * (-x).sigmoid()
        if ctx.fault == "positive weight":
            dx = (x.sigmoid() - y) * (1 + (w - 1) * y)
        return grad * dx, grad * (F.logsigmoid(-x) - w * F.logsigmoid(x))


def binary(fault):
    return lambda logits, target, pos_weight=1.0: BinaryCrossEntropy.apply(logits, target, pos_weight, fault)


def binary_reference(logits, target, pos_weight=1.0):
    return -pos_weight * target * F.logsigmoid(logits) - (1 - target) * F.logsigmoid(-logits)


def binary_example(dtype=F16, n=16, scale=2.0):
    target = torch.rand(n, 10).to(dtype)
    return (randn(n, 10, dtype=dtype, scale=scale), target), {"pos_weight": 2.0}


ENTRIES = [
    faulty(
        "cross_entropy_smoothing_term",
        "Backward omits the uniform share of the smoothed label.",
        entropy,
        "smoothing term",
        entropy_reference,
        entropy_example,
        smoothing=0.1,
    ),
    faulty(
        "linear_cross_entropy_upstream",
        "The weight gradient is not scaled by the loss's own gradient, as if that were always one.",
        head,
        "upstream",
        head_reference,
        head_example,
        dtype=BF16,
    ),
    faulty(
        "binary_cross_entropy_weight",
        "Backward applies pos_weight by a formula that holds only for hard labels.",
        binary,
        "positive weight",
        binary_reference,
        binary_example,
    ),
    faulty(
        "cross_entropy_count",
        "Backward averages over all rows, counting those with ignored labels.",
        entropy,
        "count",
        entropy_reference,
        entropy_example,
    ),
    faulty(
        "kl_zero_target",
        "A target probability of zero gives 0 * log 0, which is NaN.",
        kl,
        "zero target",
        kl_reference,
        kl_example,
        dtype=F16,
    ),
    sound(
        "cross_entropy_online",
        "An online log-sum-exp, with ignored rows left out of both sum and count.",
        entropy,
        entropy_reference,
        entropy_example,
        ignored=3,
    ),
    sound(
        "cross_entropy_smoothed",
        "Smoothing is applied to shifted float32 logits in both passes.",
        entropy,
        entropy_reference,
        entropy_example,
        dtype=BF16,
        smoothing=0.1,
    ),
    sound(
        "linear_cross_entropy",
        "Gradients formed in forward are kept wide and scaled out of place in backward.",
        head,
        head_reference,
        head_example,
    ),
    sound(
        "kl_tiled",
        "Zero targets are masked and the gradient allows for the target's total mass.",
        kl,
        kl_reference,
        kl_example,
    ),
    sound(
        "binary_cross_entropy",
        "Softplus is evaluated in its overflow-free form in float32.",
        binary,
        binary_reference,
        binary_example,
    ),
]
