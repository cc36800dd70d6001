"""Losses for regression, segmentation, survival and preference learning."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param


class HuberLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, prediction, target, delta):
        residual = prediction - target
        ctx.save_for_backward(residual)
        inner = residual.abs().clamp_max(delta)
        return (inner * (residual.abs() - inner / 2)).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (residual,) = ctx.saved_tensors
        slope = residual.clamp(-1, 1) * (grad / residual.numel())
        return slope, -slope, None


def huber_loss(prediction, target, delta=1.0):
    return HuberLoss.apply(prediction, target, delta)


def huber_loss_reference(prediction, target, delta=1.0):
    return F.huber_loss(prediction, target, delta=delta)


def build_huber_loss():
    return huber_loss, huber_loss_reference, (param(6, 4), torch.randn(6, 4)), {}


class DiceLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, mask, smooth):
        probs, axes = logits.sigmoid(), (-2, -1)
        mass = (probs + mask).sum(axes, keepdim=True) + smooth
        score = (2 * (probs * mask).sum(axes, keepdim=True) + smooth) / mass
        ctx.save_for_backward(probs, mask, mass, score)
        return 1 - score.mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        probs, mask, mass, score = ctx.saved_tensors
        scale = grad / (mass * score.numel())
        return scale * (score - 2 * mask) * probs * (1 - probs), scale * (score - 2 * probs), None


def dice_loss(logits, mask, smooth=1.0):
    return DiceLoss.apply(logits, mask, smooth)


def dice_loss_reference(logits, mask, smooth=1.0):
    overlap = (logits.sigmoid() * mask).sum((-2, -1))
    return (1 - (2 * overlap + smooth) / ((logits.sigmoid() + mask).sum((-2, -1)) + smooth)).mean()


def build_dice_loss():
    return dice_loss, dice_loss_reference, (param(3, 6, 6), torch.randint(2, (3, 6, 6)).float()), {}


def cox_likelihood(risk, time, event):
    if not risk.shape == time.shape == event.shape or risk.ndim != 1:
        raise ValueError("risk, time and event must be vectors of one length")
    ordered, order = (-time.detach()).sort()
    ends = torch.searchsorted(ordered.contiguous(), (-time.detach()).contiguous(), right=True) - 1
    at_risk = risk.double()[order].logcumsumexp(0)[ends]
    return ((at_risk - risk) * event).sum().to(risk.dtype)


def cox_likelihood_reference(risk, time, event):
    at_risk = torch.where(time >= time[:, None], risk, -math.inf).logsumexp(1)
    return ((at_risk - risk) * event).sum()


def build_cox_likelihood():
    return (
        cox_likelihood,
        cox_likelihood_reference,
        (param(9), torch.randint(1, 6, (9,)), torch.rand(9) < 0.7),
        {},
    )


class PreferenceLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, chosen, rejected, beta):
        win = torch.sigmoid(beta * (chosen - rejected))
        ctx.save_for_backward(win)
        ctx.beta = beta
        return -win.log().mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (win,) = ctx.saved_tensors
        slope = (win - 1) * (grad * ctx.beta / win.numel())
        return slope, -slope, None


def preference_loss(chosen, rejected, beta=1.0):
    return PreferenceLoss.apply(chosen, rejected, beta)


def preference_loss_reference(chosen, rejected, beta=1.0):
    return -F.logsigmoid(beta * (chosen - rejected)).mean()


def build_preference_loss():
    return preference_loss, preference_loss_reference, (param(8), param(8)), {}


class EnsembleCrps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, members, observed):
        members, size = members.contiguous(), members.shape[-1]
        ordered = members.sort(-1).values
        below = torch.searchsorted(ordered, members)
        above = size - torch.searchsorted(ordered, members, right=True)
        balance, error = (below - above).to(members.dtype) / size, members - observed[..., None]
        ctx.save_for_backward(balance, error.sign())
        return error.abs().mean(-1) - (balance * (members - ordered[..., :1])).mean(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        balance, sign = ctx.saved_tensors
        return grad[..., None] * (sign - balance) / sign.shape[-1], -grad * sign.mean(-1)


def ensemble_crps(members, observed):
    return EnsembleCrps.apply(members, observed)


def ensemble_crps_reference(members, observed):
    spread = (members[..., None] - members[..., None, :]).abs().mean((-2, -1))
    return (members - observed[..., None]).abs().mean(-1) - spread / 2


def build_ensemble_crps():
    return ensemble_crps, ensemble_crps_reference, (param(4, 7), torch.randn(4)), {}
