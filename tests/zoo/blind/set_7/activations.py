"""Activations and gated units."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from .common import faulty, first_order, leaf, require, rows, sound, tiles, up, ups


def silu_slope(x):
    return x.sigmoid() * (1 + x * (-x).sigmoid())


class SwiGLU(Function):
    @staticmethod
    def forward(ctx, gate, value):
        ctx.save_for_backward(gate, value)
        return (up(gate) * up(gate).sigmoid() * value).to(gate.dtype)

    @first_order
    def backward(ctx, g):
        gate, value, g = ups(*ctx.saved_tensors, g)
        return g * value * silu_slope(gate), g * gate * gate.sigmoid()


class LeanSwiGLU(Function):
    @staticmethod
    def forward(ctx, gate, value):
        ctx.save_for_backward(gate.clone(), value.clone())
        return gate * gate.sigmoid() * value

    @first_order
    def backward(ctx, g):
        gate, value = ctx.saved_tensors
        dgate, dvalue = g * value * silu_slope(gate), g * gate * gate.sigmoid()
        gate.data.copy_(dgate)
        value.data.copy_(dvalue)
        return gate.clone(), value.clone()


@sound("Recomputes the sigmoid in the backward and rounds once, at the end.")
def swiglu_recompute(t=8, d=48):
    args = leaf(t, d, dtype=torch.bfloat16), leaf(t, d, dtype=torch.bfloat16)
    return SwiGLU.apply, lambda gate, value: F.silu(gate) * value, args, {}


@faulty("The backward writes gradients over its saved buffers, so a second backward is silently wrong.")
def swiglu_lean(t=8, d=32):
    return LeanSwiGLU.apply, lambda gate, value: F.silu(gate) * value, (leaf(t, d), leaf(t, d)), {}


class Mish(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * F.softplus(x).tanh()

    @first_order
    def backward(ctx, g):
        x, g = ups(*ctx.saved_tensors, g)
        e = x.exp()
        omega = 4 * (x + 1) + 4 * e * e + e**3 + e * (4 * x + 6)
        return g * e * omega / (2 * e + e * e + 2).square()


@faulty("The closed-form derivative holds exp(4x), which overflows to inf / inf above about 22.")
def mish(t=8, d=32):
    return Mish.apply, lambda x: F.mish(x), (leaf(t, d),), {}


class TanhGELU(Function):
    @staticmethod
    def forward(ctx, x):
        t = torch.tanh(math.sqrt(2 / math.pi) * (up(x) + 0.044715 * up(x) ** 3))
        ctx.save_for_backward(x, t)
        return (0.5 * x * (1 + t)).to(x.dtype)

    @first_order
    def backward(ctx, g):
        x, t = ups(*ctx.saved_tensors)
        return g * 0.5 * (1 + t + x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 0.044715 * x * x))


@faulty("The derivative of the cubic term lacks its factor of 3.")
def gelu_tanh(t=8, d=32):
    return TanhGELU.apply, lambda x: F.gelu(x, approximate="tanh"), (leaf(t, d),), {}


class BiasReLU(Function):
    @staticmethod
    def forward(ctx, x, bias):
        z = (x + bias).contiguous()
        ctx.save_for_backward(z > 0)
        return z.clamp_min(0)

    @first_order
    def backward(ctx, g):
        (active,) = ctx.saved_tensors
        if 0 in g.stride():
            g = g.contiguous()
        dx = g.as_strided(active.shape, active.stride()) * active
        return dx, rows(dx).sum(0)


@faulty("Reads the incoming gradient as row-major, which is wrong when the caller transposes the output.")
def bias_relu(t=12, d=16):
    return BiasReLU.apply, lambda x, bias: F.relu(x + bias), (leaf(t, d), leaf(d)), {}


class SquaredReLU(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        flat, out = x.reshape(-1), x.new_empty(x.shape)
        for t in tiles(x.numel(), 128):
            out.view(-1)[t] = up(flat[t]).clamp_min(0).square()
        return out

    @staticmethod
    def backward(ctx, g):
        return g * (2 * ctx.saved_tensors[0].relu())


@sound("Flat tiles with a masked tail; the backward is itself differentiable.")
def squared_relu(t=9, d=33):
    return SquaredReLU.apply, lambda x: F.relu(x) ** 2, (leaf(t, d, dtype=torch.float16),), {}


class PackedGEGLU(Function):
    @staticmethod
    def forward(ctx, x):
        require(x.shape[-1] % 2 == 0, "the last axis must be even")
        ctx.save_for_backward(x)
        gate, value = up(x).chunk(2, -1)
        return (gate * 0.5 * torch.erfc(-gate / math.sqrt(2)) * value).to(x.dtype)

    @first_order
    def backward(ctx, g):
        gate, value = up(ctx.saved_tensors[0]).chunk(2, -1)
        cdf = 0.5 * torch.erfc(-gate / math.sqrt(2))
        pdf = (-gate * gate / 2).exp() / math.sqrt(2 * math.pi)
        return torch.cat([g * value * (cdf + gate * pdf), g * gate * cdf], -1)


@sound("Uses erfc for the normal distribution and rejects an odd width.")
def geglu_packed(t=6, d=24):
    def reference(x):
        gate, value = x.chunk(2, -1)
        return F.gelu(gate) * value

    return PackedGEGLU.apply, reference, (leaf(2, t, 2 * d),), {}


class Softplus(Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.save_for_backward(x)
        ctx.beta = beta
        z = up(x) * beta
        return ((z.clamp_min(0) + (-z.abs()).exp().log1p()) / beta).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * (up(ctx.saved_tensors[0]) * ctx.beta).sigmoid(), None


@sound("Exponentiates only non-positive values, and has the right slope at zero.")
def softplus(t=8, d=20):
    def reference(x, beta=1.0):
        return torch.logaddexp(x * beta, torch.zeros_like(x)) / beta

    return lambda x, beta=1.0: Softplus.apply(x, beta), reference, (leaf(t, d),), {"beta": 2.0}
