"""Layers that rescale their inputs or their weights."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


class ObservationScaler(nn.Module):
    """Standardize by the mean and variance of all rows seen in training."""

    def __init__(self, channels):
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("var", torch.ones(channels))
        self.register_buffer("count", torch.tensor(0))

    def observe(self, x):
        old, total = int(self.count), int(self.count) + len(x)
        mean = (old * self.mean + x.sum(0)) / total
        squares = old * (self.var + (self.mean - mean) ** 2) + (x - mean).square().sum(0)
        self.mean.copy_(mean)
        self.var.copy_(squares / total)
        self.count.fill_(total)

    def forward(self, x):
        if self.training:
            self.observe(x.detach().reshape(-1, x.shape[-1]))
        return (x - self.mean) / (self.var + 1e-4).sqrt()


class TiledScaler(ObservationScaler):
    def observe(self, x):
        mean, var, count = self.mean.double(), self.var.double(), int(self.count)
        for tile in x.double().split(16):
            count += len(tile)
            share = len(tile) / count
            delta = tile.mean(0) - mean
            var = var.lerp(tile.var(0, correction=0), share) + share * (1 - share) * delta**2
            mean = mean + share * delta
        self.mean.copy_(mean)
        self.var.copy_(var)
        self.count.fill_(count)


class MergingScaler(ObservationScaler):
    def observe(self, x):
        var, mean = torch.var_mean(x, 0, correction=0)
        share = 1 / (int(self.count) // len(x) + 1)
        self.var.lerp_(var, share).add_((mean - self.mean) ** 2, alpha=share * (1 - share))
        self.mean.lerp_(mean, share)
        self.count += len(x)


class ActNorm(nn.Module):
    """An affine layer on top of a standardization that the first training batch fixes."""

    def __init__(self, channels):
        super().__init__()
        self.log_gain = nn.Parameter(0.1 * torch.randn(channels))
        self.bias = nn.Parameter(0.1 * torch.randn(channels))
        self.register_buffer("center", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.ready:
            self.center.copy_(x.detach().mean(0))
            self.spread.copy_((x.detach().var(0, correction=0) + 1e-4).sqrt())
            self.ready.fill_(True)
        return (x - self.center) / self.spread.clone() * self.log_gain.exp() + self.bias


class HostActNorm(ActNorm):
    started = False

    def forward(self, x):
        if self.training and not self.started:
            var, mean = torch.var_mean(x.detach(), 0, correction=0)
            self.center.copy_(mean)
            self.spread.copy_((var + 1e-4).sqrt())
            self.ready.fill_(True)
            self.started = True
        return torch.addcmul(self.bias, x - self.center, (self.log_gain - self.spread.log()).exp())


class BranchlessActNorm(ActNorm):
    def forward(self, x):
        if self.training:
            var, mean = torch.var_mean(x.detach(), 0, correction=0)
            self.center.copy_(torch.where(self.ready, self.center, mean))
            self.spread.copy_(torch.where(self.ready, self.spread, (var + 1e-4).sqrt()))
            self.ready.fill_(True)
        return torch.addcmul(self.bias, x - self.center, self.log_gain.exp() * self.spread.reciprocal())


class SpectralLinear(nn.Module):
    """A linear map over its spectral norm, which each training call refines by one power step."""

    def __init__(self, channels, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, channels) / channels**0.5)
        self.register_buffer("u", F.normalize(torch.randn(width), dim=0))
        self.register_buffer("v", F.normalize(self.weight.detach().T @ self.u, dim=0))

    @torch.no_grad()
    def refine(self):
        if self.training:
            self.v.copy_(F.normalize(self.weight.T @ self.u, dim=0))
            self.u.copy_(F.normalize(self.weight @ self.v, dim=0))

    def forward(self, x):
        self.refine()
        return F.linear(x, self.weight / (self.u.clone() @ self.weight @ self.v.clone()))


class Rayleigh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, u, v):
        ctx.vectors = u, v
        return u @ weight @ v

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * torch.outer(*ctx.vectors), None, None


class OuterSpectralLinear(SpectralLinear):
    def forward(self, x):
        self.refine()
        return F.linear(x, self.weight) / (torch.outer(self.u, self.v) * self.weight).sum()


class RayleighSpectralLinear(SpectralLinear):
    def forward(self, x):
        self.refine()
        return F.linear(x, self.weight) / Rayleigh.apply(self.weight, self.u, self.v)


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter((1 + 0.2 * torch.randn(channels)).half())

    def forward(self, x):
        wide = widen(x)
        return (wide / (wide.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.weight).to(x.dtype)


class RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        rstd = (torch.linalg.vecdot(widen(x), widen(x))[..., None] / x.shape[-1] + 1e-5).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd * weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, scaled = x * rstd, widen(grad) * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx.to(x.dtype), (grad * unit).sum_to_size(weight.shape).to(weight.dtype)


class MixedRMSNorm(RMSNorm):
    def forward(self, x):
        wide = widen(x)
        power = (x * x).mean(-1, keepdim=True, dtype=wide.dtype)
        return (wide * (power + 1e-5).rsqrt() * self.weight).to(x.dtype)


class SavedRMSNorm(RMSNorm):
    def forward(self, x):
        return RootMeanSquare.apply(x, self.weight)
