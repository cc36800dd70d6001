"""Losses for classifiers and language models."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignore_index):
        keep = target != ignore_index
        index, logp = (target * keep)[:, None], logits.log_softmax(-1)
        ctx.save_for_backward(logp, index, keep)
        return -(logp.gather(1, index)[:, 0] * keep).sum() / keep.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logp, index, keep = ctx.saved_tensors
        dlogits = logp.exp().scatter_add_(1, index, logp.new_full(index.shape, -1))
        return dlogits * keep[:, None] * (grad / len(logp)), None, None


def cross_entropy(logits, target, ignore_index=-100):
    return CrossEntropy.apply(logits, target, ignore_index)


def cross_entropy_reference(logits, target, ignore_index=-100):
    return F.cross_entropy(logits, target, ignore_index=ignore_index)


def build_cross_entropy():
    return cross_entropy, cross_entropy_reference, (param(6, 10), torch.randint(10, (6,))), {}


class ZLossCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, z):
        keep = target != -100
        index, peak = (target * keep)[:, None], logits.amax(1, keepdim=True)
        total = sum((tile - peak).exp().sum(1, keepdim=True) for tile in logits.split(16, 1))
        ctx.save_for_backward(logits, index, keep, peak, total)
        ctx.z = z
        loss = peak - logits.gather(1, index) + total.log() + z * (peak + total.log()).square()
        return torch.where(keep, loss[:, 0], 0)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, index, keep, peak, total = ctx.saved_tensors
        dlogits = (logits - peak).exp() / total * (1 + 2 * ctx.z * (peak + total.log()))
        dlogits.scatter_add_(1, index, logits.new_full(index.shape, -1))
        return dlogits * (grad * keep)[:, None], None, None


def z_loss_cross_entropy(logits, target, z=1e-4):
    return ZLossCrossEntropy.apply(logits, target, z)


def z_loss_cross_entropy_reference(logits, target, z=1e-4):
    penalty = z * logits.logsumexp(1).square() * (target != -100)
    return F.cross_entropy(logits, target, reduction="none") + penalty


def build_z_loss_cross_entropy():
    return (
        z_loss_cross_entropy,
        z_loss_cross_entropy_reference,
        (param(6, 20), torch.tensor([3, 19, -100, 0, 7, 7])),
        {"z": 0.01},
    )


class FusedLinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, target):
        loss, dhidden, dweight = 0.0, [], torch.zeros_like(weight)
        for rows, labels in zip(hidden.split(4), target.split(4), strict=True):
            logp = (rows @ weight.T).log_softmax(-1)
            loss = loss - logp.gather(1, labels[:, None]).sum()
            dlogits = (logp.exp() - F.one_hot(labels, len(weight))) / len(hidden)
            dhidden.append(dlogits @ weight)
            dweight.addmm_(dlogits.T, rows)
        ctx.save_for_backward(torch.cat(dhidden), dweight)
        return loss / len(hidden)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dhidden, dweight = ctx.saved_tensors
        return dhidden * grad, dweight.clone(), None


def fused_linear_cross_entropy(hidden, weight, target):
    return FusedLinearCrossEntropy.apply(hidden, weight, target)


def fused_linear_cross_entropy_reference(hidden, weight, target):
    return F.cross_entropy(hidden @ weight.T, target)


def build_fused_linear_cross_entropy():
    return (
        fused_linear_cross_entropy,
        fused_linear_cross_entropy_reference,
        (param(10, 6), param(12, 6), torch.randint(12, (10,))),
        {},
    )


class WeightedBce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, pos_weight):
        ctx.save_for_backward(logits, target, pos_weight)
        tail = (-logits.abs()).exp().log1p()
        return pos_weight * target * (tail + (-logits).relu()) + (1 - target) * (tail + logits.relu())

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, target, pos_weight = ctx.saved_tensors
        dx = (1 - target) * x.sigmoid() - pos_weight * target * (-x).sigmoid()
        logp = F.logsigmoid(x)
        return grad * dx, grad * (F.logsigmoid(-x) - pos_weight * logp), -grad * target * logp


def weighted_bce(logits, target, pos_weight):
    return WeightedBce.apply(logits, target, pos_weight)


def weighted_bce_reference(logits, target, pos_weight):
    return -pos_weight * target * F.logsigmoid(logits) - (1 - target) * F.logsigmoid(-logits)


def build_weighted_bce():
    return weighted_bce, weighted_bce_reference, (param(6, 5), torch.rand(6, 5), torch.rand(5) + 0.5), {}


class FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, gamma):
        sign = 2 * target - 1
        logp, miss = F.logsigmoid(sign * logits), torch.sigmoid(-sign * logits)
        ctx.save_for_backward(sign, logp, miss)
        ctx.gamma = gamma
        return -(miss**gamma * logp).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        sign, logp, miss = ctx.saved_tensors
        return grad * sign * miss**ctx.gamma * (logp.exp() * logp - miss) / logp.numel(), None, None


def focal_loss(logits, target, gamma=2.0):
    return FocalLoss.apply(logits, target, gamma)


def focal_loss_reference(logits, target, gamma=2.0):
    loss = F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none")
    return ((1 - (-loss).exp()) ** gamma * loss).mean()


def build_focal_loss():
    return focal_loss, focal_loss_reference, (param(6, 5), torch.randint(2, (6, 5))), {}


class DistillationKl(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, teacher):
        logp = logits.log_softmax(-1)
        ctx.save_for_backward(logp, teacher)
        return (teacher * (teacher.log() - logp)).sum() / len(logits)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logp, teacher = ctx.saved_tensors
        return (logp.exp() * teacher.sum(-1, keepdim=True) - teacher) * (grad / len(logp)), None


def distillation_kl(logits, teacher):
    return DistillationKl.apply(logits, teacher)


def distillation_kl_reference(logits, teacher):
    return F.kl_div(logits.log_softmax(-1), teacher.detach(), reduction="batchmean")


def build_distillation_kl():
    return distillation_kl, distillation_kl_reference, (param(5, 7), torch.randn(5, 7).softmax(-1)), {}


class InfoNce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, queries, keys, temperature):
        if len(keys) < len(queries):
            raise ValueError("each query needs its positive key")
        ctx.save_for_backward(queries, keys)
        ctx.temperature, loss = temperature, 0.0
        for block, rows in enumerate(queries.split(4)):
            loss = loss - (rows @ keys.T / temperature).log_softmax(1).diagonal(4 * block).sum()
        return loss / len(queries)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        queries, keys = ctx.saved_tensors
        dqueries, dkeys = [], 0.0
        for block, rows in enumerate(queries.split(4)):
            dlogits = (rows @ keys.T / ctx.temperature).softmax(1)
            dlogits.diagonal(4 * block).sub_(1)
            dqueries.append(dlogits @ keys)
            dkeys = dkeys + dlogits.T @ rows
        scale = grad / (ctx.temperature * len(queries))
        return torch.cat(dqueries) * scale, dkeys * scale, None


def info_nce(queries, keys, temperature=0.5):
    return InfoNce.apply(queries, keys, temperature)


def info_nce_reference(queries, keys, temperature=0.5):
    return F.cross_entropy(queries @ keys.T / temperature, torch.arange(len(queries), device=keys.device))


def build_info_nce():
    return info_nce, info_nce_reference, (param(6, 8, scale=0.4), param(6, 8, scale=0.4)), {}
