"""Normalisation layers."""

import torch
import torch.nn.functional as F
from torch import nn

from .common import faulty, kernel, leaf, packed, rows, sound, tiles, up


def standardise(x, dims, eps):
    centred = x - x.mean(dims, keepdim=True)
    rstd = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    return centred * rstd, rstd


def standardise_grad(g, hat, rstd, dims):
    return rstd * (g - g.mean(dims, keepdim=True) - hat * (g * hat).mean(dims, keepdim=True))


def layer_norm(bug, n=6, d=48):
    def forward(ctx, x, w, b, eps):
        z = up(x)
        hat, rstd = standardise(z, -1, eps)
        if bug == "moments":
            mean = z.mean(-1, keepdim=True)
            rstd = (z.square().mean(-1, keepdim=True) - mean * mean + eps).rsqrt()
            hat = (z - mean) * rstd
        ctx.save_for_backward(hat, rstd, w)
        return (hat * w + b).to(x.dtype)

    def backward(ctx, g):
        hat, rstd, w = ctx.saved_tensors
        g = up(g)
        terms = torch.stack([rows(g * hat), rows(g)], 1)
        partial = g.new_zeros(32, 2, len(w))
        for t in tiles(len(terms), 32):
            count = t.stop - t.start
            partial[:count] = terms[t] if bug == "partial" else partial[:count] + terms[t]
        return standardise_grad(g * w, hat, rstd, -1), *partial.sum(0), None

    def reference(x, w, b, eps):
        return F.layer_norm(x, w.shape, w, b, eps)

    return kernel("LayerNorm", forward, backward), reference, (leaf(2, n, d), leaf(d), leaf(d), 1e-5), {}


def rms_norm(bug, n=8, d=64, dtype=torch.float32):
    def forward(ctx, x, w, eps):
        square = up(x * x) if bug == "square" else up(x).square()
        mean = square.mean(-1, keepdim=True)
        rstd = 1 / (mean.sqrt() + eps) if bug == "eps" else (mean + eps).rsqrt()
        ctx.save_for_backward(x, w, rstd)
        return (up(x) * rstd * w).to(x.dtype)

    def backward(ctx, g):
        x, w, rstd = ctx.saved_tensors
        hat, gw = up(x) * rstd, up(g) * w
        return rstd * (gw - hat * (gw * hat).mean(-1, keepdim=True)), rows(up(g) * hat).sum(0), None

    def reference(x, w, eps):
        return (up(x) / (up(x).pow(2).mean(-1, keepdim=True) + eps).sqrt() * w).to(x.dtype)

    args = leaf(n, d, dtype=dtype), leaf(d, dtype=dtype), 1e-6
    return kernel("RMSNorm", forward, backward), reference, args, {}


def add_norm(bug, n=8, d=32):
    def forward(ctx, x, residual, w):
        h = up(x) + residual
        rstd = (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(h * rstd, rstd, w)
        return (h * rstd * (1 + up(w))).to(x.dtype), h.to(x.dtype)

    def backward(ctx, g, g_residual):
        hat, rstd, w = ctx.saved_tensors
        gw = up(g) * (1 + up(w))
        dh = rstd * (gw - hat * (gw * hat).mean(-1, keepdim=True))
        return dh + g_residual, dh if bug else dh + g_residual, rows(g * hat).sum(0)

    def reference(x, residual, w):
        h = x + residual
        return F.rms_norm(h, w.shape, 1 + w, 1e-6), h

    return kernel("AddRMSNorm", forward, backward), reference, (leaf(n, d), leaf(n, d), leaf(d)), {}


def group_norm(bug, groups=2, per=3, h=5, w=4):
    def forward(ctx, x, groups):
        z = packed(x) if bug else x.contiguous()
        hat, rstd = standardise(up(z).unflatten(1, (groups, -1)).flatten(2), -1, 1e-5)
        ctx.save_for_backward(hat, rstd)
        return hat.view(x.shape).to(x.dtype, copy=True)

    def backward(ctx, g):
        hat, rstd = ctx.saved_tensors
        return standardise_grad(up(g).reshape(hat.shape), hat, rstd, -1).view(g.shape), None

    def reference(x, groups):
        return F.group_norm(x.contiguous(), groups)

    return kernel("GroupNorm", forward, backward), reference, (leaf(2, groups * per, h, w), groups), {}


def batch_norm(bug, n=12, c=6):
    def forward(ctx, x, mean, var, training):
        if training:
            if len(x) < 2:
                raise ValueError("training needs more than one row")
            hat, rstd = standardise(up(x), 0, 1e-5)
        else:
            rstd = (up(var) + 1e-5).rsqrt()
            hat = (up(x) - mean) * rstd
        ctx.save_for_backward(hat, rstd)
        ctx.training = training
        return hat.to(x.dtype, copy=True)

    def backward(ctx, g):
        hat, rstd = ctx.saved_tensors
        return standardise_grad(up(g), hat, rstd, 0) if ctx.training or bug else g * rstd, None, None, None

    apply = kernel("BatchNorm", forward, backward)

    def fn(x, mean, var, training=True):
        return apply(x, mean, var, training)

    def reference(x, mean, var, training=True):
        return F.batch_norm(x, mean.clone(), var.clone(), training=training)

    return fn, reference, (leaf(n, c), torch.randn(c), torch.rand(c) + 0.5), {"training": True}


def l2_norm(bug, n=9, d=16):
    def forward(ctx, x):
        norm = torch.linalg.vector_norm(up(x), dim=-1, keepdim=True)
        ctx.save_for_backward(x, norm)
        return (x / norm.clamp_min(1e-6)).to(x.dtype)

    def backward(ctx, g):
        x, norm = ctx.saved_tensors
        y = x / norm.clamp_min(1e-6)
        return (g - y * (g * y).sum(-1, keepdim=True) * (norm >= 1e-6)) / norm.clamp_min(1e-6)

    def reference(x):
        return F.normalize(x, dim=-1, eps=1e-6)

    return kernel("L2Norm", forward, backward), reference, (leaf(n, d, dtype=torch.float64),), {}


def weight_norm(bug, n=5, d=12, out=7):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.v, self.gain = nn.Parameter(torch.randn(out, d)), nn.Parameter(torch.rand(out) + 0.5)

        def forward(self, x):
            return F.linear(x, self.gain[:, None] * self.v / self.v.norm(dim=1, keepdim=True))

    class Epilogue(Plain):
        def forward(self, x):
            return ((up(x) @ up(self.v).T) * (self.gain / up(self.v).norm(dim=1))).to(x.dtype)

    fn, reference = Epilogue(), Plain()
    reference.load_state_dict(fn.state_dict())
    return fn, reference, (leaf(n, d),), {}


ENTRIES = [
    sound("layer_norm", layer_norm, "Two-pass variance; weight gradients go through 32 partial buffers."),
    faulty("layer_norm_one_pass", layer_norm, "moments", "E[x^2] - E[x]^2 cancels when the mean is large."),
    faulty("layer_norm_locked", layer_norm, "partial", "Partial weight sums are overwritten past 32 rows."),
    sound("rms_norm_bf16", rms_norm, "Statistics are in float32.", dtype=torch.bfloat16),
    faulty("rms_norm_fp16", rms_norm, "square", "Squares in float16: inf above 255.", dtype=torch.float16),
    faulty("rms_norm_fast", rms_norm, "eps", "Adds eps outside the root; shows on small activations."),
    sound("add_rms_norm", add_norm, "Fuses the residual add and merges both outputs' gradients."),
    faulty("add_rms_prenorm", add_norm, "residual", "The residual's gradient omits the second output's."),
    sound("group_norm", group_norm, "Copies to contiguous memory, then normalises flat groups."),
    faulty("group_norm_flat", group_norm, "layout", "Reads channels-last input as if it were NCHW."),
    sound("batch_norm", batch_norm, "Has a backward for batch statistics and one for frozen statistics."),
    faulty("batch_norm_fused", batch_norm, "eval", "Uses the training backward when training=False."),
    sound("l2_norm", l2_norm, "The projection term is dropped where the norm is clamped."),
    sound("weight_norm_linear", weight_norm, "Applies the row scales after the matrix product."),
]
