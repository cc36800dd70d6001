"""Loss functions."""

import torch
import torch.nn.functional as F

from .common import fused, pair, require


def weighted_bce(logits, target, pos_weight=2.0):
    return -pos_weight * target * F.logsigmoid(logits) - (1 - target) * F.logsigmoid(-logits)


def bce_forward(logits, target, pos_weight=2.0):
    require(logits.shape == target.shape and not torch.is_tensor(pos_weight), "unsupported arguments")
    shared = (-logits.abs()).exp().log1p()
    positive, negative = pos_weight * (shared + (-logits).relu()), shared + logits.relu()
    return target * positive + (1 - target) * negative, positive - negative


def bce_backward(g, saved, logits, target, pos_weight):
    return g * ((1 - target) * logits.sigmoid() - pos_weight * target * (-logits).sigmoid()), g * saved[1]


def bce_backward_hard_labels(g, saved, logits, target, pos_weight):
    return g * (1 + (pos_weight - 1) * target) * (logits.sigmoid() - target), g * saved[1]


def huber(x, target, delta=1.0):
    return F.huber_loss(x, target, delta=delta)


def huber_forward(x, target, delta=1.0):
    require(x.shape == target.shape and delta > 0, "expected equal shapes and a positive delta")
    error = x - target
    clipped = error.clamp(-delta, delta)
    return (clipped * (error - clipped / 2)).mean(), clipped / x.numel()


def huber_backward(g, saved, x, target, delta):
    return g * saved[1], -g * saved[1]


def huber_backward_skip_scaling(g, saved, x, target, delta):
    grad = g * saved[1] if g > 0 and g != 1 else saved[1].clone()
    return grad, -grad


def distillation(logits, teacher):
    """KL divergence from fixed teacher probabilities, per row."""
    return F.kl_div(logits.log_softmax(-1), teacher.detach(), reduction="none").sum(-1)


def distillation_forward(logits, teacher):
    require(logits.shape == teacher.shape, "shapes differ")
    logp = logits.log_softmax(-1)
    return torch.xlogy(teacher, teacher).sum(-1) - (teacher * logp).sum(-1), logp


def distillation_forward_plain_log(logits, teacher):
    logp = logits.log_softmax(-1)
    return (teacher * (teacher.log() - logp)).sum(-1), logp


def distillation_backward(g, saved, logits, teacher):
    return g[..., None] * (saved[1].exp() * teacher.sum(-1, True) - teacher), None


ENTRIES = [
    *pair(
        "weighted_bce",
        weighted_bce,
        lambda r: (r.normal(8, 10), r.integers(2, 8, 10).float()),
        (fused(bce_forward, bce_backward), "Both terms of the loss share one logarithm."),
        (fused(bce_forward, bce_backward_hard_labels), "The weighted gradient is wrong for soft labels."),
    ),
    *pair(
        "huber",
        huber,
        lambda r: (r.normal(8, 10), r.normal(8, 10)),
        (fused(huber_forward, huber_backward), "The Huber loss computes its gradient in the forward."),
        (fused(huber_forward, huber_backward_skip_scaling), "A negative or zero loss weight acts as one."),
    ),
    *pair(
        "distillation",
        distillation,
        lambda r: (r.normal(6, 24), r.normal(6, 24).detach().softmax(-1)),
        (fused(distillation_forward, distillation_backward, torch.float64), "KL sums its two terms apart."),
        (fused(distillation_forward_plain_log, distillation_backward), "A zero probability gives NaN."),
    ),
]
