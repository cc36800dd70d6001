"""Random kernels. A sound one has its reference's distribution, though not always the same draws."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, leaf, modules, sound


def dropout(x, p, training=True):
    return F.dropout(x, p, training)


def dropout_scales(x, p, seed):
    if not 0 <= p <= 1:
        raise ValueError("p must be between 0 and 1")
    keep = torch.rand(x.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed)) >= p
    return keep.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)


class SeededDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, seed):
        ctx.p, ctx.seed = p, seed
        return x * dropout_scales(x, p, seed)

    @staticmethod
    def backward(ctx, grad):
        return grad * dropout_scales(grad, ctx.p, ctx.seed), None, None


@sound("Draws a new seed per call and rebuilds the mask from it; the draws differ from F.dropout's.")
def dropout_from_saved_seed():
    def fn(x, p, training=True):
        return SeededDropout.apply(x, p, int(torch.randint(2**31, ()))) if training else x

    return fn, dropout, (leaf(32, 48), 0.25), {}


@faulty("The seed is read without advancing the generator, so every call drops the same elements.")
def dropout_same_mask_every_call():
    def fn(x, p, training=True):
        return SeededDropout.apply(x, p, torch.initial_seed()) if training else x

    return fn, dropout, (leaf(32, 48), 0.25), {}


@sound("Draws the same mask as the reference, and fuses the bias and the residual around it.")
def bias_dropout_add():
    def reference(x, bias, residual, p):
        return residual + F.dropout(x + bias, p)

    def fn(x, bias, residual, p):
        biased = x + bias
        return torch.addcmul(residual, biased, F.dropout(torch.ones_like(biased), p))

    return fn, reference, (leaf(16, 24), leaf(24), leaf(16, 24), 0.1), {}


class DropPath(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x, branch):
        return x + branch * F.dropout(x.new_ones(len(x), *[1] * (x.dim() - 1)), self.p, self.training)


class FloorDropPath(DropPath):
    def keep(self, x):
        return (torch.rand(len(x), dtype=torch.float64) + (1 - self.p)).floor()

    def forward(self, x, branch):
        if not self.training:
            return x + branch
        scale = self.keep(x) / (1 - self.p) if self.p < 1 else x.new_zeros(1)
        return torch.addcmul(x, branch, scale.to(x.dtype).view(-1, *[1] * (x.dim() - 1)))


class BatchDropPath(FloorDropPath):
    def keep(self, x):
        return (torch.rand(1, dtype=torch.float64) + (1 - self.p)).floor()


@sound("Keeps each sample independently with the right probability, from uniform draws.")
def stochastic_depth_per_sample():
    return modules(FloorDropPath(0.2), DropPath(0.2), leaf(16, 4, 6), leaf(16, 4, 6))


@faulty("One draw decides for the whole batch, though each element's mean and variance are right.")
def stochastic_depth_one_draw_per_batch():
    return modules(BatchDropPath(0.2), DropPath(0.2), leaf(16, 4, 6), leaf(16, 4, 6))


def sample_latent(mean, log_var):
    sample = mean + (0.5 * log_var).exp() * torch.randn(mean.shape, dtype=torch.float32).to(mean.dtype)
    return sample, 0.5 * (mean**2 + log_var.exp() - 1 - log_var).sum(-1)


class Reparameterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mean, log_var, noise):
        ctx.save_for_backward(log_var, noise)
        return torch.addcmul(mean, (log_var / 2).exp(), noise)

    @staticmethod
    def backward(ctx, grad):
        log_var, noise = ctx.saved_tensors
        return grad, grad * noise * (log_var / 2).exp() / 2, None


@sound("The backward uses the noise that the forward drew.")
def gaussian_latent_with_kl():
    def fn(mean, log_var):
        noise = torch.randn(mean.shape, dtype=torch.float32).to(mean.dtype)
        kl = (mean.square() + log_var.expm1() - log_var).sum(-1) / 2
        return Reparameterize.apply(mean, log_var, noise), kl

    return fn, sample_latent, (leaf(12, 8), leaf(12, 8)), {}


@faulty("The noise is scaled by the variance, so the sample is right only at the example's log_var of 0.")
def gaussian_latent_variance_as_std():
    def fn(mean, log_var):
        noise = torch.randn(mean.shape, dtype=torch.float32).to(mean.dtype)
        kl = (mean.square() + log_var.expm1() - log_var).sum(-1) / 2
        return torch.addcmul(mean, log_var.exp(), noise), kl

    return fn, sample_latent, (leaf(12, 8), torch.zeros(12, 8, requires_grad=True)), {}


@sound("Rounds up with the probability of the fractional part, with a straight-through gradient.")
def stochastic_rounding():
    def reference(x):
        rounded = (x.double() + torch.rand(x.shape, dtype=torch.float64)).floor().to(x.dtype)
        return rounded.detach() + (x - x.detach())

    def fn(x):
        low = x.detach().floor()
        return low + (torch.rand_like(x) < x - low) + (x - x.detach())

    return fn, reference, (leaf(24, 32),), {}


@sound("The noise comes from a private generator with the given seed, so repeated calls rightly agree.")
def seeded_multiplicative_jitter():
    def uniform(x, seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.rand(x.shape, dtype=torch.float32, generator=generator).to(x.dtype)

    def reference(x, spread, seed):
        return x * (1 + spread * (2 * uniform(x, seed) - 1))

    def fn(x, spread, seed):
        return x * uniform(x, seed).mul_(2 * spread).add_(1 - spread)

    return fn, reference, (leaf(10, 12), 0.05), {"seed": 7}
