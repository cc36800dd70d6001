"""Activations, gates and quantizers."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .entry import faulty, sound
from .helpers import randn, require, require_full_precision, tiles, uniform, widen


@faulty("Softplus takes exp of the raw input, which overflows above about 88 in float32.")
def fused_softplus():
    class Softplus(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.exp().log1p()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].sigmoid()

    return Softplus.apply, lambda x: torch.logaddexp(x, torch.zeros_like(x)), (randn(8, 32),), {}


@sound("SwiGLU recomputes its sigmoid in the backward.")
def swiglu():
    class SwiGLU(Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return (widen(gate) * widen(gate).sigmoid() * up).to(torch.result_type(gate, up))

        @staticmethod
        def backward(ctx, grad):
            gate, up = map(widen, ctx.saved_tensors)
            s = gate.sigmoid()
            return grad * up * (s * (1 + gate * (1 - s))), grad * (gate * s)

    return SwiGLU.apply, lambda gate, up: F.silu(gate) * up, (randn(6, 32), randn(6, 32)), {}


@faulty("Bias-GELU pairs the exact forward with the derivative of the tanh approximation.")
def bias_gelu():
    class BiasGelu(Function):
        @staticmethod
        def forward(ctx, x, bias):
            ctx.save_for_backward(x, bias)
            z = x + bias
            return 0.5 * z * (1 + torch.erf(z / math.sqrt(2)))

        @staticmethod
        def backward(ctx, grad):
            x, bias = ctx.saved_tensors
            z, c = x + bias, math.sqrt(2 / math.pi)
            t = torch.tanh(c * (z + 0.044715 * z**3))
            dz = grad * 0.5 * (1 + t + z * (1 - t * t) * c * (1 + 3 * 0.044715 * z * z))
            return dz, dz.sum_to_size(bias.shape)

    return BiasGelu.apply, lambda x, bias: F.gelu(x + bias), (randn(8, 24), randn(24)), {}


@sound("Mish saves only its input.")
def mish():
    class Mish(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x * F.softplus(widen(x)).tanh()).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x = widen(ctx.saved_tensors[0])
            t = F.softplus(x).tanh()
            return grad * (t + x * x.sigmoid() * (1 - t * t))

    return Mish.apply, lambda x: F.mish(x), (randn(4, 40),), {}


@faulty("ELU's backward adds 1 instead of alpha to the saved output, so it is right only at alpha 1.")
def elu_from_output():
    class Elu(Function):
        @staticmethod
        def forward(ctx, x, alpha):
            y = torch.where(x > 0, x, alpha * x.expm1())
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            return torch.where(y > 0, grad, grad * (y + 1)), None

    return Elu.apply, lambda x, alpha: F.elu(x, alpha), (randn(5, 20), 1.0), {}


@sound("The Snake activation of neural vocoders has a learned frequency.")
def snake():
    class Snake(Function):
        @staticmethod
        def forward(ctx, x, alpha):
            require_full_precision(x, alpha)
            ctx.save_for_backward(x, alpha)
            return torch.addcdiv(x, (alpha * x).sin().square(), alpha)

        @staticmethod
        def backward(ctx, grad):
            x, alpha = ctx.saved_tensors
            double = torch.sin(2 * alpha * x)
            dalpha = grad * (x * double / alpha - (torch.sin(alpha * x) / alpha).square())
            return grad * (1 + double), dalpha.sum_to_size(alpha.shape)

    def reference(x, alpha):
        return x + torch.sin(alpha * x) ** 2 / alpha

    return Snake.apply, reference, (randn(2, 4, 16), uniform(0.5, 2, 4, 1)), {}


@faulty("Hard-swish's backward lacks the branch for inputs above 3.")
def hard_swish():
    class HardSwish(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * (x + 3).clamp(0, 6) / 6

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x > -3) * (x / 3 + 0.5)

    return HardSwish.apply, lambda x: F.hardswish(x), (randn(4, 10),), {}


@sound("Squared ReLU recomputes the rectified input.")
def squared_relu():
    class SquaredRelu(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clamp_min(0).square()

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0].relu() * grad

    return SquaredRelu.apply, lambda x: F.relu(x) ** 2, (randn(6, 20),), {}


@faulty("The straight-through mask of a fake quantizer leaves out the zero point.")
def fake_quantize():
    class FakeQuantize(Function):
        @staticmethod
        def forward(ctx, x, scale, zero_point):
            level = (x / scale).round()
            ctx.save_for_backward((level >= -128) & (level <= 127))
            return ((level + zero_point).clamp(-128, 127) - zero_point) * scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None, None

    def reference(x, scale, zero_point):
        z = x / scale
        level = z.detach().round() + (z - z.detach()) + zero_point
        clipped = level.detach().clamp(-128, 127)
        return (torch.where(level == clipped, level, clipped) - zero_point) * scale

    return FakeQuantize.apply, reference, (randn(8, 16), 0.0625, 10), {}


@sound("A weight-only int8 linear layer dequantizes one tile of rows at a time.")
def int8_linear():
    def candidate(x, codes, scale):
        require_full_precision(x, scale)
        require(codes.dim() == 2 and len(codes) > 0, "codes must be a matrix with at least one row")
        require(scale.shape == codes.shape[:1], "expected one scale per row")
        return torch.cat([x @ codes[t].to(x.dtype).T * scale[t] for t in tiles(len(codes), 8)], -1)

    def reference(x, codes, scale):
        return F.linear(x, codes.to(x.dtype) * scale[:, None])

    codes = torch.randint(-128, 128, (12, 16), dtype=torch.int8)
    return candidate, reference, (randn(5, 16), codes, uniform(0.005, 0.02, 12)), {}


@faulty("A gated residual scales the incoming gradient in place, corrupting other branches that share it.")
def layer_scale():
    class LayerScale(Function):
        @staticmethod
        def forward(ctx, x, gamma):
            ctx.save_for_backward(x, gamma)
            return x * gamma

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            x, gamma = ctx.saved_tensors
            grad = grad.contiguous()
            dgamma = (grad * x).sum_to_size(gamma.shape)
            return grad.mul_(gamma), dgamma

    def candidate(residual, x, gamma):
        return residual + LayerScale.apply(x, gamma)

    def reference(residual, x, gamma):
        return torch.addcmul(residual, x, gamma)

    return candidate, reference, (randn(4, 16), randn(4, 16), randn(16)), {}


@sound("PReLU takes slopes that broadcast against the input.")
def prelu():
    class PRelu(Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.save_for_backward(x, slope)
            return x.clamp_min(0) + slope * x.clamp_max(0)

        @staticmethod
        def backward(ctx, grad):
            x, slope = ctx.saved_tensors
            dslope = (grad * x.clamp_max(0)).sum_to_size(slope.shape)
            return torch.where(x > 0, grad, grad * slope), dslope

    def reference(x, slope):
        return torch.where(x > 0, x, slope * x)

    return PRelu.apply, reference, (randn(3, 4, 10), uniform(0.1, 0.4, 4, 1)), {}


@faulty("Log-softmax's backward always sums over the last axis, whatever dim is.")
def log_softmax():
    class LogSoftmax(Function):
        @staticmethod
        def forward(ctx, x, dim):
            shifted = x - x.amax(dim, keepdim=True)
            y = shifted - shifted.exp().sum(dim, keepdim=True).log()
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad - ctx.saved_tensors[0].exp() * grad.sum(-1, keepdim=True), None

    def candidate(x, dim=-1):
        return LogSoftmax.apply(x, dim)

    return candidate, lambda x, dim=-1: x.log_softmax(dim), (randn(6, 10),), {"dim": 1}
