"""Image layers and detection losses. Each base class is the reference for its subclasses."""

import torch
import torch.nn.functional as F
from torch import nn


class BatchNormAct(nn.Module):
    def __init__(self, channels=4, momentum=0.1, eps=1e-5):
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.ones(channels))

    def forward(self, x):
        rows, mean, var = x.movedim(1, -1).flatten(0, -2), self.mean, self.var
        if self.training:
            mean, var = rows.mean(0), rows.var(0, correction=0)
            with torch.no_grad():
                self.mean.copy_((1 - self.momentum) * self.mean + self.momentum * mean)
                self.var.copy_((1 - self.momentum) * self.var + self.momentum * rows.var(0))
        y = (x.movedim(1, -1) - mean) / (var + self.eps).sqrt() * self.weight + self.bias
        return F.silu(y).movedim(-1, 1)

    def activate(self, x, mean, var):
        y = (x.movedim(1, -1) - mean) * (self.weight * (var + self.eps).rsqrt()) + self.bias
        return F.silu(y).movedim(-1, 1)


class FusedBatchNormAct(BatchNormAct):
    def forward(self, x):
        if not self.training:
            return self.activate(x, self.mean, self.var)
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        self.mean.lerp_(mean.detach(), self.momentum)
        self.var.lerp_(var.detach(), self.momentum)
        return self.activate(x, mean, var)


class ShardedBatchNormAct(BatchNormAct):
    def forward(self, x):
        if not self.training:
            return self.activate(x, self.mean, self.var)
        rows = x.movedim(1, -1).flatten(0, -2)
        if len(rows) < 2:
            raise ValueError("training needs more than one value per channel")
        count, mean, squares = 0, 0, 0
        for shard in rows.to(torch.float64).split(32):
            shard_var, shard_mean = torch.var_mean(shard, 0, correction=0)
            delta, share = shard_mean - mean, len(shard) / (count + len(shard))
            squares = squares + shard_var * len(shard) + delta.square() * count * share
            mean, count = mean + delta * share, count + len(shard)
        self.mean.lerp_(mean.detach().to(self.mean), self.momentum)
        self.var.lerp_((squares.detach() / (count - 1)).to(self.var), self.momentum)
        return self.activate(x, mean, squares / count).to(x.dtype)


class ConvNorm(nn.Module):
    def __init__(self, channels=3, out=6):
        super().__init__()
        self.conv = nn.Conv2d(channels, out, 3, padding=1)
        self.norm = nn.BatchNorm2d(out)

    def forward(self, x):
        return self.norm(self.conv(x))


class UnfoldedConvNorm(ConvNorm):
    def forward(self, x):
        norm, weight, bias = self.norm, self.conv.weight.flatten(1), self.conv.bias
        if not norm.training:
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight, bias = weight * scale[:, None], (bias - norm.running_mean) * scale + norm.bias
        y = (weight @ F.unfold(x, 3, padding=1) + bias[:, None]).unflatten(2, x.shape[2:])
        return norm(y) if norm.training else y


class MergedConvNorm(ConvNorm):
    def forward(self, x):
        norm = self.norm
        if norm.training:
            return norm(self.conv(x))
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = self.conv.bias + norm.bias - norm.running_mean * scale
        return F.conv2d(x, self.conv.weight * scale[:, None, None, None], bias, padding=1)


class PatchMerge(nn.Module):
    """Merge 2 by 2 patches of a [batch, height, width, channels] map, padded with zeros to even sizes."""

    def __init__(self, channels=4):
        super().__init__()
        self.reduce = nn.Linear(4 * channels, 2 * channels)

    def forward(self, x):
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        corners = [x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]]
        return self.reduce(torch.cat(corners, -1))


class ConvPatchMerge(PatchMerge):
    def forward(self, x):
        kernel = self.reduce.weight.unflatten(1, (2, 2, -1)).permute(0, 3, 2, 1)
        x = F.pad(x.permute(0, 3, 1, 2), (0, x.shape[2] % 2, 0, x.shape[1] % 2))
        return F.conv2d(x, kernel, self.reduce.bias, stride=2).permute(0, 2, 3, 1)


class StridedPatchMerge(PatchMerge):
    def forward(self, x):
        kernel = self.reduce.weight.unflatten(1, (2, 2, -1)).permute(0, 3, 2, 1)
        padding = (x.shape[1] % 2, x.shape[2] % 2)
        return F.conv2d(x.permute(0, 3, 1, 2), kernel, self.reduce.bias, 2, padding).permute(0, 2, 3, 1)


class FilmNorm(nn.Module):
    """Group normalization with a scale and a shift taken from a conditioning vector."""

    def __init__(self, channels=8, groups=2, dim=6):
        super().__init__()
        self.groups = groups
        self.film = nn.Linear(dim, 2 * channels)

    def forward(self, x, condition):
        scale, shift = self.film(condition)[:, :, None, None].chunk(2, 1)
        grouped = x.unflatten(1, (self.groups, -1))
        centred = grouped - grouped.mean((2, 3, 4), keepdim=True)
        unit = centred / (centred.square().mean((2, 3, 4), keepdim=True) + 1e-5).sqrt()
        return unit.flatten(1, 2) * (1 + scale) + shift


class MomentFilmNorm(FilmNorm):
    def forward(self, x, condition):
        scale, shift = self.film(condition)[:, :, None, None].chunk(2, 1)
        rows = x.reshape(len(x), self.groups, -1)
        mean = rows.mean(-1, keepdim=True)
        var = (rows.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        return torch.addcmul(shift, ((rows - mean) * (var + 1e-5).rsqrt()).reshape(x.shape), 1 + scale)


class ChannelFilmNorm(FilmNorm):
    def forward(self, x, condition):
        scale, shift = self.film(condition)[:, :, None, None].chunk(2, 1)
        grouped = x.unflatten(1, (self.groups, -1))
        grouped = grouped - grouped.detach().mean((2, 3, 4), keepdim=True)
        within, means = torch.var_mean(grouped, (3, 4), correction=0, keepdim=True)
        between, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        unit = (grouped - mean) * (within.mean(2, keepdim=True) + between + 1e-5).rsqrt()
        return torch.addcmul(shift, unit.flatten(1, 2), 1 + scale)


class Upsample(nn.Module):
    def __init__(self, channels=3, out=4):
        super().__init__()
        self.conv = nn.Conv2d(channels, out, 3, padding=1)

    def forward(self, x):
        return self.conv(x.repeat_interleave(2, -1).repeat_interleave(2, -2))


class TransposedUpsample(Upsample):
    def forward(self, x):
        w = F.pad(self.conv.weight, (1, 1, 1, 1))
        kernel = w[..., 1:, 1:] + w[..., :-1, 1:] + w[..., 1:, :-1] + w[..., :-1, :-1]
        return F.conv_transpose2d(x, kernel.transpose(0, 1), self.conv.bias, stride=2, padding=1)


class SubpixelUpsample(Upsample):
    def forward(self, x):
        taps = x.new_tensor([[[1, 0, 0], [0, 1, 1], [0, 0, 0]], [[0, 0, 0], [1, 1, 0], [0, 0, 1]]])
        kernel = torch.einsum("pah,qbw,oihw->opqiab", taps, taps, self.conv.weight).flatten(0, 2)
        return F.pixel_shuffle(F.conv2d(x, kernel, self.conv.bias.repeat_interleave(4), padding=1), 2)


class BoxLoss(nn.Module):
    """One minus the IoU of refined anchors and their targets. Boxes are (x1, y1, x2, y2)."""

    def __init__(self, dim=6):
        super().__init__()
        self.head = nn.Linear(dim, 4)

    def decode(self, features, anchors):
        move, grow = (0.2 * self.head(features).tanh()).chunk(2, -1)
        size = anchors[:, 2:] - anchors[:, :2]
        centre, half = anchors[:, :2] + size * (0.5 + move), size * grow.exp() / 2
        return centre - half, centre + half

    def forward(self, features, anchors, targets):
        low, high = self.decode(features, anchors)
        sides = torch.minimum(high, targets[:, 2:]) - torch.maximum(low, targets[:, :2])
        overlap = sides.clamp_min(0).prod(1)
        areas = (high - low).prod(1) + (targets[:, 2:] - targets[:, :2]).prod(1)
        return 1 - overlap / (areas - overlap)


class PackedBoxLoss(BoxLoss):
    def forward(self, features, anchors, targets):
        low, high = self.decode(features, anchors)
        start, stop = targets.chunk(2, 1)
        sides = torch.stack([high.minimum(stop) - low.maximum(start), high - low, stop - start])
        overlap, predicted, wanted = sides[..., 0] * sides[..., 1]
        overlap = overlap.clamp_min(0)
        return 1 - overlap / (predicted + wanted - overlap)


class FocalLoss(nn.Module):
    def __init__(self, dim=6, classes=5):
        super().__init__()
        self.head = nn.Linear(dim, classes)

    def forward(self, x, positive, gamma=2.0):
        margin = torch.where(positive, self.head(x), -self.head(x))
        return -((gamma * F.logsigmoid(-margin)).exp() * F.logsigmoid(margin)).mean()


class Focal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, margin, gamma):
        ctx.save_for_backward(margin)
        ctx.gamma = gamma
        return -(F.logsigmoid(-margin).mul_(gamma).exp_() * F.logsigmoid(margin)).mean()

    @staticmethod
    def backward(ctx, grad):
        (margin,) = ctx.saved_tensors
        log_hit, log_miss = F.logsigmoid(margin), F.logsigmoid(-margin)
        slope = (ctx.gamma * log_miss).exp() * (ctx.gamma * log_hit.exp() * log_hit - log_miss.exp())
        return slope * (grad / margin.numel()), None


class AnalyticFocalLoss(FocalLoss):
    def forward(self, x, positive, gamma=2.0):
        return Focal.apply(self.head(x) * (2 * positive.to(x.dtype) - 1), gamma)


class WeightedFocalLoss(FocalLoss):
    def forward(self, x, positive, gamma=2.0):
        logits, target = self.head(x), positive.to(x.dtype)
        with torch.no_grad():
            weight = (target - logits.sigmoid()).abs() ** gamma
        return F.binary_cross_entropy_with_logits(logits, target, weight)
