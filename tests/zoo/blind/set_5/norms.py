"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import Kernel, faulty, leaf, require, rowmean, rows, rowsum, sound, tiles, up

EPS = 1e-5


def standardise(x, eps=EPS):
    centred = x - rowmean(x)
    rstd = (rowmean(centred.square()) + eps).rsqrt()
    return centred * rstd, rstd


def standardise_grad(g, xhat, rstd):
    return (g - rowmean(g) - xhat * rowmean(g * xhat)) * rstd


def rms_grad(g, xhat, rstd):
    return (g - xhat * rowmean(g * xhat)) * rstd


def plain_layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b, EPS)


def plain_rms(x, w):
    return F.rms_norm(x, x.shape[-1:], w, EPS)


def plain_add_rms(x, residual, w):
    return plain_rms(x + residual, w), x + residual


def gain(d, dtype=torch.float32):
    return leaf(d, dtype=dtype, scale=0.1, shift=1.0)


class LayerNorm(Kernel):
    def forward(ctx, x, w, b):
        xhat, rstd = standardise(up(x))
        ctx.save_for_backward(xhat, rstd, w)
        return (xhat * w + b).to(x.dtype)

    def backward(ctx, g):
        xhat, rstd, w = ctx.saved_tensors
        g = up(g)
        dw, db = g.new_zeros(w.shape), g.new_zeros(w.shape)
        for t in tiles(len(rows(g)), 4):
            dw += rows(g * xhat)[t].sum(0)
            db += rows(g)[t].sum(0)
        return standardise_grad(g * w, xhat, rstd), dw, db


@sound("Two-pass statistics; the weight gradients are summed over blocks of rows.")
def fused_layer_norm(n=10, d=48):
    return LayerNorm.apply, plain_layer_norm, (leaf(2, n, d), gain(d), leaf(d)), {}


class OnePassLayerNorm(LayerNorm):
    def forward(ctx, x, w, b):
        mean = rowmean(up(x))
        rstd = ((rowmean(up(x).square()) - mean.square()).clamp_min(0) + EPS).rsqrt()
        xhat = (x - mean) * rstd
        ctx.save_for_backward(xhat, rstd, w)
        return (xhat * w + b).to(x.dtype)


@faulty("The variance is E[x^2] - E[x]^2, which cancels when the mean is large against the spread.")
def one_pass_layer_norm(n=8, d=64):
    return OnePassLayerNorm.apply, plain_layer_norm, (leaf(n, d), gain(d), leaf(d)), {}


class PersistentLayerNorm(LayerNorm):
    def backward(ctx, g):
        xhat, rstd, w = ctx.saved_tensors
        g = up(g)
        programs = min(len(rows(g)), 64)
        covered = programs * (len(rows(g)) // programs)
        dw, db = (rows(t)[:covered].reshape(programs, -1, len(w)).sum(1).sum(0) for t in (g * xhat, g))
        return standardise_grad(g * w, xhat, rstd), dw, db


@faulty("Rows per program are rounded down, so past 64 rows the weight gradients lose the remainder.")
def persistent_layer_norm(n=8, d=32):
    return PersistentLayerNorm.apply, plain_layer_norm, (leaf(2, n, d), gain(d), leaf(d)), {}


class RMSNorm(Kernel):
    def forward(ctx, x, w):
        rstd = (rowmean(up(x).square()) + EPS).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (x * rstd * w).to(x.dtype)

    def backward(ctx, g):
        x, w, rstd = ctx.saved_tensors
        return rms_grad(up(g) * w, x * rstd, rstd), rows(x * rstd * g).sum(0)


@sound("Statistics and products are in float32, with one rounding at the store.")
def fused_rms_norm(n=12, d=64):
    return RMSNorm.apply, plain_rms, (leaf(n, d, dtype=torch.bfloat16), gain(d, torch.bfloat16)), {}


class HalfRMSNorm(RMSNorm):
    def forward(ctx, x, w):
        rstd = (rowmean(up(x * x)) + EPS).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (x * rstd * w).to(x.dtype)


@faulty("Squares before widening, so one float16 activation above 256 zeroes its row.")
def half_rms_norm(n=8, d=64):
    return HalfRMSNorm.apply, plain_rms, (leaf(n, d, dtype=torch.float16), gain(d, torch.float16)), {}


class LeanRMSNorm(Kernel):
    def forward(ctx, x, w):
        rstd = (rowmean(up(x).square()) + EPS).rsqrt()
        y = (x * rstd * w).to(x.dtype)
        ctx.save_for_backward(y, w, rstd)
        return y

    def backward(ctx, g):
        y, w, rstd = ctx.saved_tensors
        xhat = up(y) / w
        return rms_grad(up(g) * w, xhat, rstd), rows(g * xhat).sum(0)


@faulty("Recovers the input as output / weight, so a zero weight makes the gradients NaN.")
def memory_efficient_rms_norm(n=8, d=32):
    return LeanRMSNorm.apply, plain_rms, (leaf(n, d), gain(d)), {}


class AddRMSNorm(Kernel):
    def forward(ctx, x, residual, w):
        h = up(x) + residual
        rstd = (rowmean(h.square()) + EPS).rsqrt()
        ctx.save_for_backward(h * rstd, w, rstd)
        return (h * rstd * w).to(x.dtype), h.to(x.dtype)

    def backward(ctx, g, g_residual):
        xhat, w, rstd = ctx.saved_tensors
        dh = rms_grad(up(g) * w, xhat, rstd) + g_residual
        return dh, dh, rows(g * xhat).sum(0)


@sound("Fuses the residual sum, and adds the gradients of both outputs.")
def add_rms_norm(n=8, d=40):
    return AddRMSNorm.apply, plain_add_rms, (leaf(n, d), leaf(n, d), gain(d)), {}


class PrenormBlock(AddRMSNorm):
    def backward(ctx, g, g_residual):
        xhat, w, rstd = ctx.saved_tensors
        dh = rms_grad(up(g) * w, xhat, rstd)
        return dh, dh + g_residual, rows(g * xhat).sum(0)


@faulty("The gradient of the returned residual reaches the residual input but not x.")
def prenorm_residual(n=6, d=32):
    return PrenormBlock.apply, plain_add_rms, (leaf(n, d), leaf(n, d), gain(d)), {}


class GroupNorm(Kernel):
    def forward(ctx, x, groups, w, b):
        require(x.ndim == 4 and x.shape[1] % groups == 0, "expected NCHW with whole groups")
        ctx.save_for_backward(x, w)
        ctx.groups = groups
        xhat, _ = standardise(up(x).reshape(len(x), groups, -1))
        return (xhat.reshape(x.shape) * w[:, None, None] + b[:, None, None]).to(x.dtype)

    def backward(ctx, g):
        x, w = ctx.saved_tensors
        g = up(g)
        xhat, rstd = standardise(up(x).reshape(len(x), ctx.groups, -1))
        dx = standardise_grad((g * w[:, None, None]).reshape(xhat.shape), xhat, rstd)
        return dx.reshape(x.shape), None, (g * xhat.reshape(x.shape)).sum((0, 2, 3)), g.sum((0, 2, 3))


@sound("Recomputes the group statistics in the backward.")
def recomputed_group_norm(n=5, d=6):
    def reference(x, groups, w, b):
        return F.group_norm(x.contiguous(), groups, w, b)

    return GroupNorm.apply, reference, (leaf(2, 8, n, d), 2, gain(8), leaf(8)), {}


class L2Norm(Kernel):
    def forward(ctx, x, eps):
        norm = rowsum(up(x).square()).sqrt()
        ctx.save_for_backward(x, norm)
        ctx.eps = eps
        return (x / norm.clamp_min(eps)).to(x.dtype)

    def backward(ctx, g):
        x, norm = ctx.saved_tensors
        safe = norm.clamp_min(ctx.eps)
        y = x / safe
        return (g - y * rowsum(g * y) * (norm >= ctx.eps)) / safe, None


@sound("Drops the projection term where the norm is clamped, as autograd does.")
def qk_l2_norm(n=12, d=16):
    return L2Norm.apply, lambda x, eps: F.normalize(x, dim=-1, eps=eps), (leaf(2, n, d), 1e-6), {}


class FusedBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            var, mean = torch.var_mean(x, 0, correction=0)
            with torch.no_grad():
                self.running_mean.lerp_(mean, self.momentum)
                self.running_var.lerp_(var, self.momentum)
                self.num_batches_tracked += 1
        return (x - mean) * (var + self.eps).rsqrt() * self.weight + self.bias


@faulty("Tracks the biased variance, so evaluation after training differs.")
def fused_batch_norm(n=8, d=12):
    return FusedBatchNorm(d), nn.BatchNorm1d(d), (leaf(n, d),), {}
