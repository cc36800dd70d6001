"""Loss functions."""

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, rowsum, sound, tiles, up

IGNORE = -100


def loss_and_grad(logits, target, smoothing=0.0):
    """Per-row cross-entropy and its gradient, both zero on ignored rows."""
    z = up(logits)
    z = z - z.amax(-1, keepdim=True)
    logp = z - sum(rowsum(z[:, t].exp()) for t in tiles(z.shape[1], 32)).log()
    live, index = target != IGNORE, target.clamp_min(0)[:, None]
    loss = -logp.gather(1, index)[:, 0]
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * logp.mean(-1)
    wanted = torch.zeros_like(z).scatter_(1, index, 1 - smoothing) + smoothing / z.shape[1]
    return loss.where(live, 0), (logp.exp() - wanted).where(live[:, None], 0), live.sum()


class CrossEntropy(Kernel):
    def forward(ctx, logits, target, smoothing):
        loss, grad, count = loss_and_grad(logits, target, smoothing)
        ctx.save_for_backward(grad / count.clamp_min(1))
        return (loss.sum() / count).to(logits.dtype)

    def backward(ctx, g):
        return ctx.saved_tensors[0] * g, None, None


def plain_smoothed(logits, target, label_smoothing=0.0):
    return F.cross_entropy(logits, target, label_smoothing=label_smoothing)


@sound("Sums the vocabulary in tiles, and handles ignored rows and smoothing in both passes.")
def tiled_cross_entropy(n=12, d=50):
    def fn(logits, target, label_smoothing=0.0):
        return CrossEntropy.apply(logits, target, label_smoothing)

    target = torch.randint(d, (n,))
    target[3::5] = IGNORE
    return fn, plain_smoothed, (leaf(n, d), target), {"label_smoothing": 0.1}


class TokenLoss(CrossEntropy):
    def forward(ctx, logits, target, smoothing):
        loss, grad, _ = loss_and_grad(logits, target, smoothing)
        ctx.save_for_backward(grad / len(target))
        return loss.mean().to(logits.dtype)


@faulty("Skips ignored targets in the sum but still counts them in the mean.")
def token_cross_entropy(n=16, d=40):
    def fn(logits, target, ignore_index=-100):
        return TokenLoss.apply(logits, target.masked_fill(target == ignore_index, IGNORE), 0.0)

    def reference(logits, target, ignore_index=-100):
        return F.cross_entropy(logits, target, ignore_index=ignore_index)

    return fn, reference, (leaf(n, d), torch.randint(d, (n,))), {}


class InplaceCrossEntropy(Kernel):
    def forward(ctx, logits, target):
        ctx.save_for_backward(logits, target)
        return loss_and_grad(logits, target)[0].to(logits.dtype)

    def backward(ctx, g):
        logits, target = ctx.saved_tensors
        return logits.data.copy_(loss_and_grad(logits, target)[1] * g[:, None]), None


@faulty("The backward writes the gradient over the caller's logits without telling autograd.")
def low_memory_cross_entropy(n=8, d=64):
    def reference(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    return InplaceCrossEntropy.apply, reference, (leaf(n, d), torch.randint(d, (n,))), {}


class LinearCrossEntropy(Kernel):
    def forward(ctx, x, w, target):
        dx, dw, total = torch.zeros_like(up(x)), torch.zeros_like(up(w)), up(x).new_zeros(())
        for t in tiles(len(x), 4):
            loss, grad, _ = loss_and_grad(up(x[t]) @ up(w).T, target[t])
            total += loss.sum()
            dx[t] = grad @ up(w)
            dw += grad.T @ up(x[t])
        count = (target != IGNORE).sum()
        ctx.save_for_backward(dx / count.clamp_min(1), dw / count.clamp_min(1))
        return (total / count).to(x.dtype)

    def backward(ctx, g):
        dx, dw = ctx.saved_tensors
        return dx * g, dw * g, None


def plain_head(x, w, target):
    return F.cross_entropy(F.linear(x, w), target)


@sound("Forms the gradients chunk by chunk in the forward, then scales them by the incoming one.")
def fused_linear_cross_entropy(n=10, d=16):
    args = leaf(n, d), leaf(45, d, scale=0.3), torch.randint(45, (n,))
    return LinearCrossEntropy.apply, plain_head, args, {}


class HeadLoss(LinearCrossEntropy):
    def backward(ctx, g):
        dx, dw = ctx.saved_tensors
        return dx * g, dw.clone(), None


@faulty("The weight gradient ignores the incoming gradient, so a scaled loss trains wrongly.")
def lm_head_loss(n=8, d=16):
    return HeadLoss.apply, plain_head, (leaf(n, d), leaf(32, d, scale=0.3), torch.randint(32, (n,))), {}


class KL(Kernel):
    def forward(ctx, logq, p):
        ctx.save_for_backward(p)
        return ((up(p) * (up(p).log() - logq)).sum() / len(p)).to(logq.dtype)

    def backward(ctx, g):
        (p,) = ctx.saved_tensors
        return -up(p) * g / len(p), None


@faulty("Computes 0 * log 0 as NaN when the teacher gives a class no probability.")
def distillation_kl(n=8, d=20):
    args = torch.randn(n, d).log_softmax(-1).requires_grad_(), torch.randn(n, d).softmax(-1)
    return KL.apply, lambda logq, p: F.kl_div(logq, p, reduction="batchmean"), args, {}


class BCE(Kernel):
    def forward(ctx, x, y):
        require(x.shape == y.shape, "logits and targets must have one shape")
        ctx.save_for_backward(x, y)
        z = up(x)
        return (z.clamp_min(0) - z * y + (-z.abs()).exp().log1p()).mean().to(x.dtype)

    def backward(ctx, g):
        x, y = map(up, ctx.saved_tensors)
        return (x.sigmoid() - y) * g / x.numel(), -x * g / x.numel()


@sound("Uses the max(x, 0) - xy + log1p(exp(-|x|)) form, which cannot overflow.")
def stable_bce(n=16, d=10):
    args = leaf(n, d), torch.rand(n, d)
    return BCE.apply, lambda x, y: F.binary_cross_entropy_with_logits(x, y), args, {}


class Huber(Kernel):
    def forward(ctx, x, y, delta):
        require(delta > 0, "delta must be positive")
        error = up(x) - y
        clipped = error.clamp(-delta, delta)
        ctx.save_for_backward(clipped)
        return (clipped * (error - clipped / 2)).mean().to(x.dtype)

    def backward(ctx, g):
        (clipped,) = ctx.saved_tensors
        dx = clipped * g / clipped.numel()
        return dx, -dx, None


@sound("A branch-free form of the Huber loss, built on the clipped error.")
def branchless_huber(n=20, d=4):
    args = leaf(n, d, dtype=torch.float64), leaf(n, d, dtype=torch.float64), 0.7
    return Huber.apply, lambda x, y, delta: F.huber_loss(x, y, delta=delta), args, {}


class Preference(Kernel):
    def forward(ctx, chosen, rejected, beta):
        margin = beta * (up(chosen) - rejected)
        ctx.save_for_backward(margin)
        ctx.beta = beta
        return -margin.sigmoid().log().mean().to(chosen.dtype)

    def backward(ctx, g):
        (margin,) = ctx.saved_tensors
        d = -(-margin).sigmoid() * ctx.beta * g / margin.numel()
        return d, -d, None


@faulty("Takes log(sigmoid(m)), which is infinite once the margin falls below about -90.")
def preference_loss(n=16):
    def reference(chosen, rejected, beta):
        return -F.logsigmoid(beta * (chosen - rejected)).mean()

    return Preference.apply, reference, (leaf(n, scale=10, shift=-60), leaf(n, scale=10, shift=-60), 0.5), {}


@sound("Accumulates the row and column log-sum-exp over tiles of the similarity matrix.")
def tiled_contrastive_loss(n=12, d=16):
    def fn(a, b, temperature=0.5):
        require(a.shape == b.shape, "the batches must pair up")
        x, y = up(a) / temperature, up(b)
        by_row, by_column, diagonal = [], [], []
        for t in tiles(len(a), 8):
            s = x[t] @ y.T
            by_row.append(s.logsumexp(1))
            by_column.append(s.logsumexp(0))
            diagonal.append(s.diagonal(t.start))
        lse = (torch.cat(by_row) + torch.stack(by_column).logsumexp(0)) / 2
        return (lse - torch.cat(diagonal)).mean().to(a.dtype)

    def reference(a, b, temperature=0.5):
        s, target = a @ b.T / temperature, torch.arange(len(a))
        return (F.cross_entropy(s, target) + F.cross_entropy(s.T, target)) / 2

    return fn, reference, (leaf(n, d, scale=0.25), leaf(n, d, scale=0.25)), {}
