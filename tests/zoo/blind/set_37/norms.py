"""Normalization layers. Each reference is followed by implementations that share its state."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


class Statistics(nn.Module):
    def __init__(self, channels, momentum=0.1, eps=1e-5):
        super().__init__()
        self.momentum, self.eps = momentum, eps
        self.weight = nn.Parameter(1 + 0.2 * torch.randn(channels))
        self.bias = nn.Parameter(0.2 * torch.randn(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    @torch.no_grad()
    def track(self, mean, var, rate=None):
        rate = self.momentum if rate is None else rate
        self.running_mean.copy_((1 - rate) * self.running_mean + rate * mean)
        self.running_var.copy_((1 - rate) * self.running_var + rate * var)

    def stored(self):
        return self.running_mean.clone(), self.running_var.clone()

    def normalize(self, x, mean, var):
        return (x - mean) / (var + self.eps).sqrt() * self.weight + self.bias


class MaskedNorm(Statistics):
    """Batch norm over the positions of a (batch, time, channels) input where mask is true."""

    def forward(self, x, mask):
        keep = mask[..., None]
        mean, var = self.stored()
        if self.training:
            count = int(mask.sum())
            mean = torch.where(keep, x, 0).sum((0, 1)) / count
            var = torch.where(keep, x - mean, 0).square().sum((0, 1)) / count
            self.track(mean, var * (count / (count - 1)))
        return torch.where(keep, self.normalize(x, mean, var), 0)


class PackedMaskedNorm(MaskedNorm):
    def forward(self, x, mask):
        mean, var = self.stored()
        rows = F.batch_norm(
            x[mask], mean, var, self.weight, self.bias, self.training, self.momentum, self.eps
        )
        if self.training:
            self.running_mean.copy_(mean)
            self.running_var.copy_(var)
        return torch.zeros_like(x).index_put((mask,), rows)


class WeightedMaskedNorm(MaskedNorm):
    def forward(self, x, mask):
        rows, keep = x.flatten(0, 1), mask.flatten().to(x.dtype)
        mean, var = self.stored()
        if self.training:
            share = keep / keep.sum()
            mean = share @ rows
            var = share @ (rows - mean).square()
            self.track(mean, var * len(rows) / (len(rows) - 1))
        return self.normalize(x, mean, var) * mask[..., None]


class RowNorm(Statistics):
    """Batch norm of (batch, channels). A momentum of None keeps a cumulative average."""

    def __init__(self, channels):
        super().__init__(channels)
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, x, momentum=0.1):
        if not self.training:
            return self.normalize(x, *self.stored())
        self.batches += 1
        self.track(x.mean(0), x.var(0), 1 / int(self.batches) if momentum is None else momentum)
        return self.normalize(x, x.mean(0), x.var(0, correction=0))


class Standardize(torch.autograd.Function):
    """Standardize along dim, given the mean and variance of x along dim."""

    @staticmethod
    def forward(ctx, x, mean, var, eps, dim):
        rstd = (var + eps).rsqrt()
        ctx.save_for_backward(x, mean, rstd)
        ctx.dim = dim
        return (x - mean) * rstd

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, mean, rstd = ctx.saved_tensors
        unit = (x - mean) * rstd
        along = (grad * unit).mean(ctx.dim, keepdim=True)
        return rstd * (grad - grad.mean(ctx.dim, keepdim=True) - unit * along), None, None, None, None


class NativeRowNorm(RowNorm):
    def forward(self, x, momentum=0.1):
        self.batches += int(self.training)
        rate = momentum or 1 / max(int(self.batches), 1)
        stats = self.running_mean, self.running_var
        return F.batch_norm(x, *stats, self.weight, self.bias, self.training, rate, self.eps)


class SavedRowNorm(RowNorm):
    def forward(self, x, momentum=0.1):
        if not self.training:
            scale = self.weight * (self.running_var + self.eps).rsqrt()
            return torch.addcmul(self.bias, x - self.running_mean, scale)
        var, mean = torch.var_mean(x.detach(), 0, correction=0)
        self.batches += 1
        rate = 1 / int(self.batches) if momentum is None else momentum
        self.track(mean, var * (len(x) / (len(x) - 1)), rate)
        return torch.addcmul(self.bias, Standardize.apply(x, mean, var, self.eps, 0), self.weight)


class GhostNorm(Statistics):
    """Batch norm in consecutive groups of `group` rows. The last group may be shorter."""

    def forward(self, x, group=4):
        if not self.training:
            return self.normalize(x, *self.stored())
        parts = []
        for part in x.split(group):
            mean, var = part.mean(0), part.var(0, correction=0)
            self.track(mean, var)
            parts.append(self.normalize(part, mean, var))
        return torch.cat(parts)


class BatchedGhostNorm(GhostNorm):
    def forward(self, x, group=4):
        if not self.training:
            return self.normalize(x, *self.stored())
        whole = len(x) // group * group
        parts = []
        for block in (x[:whole].reshape(-1, group, x.shape[1]), x[None, whole:]):
            if block.numel():
                var, mean = torch.var_mean(block, 1, correction=0)
                age = torch.arange(len(block) - 1, -1, -1, dtype=x.dtype, device=x.device)
                share = self.momentum * (1 - self.momentum) ** age
                left = (1 - self.momentum) ** len(block)
                self.running_mean.mul_(left).add_(share @ mean.detach())
                self.running_var.mul_(left).add_(share @ var.detach())
                parts.append(self.normalize(block, mean[:, None], var[:, None]).flatten(0, 1))
        return torch.cat(parts)


class ChunkedGhostNorm(GhostNorm):
    def forward(self, x, group=4):
        if not self.training:
            return self.normalize(x, *self.stored())
        parts = []
        for part in x.chunk(-(-len(x) // group)):
            var, mean = torch.var_mean(part.detach(), 0, correction=0)
            self.track(mean, var)
            parts.append(Standardize.apply(part, mean, var, self.eps, 0))
        return torch.addcmul(self.bias, torch.cat(parts), self.weight)


class ConvNorm(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.conv = nn.Conv1d(channels, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm1d(width)
        nn.init.normal_(self.norm.weight, 1, 0.2)
        nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x):
        return self.norm(self.conv(x))


def fold(conv, norm):
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv.weight * scale[:, None, None], norm.bias - norm.running_mean.clone() * scale


class DeployConvNorm(ConvNorm):
    folded = None

    def train(self, mode=True):
        self.folded = None
        return super().train(mode)

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return self.norm(self.conv(x))
        if self.folded is None:
            self.folded = fold(self.conv, self.norm)
        return F.conv1d(x, *self.folded, padding=1)


class FoldedConvNorm(ConvNorm):
    def forward(self, x):
        if self.norm.training:
            windows = F.pad(x, (1, 1)).unfold(2, 3, 1)
            return self.norm(torch.einsum("bctk,ock->bot", windows, self.conv.weight))
        return F.conv1d(x, *fold(self.conv, self.norm), padding=1)


class Renorm(Statistics):
    """Batch renormalization, with the corrections r in [1/3, 3] and d in [-5, 5] held constant."""

    def forward(self, x):
        old_mean, old_var = self.stored()
        if not self.training:
            return self.normalize(x, old_mean, old_var)
        mean, var = x.mean(0), x.var(0, correction=0)
        std, old_std = (var + self.eps).sqrt(), (old_var + self.eps).sqrt()
        r = (std / old_std).clamp(1 / 3, 3).detach()
        d = ((mean - old_mean) / old_std).clamp(-5, 5).detach()
        self.track(mean, var)
        return ((x - mean) / std * r + d) * self.weight + self.bias


class AffineRenorm(Renorm):
    def forward(self, x):
        if not self.training:
            return self.normalize(x, *self.stored())
        var, mean = torch.var_mean(x.detach(), 0, correction=0)
        inverse = (self.running_var + self.eps).rsqrt()
        scale = self.weight * ((var + self.eps).sqrt() * inverse).clamp(1 / 3, 3)
        shift = self.bias + self.weight * ((mean - self.running_mean) * inverse).clamp(-5, 5)
        self.track(mean, var)
        return torch.addcmul(shift, Standardize.apply(x, mean, var, self.eps, 0), scale)


class RatioRenorm(Renorm):
    def forward(self, x):
        if not self.training:
            return self.normalize(x, *self.stored())
        var, mean = torch.var_mean(x.detach(), 0, correction=0)
        old = self.running_var + self.eps
        r = ((var + self.eps) / old).clamp(1 / 3, 9).sqrt()
        d = ((mean - self.running_mean) * old.rsqrt()).clamp(-5, 5)
        self.track(mean, var)
        return (Standardize.apply(x, mean, var, self.eps, 0) * r + d) * self.weight + self.bias


class InstanceNorm(Statistics):
    """Instance norm of (batch, time, channels) that uses running statistics in evaluation."""

    def forward(self, x):
        if not self.training:
            return self.normalize(x, *self.stored())
        self.track(x.mean((0, 1)), x.var(1).mean(0))
        return self.normalize(x, x.mean(1, keepdim=True), x.var(1, correction=0, keepdim=True))


class FusedInstanceNorm(InstanceNorm):
    def forward(self, x):
        mean, var = self.stored()
        if self.training:
            var, mean = torch.var_mean(x.detach(), 1, correction=0, keepdim=True)
            self.track(mean.mean((0, 1)), var.mean((0, 1)) * x.shape[1] / (x.shape[1] - 1))
        return torch.addcmul(self.bias, Standardize.apply(x, mean, var, self.eps, 1), self.weight)


class StackedInstanceNorm(InstanceNorm):
    def forward(self, x):
        batch, time, channels = x.shape
        mean, var = self.running_mean.repeat(batch), self.running_var.repeat(batch)
        columns = x.transpose(0, 1).reshape(time, batch * channels)
        y = F.batch_norm(columns, mean, var, None, None, self.training, self.momentum, self.eps)
        if self.training:
            self.running_mean.copy_(mean.view(batch, channels).mean(0))
            self.running_var.copy_(var.view(batch, channels).mean(0))
        return y.reshape(time, batch, channels).transpose(0, 1) * self.weight + self.bias
