"""Activations, gated units and softmax."""

import math

import torch
import torch.nn.functional as F

from .common import Kernel, faulty, leaf, require, rows, rowsum, sound, up

C = math.sqrt(2 / math.pi)


def plain_swiglu(a, b):
    return F.silu(a) * b


def plain_bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


class SwiGLU(Kernel):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return (a * up(a).sigmoid() * b).to(a.dtype)

    def backward(ctx, g):
        a, b = map(up, ctx.saved_tensors)
        s = a.sigmoid()
        return g * b * s * (1 + a * (1 - s)), g * a * s


@sound("Recomputes the sigmoid in the backward, in float32.")
def fused_swiglu(n=12, d=48):
    return SwiGLU.apply, plain_swiglu, tuple(leaf(n, d, dtype=torch.bfloat16) for _ in range(2)), {}


class FlatSwiGLU(SwiGLU):
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        x, y = (up(t.as_strided((t.numel(),), (1,))) for t in (a, b))
        return (x * x.sigmoid() * y).reshape(a.shape).to(a.dtype, copy=True)


@faulty("Reads its inputs as flat memory, which is wrong for the two halves of one projection.")
def elementwise_swiglu(n=8, d=32):
    return FlatSwiGLU.apply, plain_swiglu, (leaf(n, d), leaf(n, d)), {}


class BiasGELU(Kernel):
    def forward(ctx, x, bias):
        z = up(x) + bias
        t = torch.tanh(C * z * (1 + 0.044715 * z * z))
        ctx.save_for_backward(z, t)
        return (0.5 * z * (1 + t)).to(x.dtype)

    def backward(ctx, g):
        z, t = ctx.saved_tensors
        dz = g * 0.5 * (1 + t + z * (1 - t * t) * C * (1 + 3 * 0.044715 * z * z))
        return dz, rows(dz).sum(0)


@sound("Fuses the bias into the tanh GELU, with the cubic in Horner form.")
def bias_gelu(n=9, d=40):
    return BiasGELU.apply, plain_bias_gelu, (leaf(2, n, d), leaf(d)), {}


class ExpGELU(BiasGELU):
    def forward(ctx, x, bias):
        z = up(x) + bias
        e = torch.exp(2 * C * z * (1 + 0.044715 * z * z))
        t = (e - 1) / (e + 1)
        ctx.save_for_backward(z, t)
        return (0.5 * z * (1 + t)).to(x.dtype)


@faulty("Builds tanh from exp(2u), which gives inf / inf for inputs above about 10.")
def fast_gelu(n=8, d=32):
    return ExpGELU.apply, plain_bias_gelu, (leaf(n, d), leaf(d, scale=0.1)), {}


class Mish(Kernel):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        e = up(x).clamp_max(20).exp()
        n = e * (e + 2)
        return (x * (n / (n + 2))).to(x.dtype)

    def backward(ctx, g):
        x = up(ctx.saved_tensors[0])
        e = x.clamp_max(20).exp()
        n = e * (e + 2)
        slope = 4 * (e / (n + 2)) * ((e + 1) / (n + 2))
        return g * (n / (n + 2) + x * slope.where(x < 20, 0))


@sound("Writes tanh(softplus(x)) with one exponential, clamped where the result has reached 1.")
def single_exp_mish(n=16, d=24):
    return Mish.apply, lambda x: F.mish(x), (leaf(n, d, scale=2),), {}


class Softmax(Kernel):
    def forward(ctx, x, dim):
        z = up(x)
        e = torch.exp2((z - z.amax(dim, keepdim=True)) * math.log2(math.e))
        p = e * e.sum(dim, keepdim=True).reciprocal()
        ctx.save_for_backward(p)
        ctx.dim = dim
        return p.to(x.dtype, copy=True)

    def backward(ctx, g):
        (p,) = ctx.saved_tensors
        return p * (g - (g * p).sum(ctx.dim, keepdim=True)), None


@sound("Uses exp2 and a reciprocal in float32, and refuses rows that do not fit one block.")
def exp2_softmax(n=10, d=50):
    def fn(x, dim=-1):
        require(x.shape[dim] <= 2048, "the row does not fit one block")
        return Softmax.apply(x, dim)

    return fn, lambda x, dim=-1: x.softmax(dim), (leaf(n, d, dtype=torch.float16),), {}


class BlockLogSoftmax(Kernel):
    def forward(ctx, x):
        y = up(x).log_softmax(-1).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        block = min(1 << (y.shape[-1] - 1).bit_length(), 1024)
        return g - up(y).exp() * rowsum(up(g)[..., :block])


@faulty("The backward sums one block of at most 1024 columns, with no loop over longer rows.")
def block_log_softmax(n=6, d=100):
    return BlockLogSoftmax.apply, lambda x: x.log_softmax(-1), (leaf(n, d),), {}


class SquaredReLU(Kernel):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu().square()

    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        g = g.contiguous()
        g.data.mul_(2 * x.relu())
        return g


@faulty("Scales the incoming gradient in place, which corrupts a residual branch that shares it.")
def squared_relu(n=8, d=32):
    return SquaredReLU.apply, lambda x: F.relu(x) ** 2, (leaf(n, d),), {}


class ELU(Kernel):
    def forward(ctx, x, alpha):
        y = torch.where(x > 0, x, alpha * x.clamp_max(0).expm1())
        ctx.save_for_backward(y)
        ctx.alpha = alpha
        return y

    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        return torch.where(y > 0, g, g * ctx.alpha * (y + 1)), None


@faulty("The slope below zero is alpha * (y + 1) and should be y + alpha; they agree at alpha = 1.")
def output_saving_elu(n=8, d=32):
    def fn(x, alpha=1.0):
        return ELU.apply(x, alpha)

    return fn, lambda x, alpha=1.0: F.elu(x, alpha), (leaf(n, d),), {"alpha": 1.0}
