"""Losses."""

import torch
import torch.nn.functional as F

from .common import faulty, kernel, leaf, sound, tiles, up


def row_losses(z, target):
    """Return each row's cross entropy and its gradient; rows labelled -100 give zero."""
    live, index = (target != -100)[:, None], target.clamp_min(0)[:, None]
    z = z - z.amax(1, keepdim=True)
    lse = z.new_full((len(z),), float("-inf"))
    for t in tiles(z.shape[1], 16):
        lse = torch.logaddexp(lse, z[:, t].logsumexp(1))
    grad = (z - lse[:, None]).exp().scatter_add(1, index, -z.new_ones(index.shape))
    return torch.where(live, lse[:, None] - z.gather(1, index), 0)[:, 0], torch.where(live, grad, 0)


def cross_entropy(bug, n=10, vocab=37):
    def forward(ctx, logits, target):
        loss, grad = row_losses(up(logits), target)
        count = len(target) if bug == "count" else int((target != -100).sum())
        ctx.save_for_backward(grad / max(count, 1))
        return (loss.sum() / count).to(logits.dtype)

    def backward(ctx, g):
        (grad,) = ctx.saved_tensors
        return grad.clone() if bug == "upstream" else grad * g, None

    def reference(logits, target):
        return F.cross_entropy(logits, target, ignore_index=-100)

    args = leaf(n, vocab), torch.randint(vocab, (n,))
    return kernel("CrossEntropy", forward, backward), reference, args, {}


def linear_cross_entropy(bug, n=16, d=12, vocab=29):
    def forward(ctx, x, w, target):
        h, weight = up(x), up(w)
        total, dx, dw = h.new_zeros(()), torch.zeros_like(h), torch.zeros_like(weight)
        chunks, count = tiles(len(x), 8), int((target != -100).sum())
        for t in chunks:
            loss, grad = row_losses(h[t] @ weight.T, target[t])
            share = max(int((target[t] != -100).sum()) * len(chunks) if bug else count, 1)
            total += loss.sum() / share
            dx[t] = grad @ weight / share
            dw += grad.T @ h[t] / share
        ctx.save_for_backward(dx, dw)
        return (total if count else total + float("nan")).to(x.dtype)

    def backward(ctx, g):
        return *(t * g for t in ctx.saved_tensors), None

    def reference(x, w, target):
        return F.cross_entropy(x @ w.T, target)

    args = leaf(n, d), leaf(vocab, d, scale=0.3), torch.randint(vocab, (n,))
    return kernel("LinearCrossEntropy", forward, backward), reference, args, {}


def binary(bug, n=8, c=11):
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        z, y = up(logits), up(target)
        soft = z.exp().log1p() - z * y if bug else z.clamp_min(0) - z * y + (-z.abs()).exp().log1p()
        return soft.mean().to(logits.dtype)

    def backward(ctx, g):
        z, y = map(up, ctx.saved_tensors)
        return (z.sigmoid() - y) * g / z.numel(), -z * g / z.numel()

    def reference(logits, target):
        return F.binary_cross_entropy_with_logits(logits, target)

    return kernel("BCE", forward, backward), reference, (leaf(n, c), torch.rand(n, c)), {}


def divergence(bug, n=6, c=20):
    def forward(ctx, logits, target):
        logp, y = up(logits).log_softmax(-1), up(target)
        ctx.save_for_backward(logp, y)
        entropy = y * y.log() if bug else torch.xlogy(y, y)
        return ((entropy - y * logp).sum(-1).sum() / len(y)).to(logits.dtype)

    def backward(ctx, g):
        logp, y = ctx.saved_tensors
        dy = (y.log() + 1 - logp) * g / len(y) if ctx.needs_input_grad[1] else None
        return (logp.exp() * y.sum(-1, keepdim=True) - y) * g / len(y), dy

    def reference(logits, target):
        return F.kl_div(logits.log_softmax(-1), target, reduction="batchmean")

    return kernel("KLDiv", forward, backward), reference, (leaf(n, c), torch.randn(n, c).softmax(-1)), {}


def huber(bug, n=12, c=4):
    def forward(ctx, x, y, delta):
        diff = up(x) - up(y)
        clipped = diff.clamp(-delta, delta)
        ctx.save_for_backward(clipped / delta if bug else clipped)
        return (clipped * (diff - clipped / 2)).mean().to(x.dtype)

    def backward(ctx, g):
        (slope,) = ctx.saved_tensors
        return slope * g / slope.numel(), -slope * g / slope.numel(), None

    apply = kernel("Huber", forward, backward)

    def fn(x, y, delta=1.0):
        return apply(x, y, delta)

    def reference(x, y, delta=1.0):
        return F.huber_loss(x, y, delta=delta)

    return fn, reference, (leaf(n, c), torch.randn(n, c)), {"delta": 1.0}


def dice(bug, n=3, pixels=50):
    def forward(ctx, logits, mask):
        p, y = up(logits).sigmoid(), up(mask)
        top, bottom = 2 * (p * y).sum(1, keepdim=True) + 1, (p + y).sum(1, keepdim=True) + 1
        ctx.save_for_backward(p, y, top, bottom)
        return (1 - top / bottom)[:, 0].to(logits.dtype)

    def backward(ctx, g):
        p, y, top, bottom = ctx.saved_tensors
        g, ratio = g[:, None] / bottom, top / bottom
        return g * (ratio - 2 * y) * p * (1 - p), g * (ratio - 2 * p)

    def reference(logits, mask):
        p = logits.sigmoid()
        return 1 - (2 * (p * mask).sum(1) + 1) / (p.sum(1) + mask.sum(1) + 1)

    args = leaf(n, pixels), (torch.rand(n, pixels) < 0.4).float()
    return kernel("Dice", forward, backward), reference, args, {}


ENTRIES = [
    sound("cross_entropy", cross_entropy, "Tiled log-sum-exp; the gradient is computed in the forward."),
    faulty("cross_entropy_mean", cross_entropy, "count", "Ignored (-100) rows count in the mean."),
    faulty("cross_entropy_last", cross_entropy, "upstream", "Ignores the upstream gradient (loss scaling)."),
    sound("linear_cross_entropy", linear_cross_entropy, "Row chunks share one global token count."),
    faulty("chunked_lm_head", linear_cross_entropy, "means", "Averages chunk means; wrong if uneven.", n=12),
    sound("bce_logits", binary, "Uses the stable max and log1p form."),
    faulty("bce_softplus", binary, "exp", "log1p(exp(x)) overflows for logits above 88."),
    sound("kl_div", divergence, "Fuses log-softmax and handles zero targets with xlogy."),
    faulty("distill_kl", divergence, "zero", "0 * log(0) is NaN for sparse or one-hot targets."),
    sound("huber", huber, "A branch-free form of the same function."),
    faulty("huber_fused", huber, "delta", "Has smooth L1's gradient; wrong unless delta is 1."),
    sound("dice", dice, "Closed-form gradient from saved row sums."),
]
