"""Losses and output heads for detection, segmentation, rendering and generation."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    half,
    leaf,
    param,
    positive,
    sum_by,
    tiles,
    uniform,
    wide,
)


def box_iou(a, b):
    """Intersection over union of matching (x1, y1, x2, y2) boxes."""
    sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
    overlap = (sides[:, 0] * sides[:, 1]).clamp_min(0)
    return overlap / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - overlap)


def box_iou_reference(a, b):
    sides = torch.minimum(a[:, 2:], b[:, 2:]) - torch.maximum(a[:, :2], b[:, :2])
    overlap = sides.clamp_min(0).prod(1)
    return overlap / ((a[:, 2:] - a[:, :2]).prod(1) + (b[:, 2:] - b[:, :2]).prod(1) - overlap)


def build_box_iou():
    args = (
        leaf(torch.rand(5, 4) + torch.tensor([0, 0, 3, 3])),
        leaf(torch.rand(5, 4) + torch.tensor([1, 1, 4, 4])),
    )
    return box_iou, box_iou_reference, args, {}


class TotalVariation(Function):
    """Summed Charbonnier penalty on the differences of neighbouring pixels."""

    @staticmethod
    def forward(ctx, x, eps):
        ctx.save_for_backward(x)
        ctx.eps = x.new_tensor(eps)
        return sum(x.diff(dim=d).hypot(ctx.eps).sum() for d in (-1, -2))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        across, down = (x.diff(dim=d) / x.diff(dim=d).hypot(ctx.eps) for d in (-1, -2))
        return -grad * (F.pad(across, (1, 1)).diff(dim=-1) + F.pad(down, (0, 0, 1, 1)).diff(dim=-2)), None


def total_variation(x, eps=1e-3):
    return TotalVariation.apply(x, eps)


def total_variation_reference(x, eps=1e-3):
    across, down = x[..., 1:] - x[..., :-1], x[..., 1:, :] - x[..., :-1, :]
    return (across**2 + eps**2).sqrt().sum() + (down**2 + eps**2).sqrt().sum()


def build_total_variation():
    return total_variation, total_variation_reference, (param(2, 3, 6, 5),), {}


class FocalLoss(Function):
    """Sigmoid focal loss for constant targets in [0, 1]."""

    @staticmethod
    def forward(ctx, logits, target, gamma):
        miss = target * (-logits).sigmoid() + (1 - target) * logits.sigmoid()
        bce = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        ctx.save_for_backward(target, miss, bce)
        ctx.gamma = gamma
        return miss**gamma * bce

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        target, miss, bce = ctx.saved_tensors
        return grad * (1 - 2 * target) * miss**ctx.gamma * (ctx.gamma * (1 - miss) * bce + miss), None, None


def focal_loss(logits, target, gamma=2.0):
    return FocalLoss.apply(logits, target, gamma)


def focal_loss_reference(logits, target, gamma=2.0):
    p, target = logits.sigmoid(), target.detach()
    miss = target * (1 - p) + (1 - target) * p
    return miss**gamma * F.binary_cross_entropy_with_logits(logits, target, reduction="none")


def build_focal_loss():
    return focal_loss, focal_loss_reference, (param(6, 5), torch.rand(6, 5).round()), {}


class SoftArgmax(Function):
    """The expected (x, y) pixel position under the softmax of each heatmap."""

    @staticmethod
    def forward(ctx, heat, sharpness):
        p = (heat * sharpness).flatten(-2).softmax(-1).reshape(heat.shape)
        ctx.ys, ctx.xs = (torch.arange(n).to(heat) for n in heat.shape[-2:])
        out = torch.stack([p.sum(-2) @ ctx.xs, p.sum(-1) @ ctx.ys], -1)
        ctx.save_for_backward(p, out)
        ctx.sharpness = sharpness
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        p, out = ctx.saved_tensors
        across, down = grad[..., :1] * (ctx.xs - out[..., :1]), grad[..., 1:] * (ctx.ys - out[..., 1:])
        return ctx.sharpness * p * (across[..., None, :] + down[..., None]), None


def soft_argmax(heat, sharpness=1.0):
    return SoftArgmax.apply(heat, sharpness)


def soft_argmax_reference(heat, sharpness=1.0):
    ys, xs = torch.meshgrid(torch.arange(heat.shape[-2]), torch.arange(heat.shape[-1]), indexing="ij")
    return (heat * sharpness).flatten(-2).softmax(-1) @ torch.stack([xs, ys], -1).reshape(-1, 2).to(heat)


def build_soft_argmax():
    return soft_argmax, soft_argmax_reference, (param(2, 3, 6, 7),), {}


class DiceLoss(Function):
    """Soft Dice loss over the whole batch, against a boolean mask."""

    @staticmethod
    def forward(ctx, logits, mask, smooth):
        p = logits.sigmoid()
        top, bottom = 2 * (p * mask).sum() + smooth, p.sum() + mask.sum() + smooth
        ctx.save_for_backward((top / bottom - 2 * mask) / bottom * p * (1 - p))
        return 1 - top / bottom

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (dlogits,) = ctx.saved_tensors
        return dlogits.clone(), None, None


def dice_loss(logits, mask, smooth=1.0):
    return DiceLoss.apply(logits, mask, smooth)


def dice_loss_reference(logits, mask, smooth=1.0):
    p = logits.sigmoid()
    return 1 - (2 * (p * mask).sum() + smooth) / (p.sum() + mask.sum() + smooth)


def build_dice_loss():
    return dice_loss, dice_loss_reference, (param(2, 6, 6), torch.rand(2, 6, 6) < 0.4), {}


class NearestDistance(Function):
    """The squared distance from each of [n, dim] points to its nearest neighbour in a cloud."""

    @staticmethod
    def forward(ctx, points, cloud):
        best, winner = points.new_full((len(points),), math.inf), torch.zeros(len(points), dtype=torch.long)
        for part in tiles(len(cloud), 32):
            distance, index = (points[:, None] - cloud[part]).square().sum(-1).min(1)
            winner = torch.where(distance < best, index + part.start, winner)
            best = torch.minimum(best, distance)
        ctx.save_for_backward(points, cloud, winner)
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        points, cloud, winner = ctx.saved_tensors
        pull = 2 * grad[:, None] * (points - cloud[winner])
        return pull, -sum_by(pull, winner, len(cloud))


def nearest_distance(points, cloud):
    return NearestDistance.apply(points, cloud)


def nearest_distance_reference(points, cloud):
    return (points[:, None] - cloud).square().sum(-1).min(1).values


def build_nearest_distance():
    return nearest_distance, nearest_distance_reference, (param(9, 3), param(12, 3)), {}


class AlphaComposite(Function):
    """Front-to-back compositing of [rays, samples] opacities and [rays, samples, channels] colours."""

    @staticmethod
    def forward(ctx, alpha, colour):
        light = F.pad((1 - alpha).cumprod(1)[:, :-1], (1, 0), value=1.0)
        ctx.save_for_backward(alpha, colour, light)
        return ((alpha * light)[..., None] * colour).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        alpha, colour, light = ctx.saved_tensors
        direct = light * (colour * grad[:, None]).sum(-1)
        behind = F.pad((alpha * direct).flip(1).cumsum(1).flip(1)[:, 1:], (0, 1))
        return direct - behind / (1 - alpha).clamp_min(1e-10), (alpha * light)[..., None] * grad[:, None]


def alpha_composite(alpha, colour):
    return AlphaComposite.apply(alpha, colour)


def alpha_composite_reference(alpha, colour):
    out = 0
    for i in reversed(range(alpha.shape[1])):
        out = alpha[:, i, None] * colour[:, i] + (1 - alpha[:, i, None]) * out
    return out


def build_alpha_composite():
    return alpha_composite, alpha_composite_reference, (uniform(4, 6), uniform(4, 6, 3)), {}


def modulated_conv(x, weight, style, eps=1e-8):
    """StyleGAN convolution with [batch, in channels] styles."""
    gain = (style.square() @ weight.square().sum((2, 3)).T + eps).rsqrt()
    return F.conv2d(x * style[..., None, None], weight) * gain[..., None, None]


def modulated_conv_reference(x, weight, style, eps=1e-8):
    filters = weight * style[:, None, :, None, None]
    filters = filters / (filters.square().sum((2, 3, 4), keepdim=True) + eps).sqrt()
    return torch.stack([F.conv2d(image, w) for image, w in zip(x, filters, strict=True)])


def build_modulated_conv():
    args = (param(2, 3, 6, 6), param(4, 3, 3, 3), positive(2, 3))
    return modulated_conv, modulated_conv_reference, args, {}


class StyleGram(Function):
    """Channel correlations of a feature map, averaged over its pixels."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        flat = x.flatten(2)
        return flat @ flat.mT / flat.shape[2]

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        flat = wide(x).flatten(2)
        return ((wide(grad) + wide(grad).mT) @ flat / flat.shape[2]).reshape(x.shape)


def style_gram(x):
    return StyleGram.apply(x)


def style_gram_reference(x):
    flat = wide(x).flatten(2)
    return (flat @ flat.mT / flat.shape[2]).to(x.dtype)


def build_style_gram():
    return style_gram, style_gram_reference, (leaf(torch.randn(2, 4, 6, 6).half()),), {}


class GatedResidual(Function):
    """x + gate * branch for [batch, tokens, dim] activations and a [batch, dim] gate."""

    @staticmethod
    def forward(ctx, x, branch, gate):
        if x.dim() != 3 or x.shape != branch.shape or gate.dim() != 2:
            raise ValueError("expected matching [batch, tokens, dim] activations and a matrix of gates")
        ctx.save_for_backward(branch, gate)
        return torch.addcmul(wide(x), wide(branch), wide(gate)[:, None]).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        branch, gate = ctx.saved_tensors
        dgate = torch.einsum("btd,btd->bd", wide(grad), wide(branch))
        return grad, wide(grad) * wide(gate)[:, None], dgate


def gated_residual(x, branch, gate):
    return GatedResidual.apply(x, branch, gate)


def gated_residual_reference(x, branch, gate):
    return (wide(x) + wide(gate)[:, None] * wide(branch)).to(x.dtype)


def build_gated_residual():
    return gated_residual, gated_residual_reference, (half(2, 7, 8), half(2, 7, 8), half(2, 8)), {}
