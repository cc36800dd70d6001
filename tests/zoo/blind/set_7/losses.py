"""Loss functions."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, sound, tiles, up, ups


def log_probs(x):
    top = x.new_full((len(x), 1), torch.finfo(x.dtype).min)
    total = torch.zeros_like(top)
    for t in tiles(x.shape[1], 32):
        new = torch.maximum(top, x[:, t].amax(1, keepdim=True))
        total = total * (top - new).exp() + (x[:, t] - new).exp().sum(1, keepdim=True)
        top = new
    return x - top - total.log()


def row_losses(x, target, smoothing=0.0):
    """Return each row's loss and the gradient of that loss. A target of -100 is ignored."""
    keep, logp = target != -100, log_probs(x)
    index = (target * keep)[:, None]
    loss = -logp.gather(1, index)[:, 0]
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * logp.mean(1)
    wanted = torch.zeros_like(x).scatter_(1, index, 1 - smoothing) + smoothing / x.shape[1]
    return loss.masked_fill(~keep, 0), (logp.exp() - wanted) * keep[:, None]


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx, x, target, smoothing):
        ctx.save_for_backward(x, target)
        ctx.smoothing = smoothing
        return row_losses(up(x), target, smoothing)[0]

    @first_order
    def backward(ctx, g):
        x, target = ctx.saved_tensors
        return row_losses(up(x), target, ctx.smoothing)[1] * g[:, None], None, None


class SmoothedCrossEntropy(CrossEntropy):
    @first_order
    def backward(ctx, g):
        x, target = ctx.saved_tensors
        return row_losses(up(x), target)[1] * g[:, None], None, None


def mean_loss(losses, target):
    return losses.sum() / (target != -100).sum().clamp_min(1)


def ce_reference(x, target, label_smoothing=0.0):
    total = F.cross_entropy(x, target, label_smoothing=label_smoothing, reduction="sum")
    return total / max(int((target != -100).sum()), 1)


@sound("Online log-sum-exp over vocabulary tiles, recomputed in the backward; honours ignored rows.")
def cross_entropy_online(t=12, d=50):
    def fn(x, target, label_smoothing=0.0):
        return mean_loss(CrossEntropy.apply(x, target, label_smoothing), target).to(x.dtype)

    target = torch.randint(d, (t,))
    target[2::5] = -100
    return fn, ce_reference, (leaf(t, d), target), {"label_smoothing": 0.1}


@faulty("The mean divides by all rows, including those whose target is the ignore index, -100.")
def cross_entropy_mean(t=16, d=40):
    def fn(x, target):
        return CrossEntropy.apply(x, target, 0.0).mean().to(x.dtype)

    return fn, lambda x, target: F.cross_entropy(x, target), (leaf(t, d), torch.randint(d, (t,))), {}


@faulty("The backward ignores label_smoothing, which the example leaves at its default of zero.")
def cross_entropy_smoothed(t=16, d=40):
    def fn(x, target, label_smoothing=0.0):
        return mean_loss(SmoothedCrossEntropy.apply(x, target, label_smoothing), target).to(x.dtype)

    return fn, ce_reference, (leaf(t, d), torch.randint(d, (t,))), {}


class LinearCrossEntropy(Function):
    @staticmethod
    def forward(ctx, x, w, target):
        count, total = (target != -100).sum().clamp_min(1), up(x).new_zeros(())
        dx, dw = torch.zeros_like(up(x)), torch.zeros_like(up(w))
        for t in tiles(len(x), 8):
            loss, dlogits = row_losses(up(x[t]) @ up(w).T, target[t])
            total += loss.sum()
            dx[t] = dlogits @ up(w)
            dw += dlogits.T @ up(x[t])
        ctx.save_for_backward(dx / count, dw / count)
        return (total / count).to(x.dtype)

    @first_order
    def backward(ctx, g):
        dx, dw = ctx.saved_tensors
        return dx * g, dw * g, None


class HeadLoss(LinearCrossEntropy):
    @first_order
    def backward(ctx, g):
        dx, dw = ctx.saved_tensors
        return dx * g, dw.clone(), None


def head_reference(x, w, target):
    return ce_reference(x @ w.T, target)


@sound("Computes gradients chunk by chunk in the forward and scales copies of them in the backward.")
def fused_linear_cross_entropy(t=20, d=16):
    args = leaf(t, d), leaf(37, d, scale=0.3), torch.randint(37, (t,))
    return LinearCrossEntropy.apply, head_reference, args, {}


@faulty("The weight gradient is not multiplied by the incoming gradient, so a scaled loss is wrong.")
def lm_head_loss(t=16, d=16):
    return HeadLoss.apply, head_reference, (leaf(t, d), leaf(32, d, scale=0.3), torch.randint(32, (t,))), {}


class KLDivergence(Function):
    @staticmethod
    def forward(ctx, logq, p):
        ctx.save_for_backward(p)
        return ((up(p) * (up(p).log() - logq)).sum() / len(p)).to(logq.dtype)

    @first_order
    def backward(ctx, g):
        (p,) = ctx.saved_tensors
        return -p * g / len(p), None


@faulty("A target probability of exactly zero gives 0 * log 0 = NaN.")
def kl_divergence(t=8, d=20):
    def reference(logq, p):
        return F.kl_div(logq, p.detach(), reduction="batchmean")

    args = torch.randn(t, d).log_softmax(1).requires_grad_(), torch.randn(t, d).softmax(1)
    return KLDivergence.apply, reference, args, {}


class Huber(Function):
    @staticmethod
    def forward(ctx, x, y, delta):
        error = up(x) - up(y)
        ctx.save_for_backward(error)
        ctx.delta = delta
        inner = error.abs().clamp_max(delta)
        return (inner * (error.abs() - inner / 2)).mean().to(x.dtype)

    @first_order
    def backward(ctx, g):
        (error,) = ctx.saved_tensors
        dx = torch.where(error.abs() < ctx.delta, error, error.sign()) * g / error.numel()
        return dx, -dx, None


@faulty("The linear branch's gradient lacks the factor delta, so only delta = 1 is right.")
def huber(t=16, d=8):
    def fn(x, y, delta=1.0):
        return Huber.apply(x, y, delta)

    return (
        fn,
        lambda x, y, delta=1.0: F.huber_loss(x, y, delta=delta),
        (leaf(t, d), leaf(t, d)),
        {"delta": 1.0},
    )


class BinaryCrossEntropy(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        z = up(x)
        return (z.clamp_min(0) - z * y + (-z.abs()).exp().log1p()).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, y, g = ups(*ctx.saved_tensors, g)
        return g * (x.sigmoid() - y), -g * x


@sound("The overflow-free form, with gradients for logits and for soft targets.")
def bce_with_logits(t=12, d=10):
    def reference(x, y):
        return F.binary_cross_entropy_with_logits(x, y, reduction="none")

    return BinaryCrossEntropy.apply, reference, (leaf(t, d), torch.rand(t, d)), {}


class Distill(Function):
    @staticmethod
    def forward(ctx, student, teacher, temperature):
        logq, logp = log_probs(up(student) / temperature), log_probs(up(teacher) / temperature)
        ctx.save_for_backward((logq.exp() - logp.exp()) * temperature / len(student))
        return ((logp.exp() * (logp - logq)).sum() * temperature**2 / len(student)).to(student.dtype)

    @first_order
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None, None


@sound("Works in log space throughout; the teacher is a constant on both sides.")
def distillation(t=6, d=45):
    def fn(student, teacher, temperature=1.0):
        return Distill.apply(student, teacher.detach(), temperature)

    def reference(student, teacher, temperature=1.0):
        logq, logp = (student / temperature).log_softmax(1), (teacher.detach() / temperature).log_softmax(1)
        return F.kl_div(logq, logp, reduction="batchmean", log_target=True) * temperature**2

    return fn, reference, (leaf(t, d), torch.randn(t, d)), {"temperature": 2.0}


@sound("Both directions go through the chunked linear loss, so the similarity matrix is never stored.")
def clip_contrastive(t=10, d=16):
    def fn(image, text, scale):
        require(image.shape == text.shape, "needs one text for each image")
        a, b, target = up(image) * scale, up(text), torch.arange(len(image))
        total = LinearCrossEntropy.apply(a, b, target) + LinearCrossEntropy.apply(b, a, target)
        return (total / 2).to(image.dtype)

    def reference(image, text, scale):
        logits, target = scale * (image @ text.T), torch.arange(len(image))
        return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2

    args = leaf(t, d, scale=0.25), leaf(t, d, scale=0.25), torch.tensor(5.0, requires_grad=True)
    return fn, reference, args, {}
