"""Activations and gates."""

import math

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from .common import param, positive, wide


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        x = x + bias
        gate = torch.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x))
        ctx.save_for_backward(x, gate)
        return 0.5 * x * (1 + gate)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        inner = 0.7978845608028654 * (1 + 0.044715 * x * x)
        dx = 0.5 * grad * (1 + gate + x * (1 - gate * gate) * inner)
        return dx, dx.clone()


def bias_gelu(x, bias):
    return BiasGelu.apply(x, bias)


def bias_gelu_reference(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def build_bias_gelu():
    return bias_gelu, bias_gelu_reference, (param(4, 12), param(12)), {}


class Sparsemax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x - x.amax(-1, keepdim=True)
        ordered = x.sort(-1, descending=True).values
        ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
        excess = ordered.cumsum(-1) - 1
        size = (ordered * ranks > excess).sum(-1, keepdim=True)
        out = (x - excess.gather(-1, size - 1) / size).relu()
        ctx.save_for_backward(out > 0)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (support,) = ctx.saved_tensors
        return support * (grad - (grad * support).sum(-1, keepdim=True) / support.sum(-1, keepdim=True))


def sparsemax(x):
    return Sparsemax.apply(x)


def sparsemax_reference(x):
    x = x - x.detach().amax(-1, keepdim=True)
    support = torch.ones_like(x, dtype=torch.bool)
    for _ in range(x.shape[-1]):
        threshold = (torch.where(support, x, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
        support = support & (x > threshold)
    return torch.where(support, x - threshold, 0)


def build_sparsemax():
    return sparsemax, sparsemax_reference, (param(4, 7, scale=0.5),), {}


class Prelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        out = torch.where(x > 0, x, x * slope)
        ctx.save_for_backward(x, slope, out > 0)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, slope, active = ctx.saved_tensors
        return torch.where(active, grad, grad * slope), torch.where(active, 0, grad * x)


def prelu(x, slope):
    return Prelu.apply(x, slope)


def prelu_reference(x, slope):
    return torch.where(x > 0, x, x * slope)


def build_prelu():
    return prelu, prelu_reference, (param(5, 6), torch.full((6,), 0.25, requires_grad=True)), {}


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x, alpha)
        alpha = alpha[:, None]
        return torch.addcdiv(x, torch.sin(alpha * x).square(), alpha + 1e-9)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, alpha = ctx.saved_tensors
        inverse, phase = 1 / (alpha[:, None] + 1e-9), alpha[:, None] * x
        wave = torch.sin(2 * phase) * inverse
        dalpha = grad * (x * wave - (phase.sin() * inverse).square())
        return grad * (1 + alpha[:, None] * wave), dalpha.sum(-1)


def snake(x, alpha):
    return Snake.apply(x, alpha)


def snake_reference(x, alpha):
    return x + torch.sin(alpha[:, None] * x) ** 2 / (alpha[:, None] + 1e-9)


def build_snake():
    return snake, snake_reference, (param(2, 4, 9), positive(4)), {}


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        grad, sigmoid = grad.contiguous(), gate.sigmoid()
        dgate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
        return dgate, grad.mul_(gate * sigmoid)


def swiglu(gate, up):
    return Swiglu.apply(gate, up)


def swiglu_reference(gate, up):
    return gate * gate.sigmoid() * up


def build_swiglu():
    return swiglu, swiglu_reference, (param(4, 10), param(4, 10)), {}


class PackedGeglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.shape[-1] % 2:
            raise ValueError("the last dimension must be even")
        ctx.save_for_backward(x)
        value, gate = wide(x).chunk(2, -1)
        return (value * gate * 0.5 * torch.erfc(-gate / math.sqrt(2))).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        value, gate = wide(ctx.saved_tensors[0]).chunk(2, -1)
        cdf = 0.5 * torch.erfc(-gate / math.sqrt(2))
        pdf = torch.exp(-gate.square() / 2) / math.sqrt(2 * math.pi)
        return torch.cat([grad * gate.mul(cdf), grad * value * (cdf + gate * pdf)], -1)


def packed_geglu(x):
    return PackedGeglu.apply(x)


def packed_geglu_reference(x):
    value, gate = wide(x).chunk(2, -1)
    return (value * F.gelu(gate)).to(x.dtype)


def build_packed_geglu():
    return packed_geglu, packed_geglu_reference, (param(4, 16, dtype=torch.float16),), {}


class TemperedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, temperature, dim):
        x = x / temperature
        out = (x - x.amax(dim, keepdim=True)).exp_()
        out /= out.sum(dim, keepdim=True)
        ctx.save_for_backward(out)
        ctx.temperature = temperature
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        return out * (grad - (grad * out).sum(-1, keepdim=True)) / ctx.temperature, None, None


def tempered_softmax(x, temperature=1.0, dim=-1):
    return TemperedSoftmax.apply(x, temperature, dim)


def tempered_softmax_reference(x, temperature=1.0, dim=-1):
    return torch.softmax(x / temperature, dim)


def build_tempered_softmax():
    return tempered_softmax, tempered_softmax_reference, (param(3, 4, 6),), {"temperature": 0.7, "dim": -1}


class Log1Mexp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.where(x < math.log(2), (-torch.expm1(-x)).log(), torch.log1p(-torch.exp(-x)))

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad / torch.expm1(ctx.saved_tensors[0])


def log1mexp(x):
    return Log1Mexp.apply(x)


def log1mexp_reference(x):
    return torch.log(-torch.expm1(-x.double())).to(x.dtype)


def build_log1mexp():
    return log1mexp, log1mexp_reference, (positive(4, 6),), {}
