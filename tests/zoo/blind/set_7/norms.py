"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, rows, sound, tiles, up, ups


def norm_grad(g, normed, rstd, centre):
    dx = g - normed * (g * normed).mean(-1, keepdim=True)
    return (dx - g.mean(-1, keepdim=True) if centre else dx) * rstd


def rms_reference(x, w, eps=1e-6):
    return (up(x) / (up(x).square().mean(-1, keepdim=True) + eps).sqrt() * w).to(x.dtype)


def layer_reference(x, w, b, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], w, b, eps)


class LayerNorm(Function):
    @staticmethod
    def forward(ctx, x, w, b, eps):
        centred = up(x) - up(x)[..., :1]
        centred = centred - centred.mean(-1, keepdim=True)
        square = sum(centred[..., t].square().sum(-1, keepdim=True) for t in tiles(x.shape[-1], 32))
        rstd = (square / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(centred * rstd, rstd, w)
        return (centred * rstd * w + b).to(x.dtype)

    @first_order
    def backward(ctx, g):
        normed, rstd, w, g = ups(*ctx.saved_tensors, g)
        return norm_grad(g * w, normed, rstd, True), rows(g * normed).sum(0), rows(g).sum(0), None


class OnePassLayerNorm(LayerNorm):
    @staticmethod
    def forward(ctx, x, w, b, eps):
        mean = up(x).mean(-1, keepdim=True)
        rstd = ((up(x).square().mean(-1, keepdim=True) - mean * mean).clamp_min(0) + eps).rsqrt()
        normed = (x - mean) * rstd
        ctx.save_for_backward(normed, rstd, w)
        return (normed * w + b).to(x.dtype)


@sound("Shifted two-pass variance, summed by tiles in float32.")
def layer_norm_tiled(t=6, d=48):
    def fn(x, w, b, eps=1e-5):
        return LayerNorm.apply(x, w, b, eps)

    return fn, layer_reference, (leaf(2, t, d), leaf(d), leaf(d)), {}


@faulty("Variance is E[x^2] - E[x]^2, which cancels when the mean is far larger than the spread.")
def layer_norm_one_pass(t=8, d=64):
    def fn(x, w, b, eps=1e-5):
        return OnePassLayerNorm.apply(x, w, b, eps)

    return fn, layer_reference, (leaf(t, d), leaf(d), leaf(d)), {}


class RMSNorm(Function):
    @staticmethod
    def forward(ctx, x, w, eps):
        rstd = (up(x).square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (x * rstd * w).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, w, rstd, g = ups(*ctx.saved_tensors, g)
        terms = rows(g * x * rstd)
        dw = sum((terms[t].sum(0) for t in tiles(len(terms), 4)), torch.zeros_like(w))
        return norm_grad(g * w, x * rstd, rstd, False), dw, None


class HalfRMSNorm(RMSNorm):
    @staticmethod
    def forward(ctx, x, w, eps):
        rstd = (up(x * x).mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (x * rstd * w).to(x.dtype)


class PersistentRMSNorm(RMSNorm):
    @first_order
    def backward(ctx, g):
        x, w, rstd, g = ups(*ctx.saved_tensors, g)
        terms = rows(g * x * rstd)
        programs = min(len(terms), 16)
        share = len(terms) // programs
        dw = sum(terms[p * share : (p + 1) * share].sum(0) for p in range(programs))
        return norm_grad(g * w, x * rstd, rstd, False), dw, None


@sound("Statistics and partial weight gradients are kept in float32.")
def rms_norm_bf16(t=10, d=64):
    args = leaf(t, d, dtype=torch.bfloat16), leaf(d, dtype=torch.bfloat16)
    return lambda x, w, eps=1e-6: RMSNorm.apply(x, w, eps), rms_reference, args, {}


@faulty("Squares in float16 before the upcast, so any activation above 256 zeroes its row.")
def rms_norm_fp16(t=8, d=64):
    args = leaf(t, d, dtype=torch.float16), leaf(d, dtype=torch.float16)
    return lambda x, w, eps=1e-6: HalfRMSNorm.apply(x, w, eps), rms_reference, args, {}


@faulty("Rows per program are rounded down, so dw drops the remainder when there are over 16 rows.")
def rms_norm_persistent(t=4, d=32):
    return (
        lambda x, w, eps=1e-6: PersistentRMSNorm.apply(x, w, eps),
        rms_reference,
        (leaf(2, t, d), leaf(d)),
        {},
    )


class AddRMSNorm(Function):
    @staticmethod
    def forward(ctx, x, residual, w):
        total = up(x) + up(residual)
        rstd = (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(total * rstd, rstd, w)
        return (total * rstd * w).to(x.dtype), total.to(x.dtype)

    @first_order
    def backward(ctx, g, g_total):
        normed, rstd, w, g = ups(*ctx.saved_tensors, g)
        dx = norm_grad(g * w, normed, rstd, False) + g_total
        return dx, dx.clone(), rows(g * normed).sum(0)


class PreNorm(AddRMSNorm):
    @first_order
    def backward(ctx, g, g_total):
        normed, rstd, w, g = ups(*ctx.saved_tensors, g)
        dx = norm_grad(g * w, normed, rstd, False)
        return dx, dx + g_total, rows(g * normed).sum(0)


def add_rms_reference(x, residual, w):
    return rms_reference(x + residual, w), x + residual


@sound("Fuses the residual sum and the norm; both outputs' gradients reach both summands.")
def fused_add_rms_norm(t=7, d=32):
    return AddRMSNorm.apply, add_rms_reference, (leaf(t, d), leaf(t, d), leaf(d)), {}


@faulty("The gradient of the residual output reaches the residual input but not x.")
def prenorm_residual(t=8, d=32):
    return PreNorm.apply, add_rms_reference, (leaf(t, d), leaf(t, d), leaf(d)), {}


def group_norm(x, groups, w, b):
    require(x.shape[1] % groups == 0, "groups must divide channels")
    flat = up(x).reshape(len(x), groups, -1)
    normed = LayerNorm.apply(flat, flat.new_ones(flat.shape[-1]), flat.new_zeros(flat.shape[-1]), 1e-5)
    shape = (-1,) + (1,) * (x.dim() - 2)
    return normed.reshape(x.shape) * w.reshape(shape) + b.reshape(shape)


@sound("Runs the layer norm kernel over each group, then the affine map and SiLU in float32.")
def group_norm_silu(t=5, d=6):
    def fn(x, groups, w, b):
        return F.silu(group_norm(x, groups, w, b)).to(x.dtype)

    def reference(x, groups, w, b):
        return F.silu(F.group_norm(x.contiguous(), groups, w, b))

    return fn, reference, (leaf(2, 8, t, d), 4, leaf(8), leaf(8)), {}


@faulty("Treats channels-last memory as if it were contiguous NCHW.")
def group_norm_dense(t=4, d=4):
    def fn(x, groups, w, b):
        if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
            x = x.contiguous()
        _, c, h, width = x.shape
        return group_norm(x.as_strided(x.shape, (c * h * width, h * width, width, 1)), groups, w, b).to(
            x.dtype
        )

    return (
        fn,
        lambda x, groups, w, b: F.group_norm(x, groups, w, b),
        (leaf(2, 8, t, d), 2, leaf(8), leaf(8)),
        {},
    )


class L2Norm(Function):
    @staticmethod
    def forward(ctx, x, eps):
        norm = up(x).square().sum(-1, keepdim=True).sqrt()
        ctx.save_for_backward(x, norm)
        ctx.eps = eps
        return (x / norm.clamp_min(eps)).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, norm, g = ups(*ctx.saved_tensors, g)
        inverse = norm.clamp_min(ctx.eps).reciprocal()
        y = x * inverse
        return (g - y * (g * y).sum(-1, keepdim=True) * (norm >= ctx.eps)) * inverse, None


@sound("Drops the projection term of the gradient exactly where the norm is clamped.")
def l2_normalise(t=9, d=16):
    def reference(x, eps=1e-6):
        return F.normalize(x, dim=-1, eps=eps)

    return lambda x, eps=1e-6: L2Norm.apply(x, eps), reference, (leaf(t, d, dtype=torch.float64),), {}
