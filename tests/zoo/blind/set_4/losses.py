"""Losses with labels, weights and masks."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import faulty, leaf, sound


def token_losses(logits, labels, ignore_index):
    """Return the loss of each row, its gradient, and which rows count."""
    kept = labels != ignore_index
    target = F.one_hot(torch.where(kept, labels, 0), logits.shape[1]).bool()
    log_probs = logits.log_softmax(1)
    grads = log_probs.exp() - target.to(logits.dtype)
    return torch.where(kept, -log_probs[target], 0), torch.where(kept[:, None], grads, 0), kept


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, ignore_index):
        losses, grads, kept = token_losses(logits, labels, ignore_index)
        ctx.save_for_backward(grads, kept)
        return losses.sum() / kept.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        grads, kept = ctx.saved_tensors
        return grads * (grad / kept.sum().clamp_min(1)), None, None


class RowMeanCrossEntropy(CrossEntropy):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        grads, kept = ctx.saved_tensors
        return grads * (grad / kept.numel()), None, None


def cross_entropy(logits, labels, ignore_index=-100):
    return F.cross_entropy(logits, labels, ignore_index=ignore_index)


@sound("Computes the gradient in the forward, and averages both over the labels that are not ignored.")
def cross_entropy_ignoring_padding():
    def fn(logits, labels, ignore_index=-100):
        return CrossEntropy.apply(logits, labels, ignore_index)

    labels = torch.randint(9, (12,))
    labels[-3:] = -100
    return fn, cross_entropy, (leaf(12, 9), labels), {"ignore_index": -100}


@faulty("The backward averages over ignored rows too; the example has no ignored label.")
def cross_entropy_grad_counts_padding():
    def fn(logits, labels, ignore_index=-100):
        return RowMeanCrossEntropy.apply(logits, labels, ignore_index)

    return fn, cross_entropy, (leaf(12, 9), torch.randint(9, (12,))), {"ignore_index": -100}


def weighted_cross_entropy(logits, labels, weight):
    return F.cross_entropy(logits, labels, weight)


@sound("Normalizes by the total weight of the labels.")
def class_weighted_cross_entropy():
    def fn(logits, labels, weight):
        losses, _, kept = token_losses(logits, labels, -100)
        weights = weight[labels[kept]]
        return losses[kept] @ weights / weights.sum()

    return fn, weighted_cross_entropy, (leaf(12, 4), torch.randint(4, (12,)), torch.rand(4) + 0.5), {}


@faulty("Normalizes by the mean class weight, which is right only for a balanced batch like the example.")
def class_weighted_cross_entropy_assumes_balance():
    def fn(logits, labels, weight):
        losses, _, kept = token_losses(logits, labels, -100)
        return (losses[kept] * weight[labels[kept]]).mean() / weight.mean()

    return fn, weighted_cross_entropy, (leaf(12, 4), torch.arange(12) % 4, torch.rand(4) + 0.5), {}


@sound("Sums chunk losses and divides once, so uneven chunks and ignored labels are weighted correctly.")
def chunked_linear_cross_entropy():
    def reference(hidden, weight, labels):
        return F.cross_entropy(hidden @ weight.T, labels)

    def fn(hidden, weight, labels):
        chunks = zip(hidden.split(8), labels.split(8), strict=True)
        total = sum(F.cross_entropy(F.linear(x, weight), y, reduction="sum") for x, y in chunks)
        return total / (labels != -100).sum()

    return fn, reference, (leaf(19, 6), leaf(11, 6), torch.randint(11, (19,))), {}


@sound("Returns the smoothed loss and a small z-loss, both from one logsumexp.")
def smoothed_cross_entropy_with_z_loss():
    def reference(logits, labels, smoothing):
        loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
        return loss, 1e-4 * (logits.logsumexp(1)[labels != -100] ** 2).mean()

    def fn(logits, labels, smoothing):
        logits, labels = logits[labels != -100], labels[labels != -100]
        peak = logits.detach().amax(1, keepdim=True)
        shifted = logits - peak
        lse = shifted.exp().sum(1, keepdim=True).log()
        target = (1 - smoothing) * shifted.gather(1, labels[:, None])
        loss = lse - target - smoothing * shifted.mean(1, keepdim=True)
        return loss.mean(), 1e-4 * (lse + peak).square().mean()

    return fn, reference, (leaf(10, 13), torch.randint(13, (10,)), 0.1), {}


@sound("The teacher requires a gradient but gets none on either side, as distillation intends.")
def distillation_with_frozen_teacher():
    def reference(student, teacher, temperature):
        log_q, log_p = ((x / temperature).log_softmax(-1) for x in (student, teacher.detach()))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True) * temperature**2

    def fn(student, teacher, temperature):
        with torch.no_grad():
            log_p = F.log_softmax(teacher / temperature, -1)
        gap = log_p - F.log_softmax(student / temperature, -1)
        return (log_p.exp() * gap).sum() * (temperature**2 / len(student))

    return fn, reference, (leaf(8, 10), leaf(8, 10), 2.0), {}


@sound("The hinge is inactive on the well-separated example, so a zero loss and zero gradients are right.")
def ranking_loss_with_satisfied_margin():
    def reference(better, worse, margin):
        return F.margin_ranking_loss(better, worse, torch.ones_like(better), margin=margin)

    def fn(better, worse, margin):
        slack = worse - better + margin
        return slack.masked_fill(slack < 0, 0).mean()

    better, worse = (torch.rand(16) + 1).requires_grad_(), (-torch.rand(16)).requires_grad_()
    return fn, reference, (better, worse, 0.5), {}
