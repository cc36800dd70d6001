"""Linear algebra, quantised layers and polynomials."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable

from .common import param, positive, twins


class LuSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix, rhs):
        lu, pivots = torch.linalg.lu_factor(matrix)
        out = torch.linalg.lu_solve(lu, pivots, rhs)
        ctx.save_for_backward(lu, pivots, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        lu, pivots, out = ctx.saved_tensors
        drhs = torch.linalg.lu_solve(lu, pivots, grad)
        return -drhs @ out.mT, drhs


def lu_solve(matrix, rhs):
    return LuSolve.apply(matrix, rhs)


def lu_solve_reference(matrix, rhs):
    return torch.linalg.solve(matrix, rhs)


def build_lu_solve():
    return (
        lu_solve,
        lu_solve_reference,
        ((torch.randn(5, 5) + 5 * torch.eye(5)).requires_grad_(), param(5, 2)),
        {},
    )


class GramLogdet(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.tall = x.shape[-2] > x.shape[-1]
        flat = (x.mT if ctx.tall else x).double()
        gram = flat @ flat.mT
        gram.diagonal(0, -2, -1).add_(1)
        factor = torch.linalg.cholesky(gram)
        ctx.save_for_backward(flat, factor)
        return (2 * factor.diagonal(0, -2, -1).log().sum(-1)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dx = 2 * grad[..., None, None] * torch.cholesky_solve(*ctx.saved_tensors)
        return dx.mT if ctx.tall else dx


def gram_logdet(x):
    return GramLogdet.apply(x)


def gram_logdet_reference(x):
    return torch.logdet(torch.eye(x.shape[-2], device=x.device) + x.double() @ x.double().mT).to(x.dtype)


def build_gram_logdet():
    return gram_logdet, gram_logdet_reference, (param(2, 6, 4),), {}


class Bf16BiasAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dbias = grad.new_zeros(grad.shape[-1])
        for row in grad.reshape(-1, grad.shape[-1]):
            dbias += row
        return grad, dbias


def bf16_bias_add(x, bias):
    return Bf16BiasAdd.apply(x, bias)


def bf16_bias_add_reference(x, bias):
    return x + bias


def build_bf16_bias_add():
    return (
        bf16_bias_add,
        bf16_bias_add_reference,
        (param(4, 16, dtype=torch.bfloat16), param(16, dtype=torch.bfloat16)),
        {},
    )


class WhittakerSmoother(torch.autograd.Function):
    @staticmethod
    def sweep(y, penalty):
        values, ratios, last = list(y.double().unbind(-1)), [], y.shape[-1] - 1
        for i in range(last + 1):
            pivot = 1 + penalty * ((i > 0) + (i < last))
            if i:
                pivot -= penalty * ratios[-1]
                values[i] = values[i] + penalty * values[i - 1]
            values[i] = values[i] / pivot
            ratios.append(penalty / pivot)
        for i in reversed(range(last)):
            values[i] = values[i] + ratios[i] * values[i + 1]
        return torch.stack(values, -1).to(y.dtype)

    @staticmethod
    def forward(ctx, y, penalty):
        if penalty < 0:
            raise ValueError("the penalty must not be negative")
        ctx.penalty = penalty
        return WhittakerSmoother.sweep(y, penalty)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return WhittakerSmoother.sweep(grad, ctx.penalty), None


def whittaker_smoother(y, penalty=2.0):
    return WhittakerSmoother.apply(y, penalty)


def whittaker_smoother_reference(y, penalty=2.0):
    eye = torch.eye(y.shape[-1], dtype=torch.float64, device=y.device)
    difference = eye.diff(dim=0)
    return (y.double() @ torch.linalg.inv(eye + penalty * difference.T @ difference)).to(y.dtype)


def build_whittaker_smoother():
    return whittaker_smoother, whittaker_smoother_reference, (param(3, 9),), {}


class FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, zero_point, bits):
        levels, top = torch.round(x / scale), 2**bits - 1
        ctx.save_for_backward((levels >= 0) & (levels <= top))
        return ((levels + zero_point).clamp(0, top) - zero_point) * scale

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None, None, None


def fake_quantize(x, scale, zero_point, bits=4):
    return FakeQuantize.apply(x, scale, zero_point, bits)


def fake_quantize_reference(x, scale, zero_point, bits=4):
    levels = torch.round(x.detach() / scale) + zero_point
    clipped = levels.clamp(0, 2**bits - 1)
    return (clipped - zero_point) * scale + (x - x.detach()) * (levels == clipped)


def build_fake_quantize():
    return fake_quantize, fake_quantize_reference, (param(4, 8), 0.25, 8), {}


class Int4Linear(torch.autograd.Function):
    @staticmethod
    def nibbles(packed, dtype):
        return (packed & 15).to(dtype) - 8, (packed >> 4).to(dtype) - 8

    @staticmethod
    def forward(ctx, x, packed, scales):
        low, high = Int4Linear.nibbles(packed, x.dtype)
        raw = x[..., 0::2] @ low.T + x[..., 1::2] @ high.T
        ctx.save_for_backward(packed, scales, raw)
        return raw * scales

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        packed, scales, raw = ctx.saved_tensors
        halves = [(grad * scales) @ part for part in Int4Linear.nibbles(packed, grad.dtype)]
        return torch.stack(halves, -1).flatten(-2), None, grad * raw


def int4_linear(x, packed, scales):
    return Int4Linear.apply(x, packed, scales)


def int4_linear_reference(x, packed, scales):
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1)
    return x @ ((codes.to(x.dtype) - 8) * scales[:, None]).T


def build_int4_linear():
    return (
        int4_linear,
        int4_linear_reference,
        (param(3, 12), torch.randint(256, (5, 6), dtype=torch.uint8), positive(5)),
        {},
    )


class CosineHead(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, width))

    def forward(self, x):
        return F.normalize(x, dim=-1) @ F.normalize(self.weight, dim=-1).T


class CachedCosineHead(CosineHead):
    def __init__(self, width, classes):
        super().__init__(width, classes)
        self.register_buffer("unit", None, persistent=False)

    def forward(self, x):
        if self.training or torch.is_grad_enabled():
            return super().forward(x)
        if self.unit is None:
            self.unit = F.normalize(self.weight, dim=-1)
        return F.linear(F.normalize(x, dim=-1), self.unit)


def build_cosine_head():
    return *twins(CachedCosineHead(8, 5), CosineHead(8, 5)), (param(4, 8),), {}


class LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, down, up, scale):
        ctx.save_for_backward(x, weight, down, up)
        ctx.scale = scale
        return x @ weight.T + (x @ down.T * scale) @ up.T

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, down, up = ctx.saved_tensors
        rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        narrow, needs = grad @ up * ctx.scale, ctx.needs_input_grad
        dx = (grad @ weight + narrow @ down).reshape(x.shape) if needs[0] else None
        dweight = grad.T @ rows if needs[1] else None
        ddown = narrow.T @ rows if needs[2] else None
        dup = grad.T @ (rows @ down.T * ctx.scale) if needs[3] else None
        return dx, dweight, ddown, dup, None


def lora_linear(x, weight, down, up, scale=2.0):
    return LoraLinear.apply(x, weight, down, up, scale)


def lora_linear_reference(x, weight, down, up, scale=2.0):
    return x @ (weight + scale * up @ down).T


def build_lora_linear():
    return (
        lora_linear,
        lora_linear_reference,
        (param(2, 3, 8), torch.randn(6, 8), param(2, 8), param(6, 2)),
        {},
    )


class ChebyshevSeries(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, coefficients):
        if coefficients.ndim != 1:
            raise ValueError("the coefficients must be a vector")
        ctx.save_for_backward(x, coefficients)
        b1 = b2 = torch.zeros_like(x)
        for c in coefficients[1:].flip(0):
            b1, b2 = c + 2 * x * b1 - b2, b1
        return coefficients[0] + x * b1 - b2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, coefficients = ctx.saved_tensors
        t, t_next, u, u_next = torch.ones_like(x), x, torch.zeros_like(x), torch.ones_like(x)
        slope, dcoefficients = 0.0, []
        for degree, c in enumerate(coefficients):
            dcoefficients.append((grad * t).sum())
            slope = slope + degree * c * u
            t, t_next, u, u_next = t_next, 2 * x * t_next - t, u_next, 2 * x * u_next - u
        return grad * slope, torch.stack(dcoefficients)


def chebyshev_series(x, coefficients):
    return ChebyshevSeries.apply(x, coefficients)


def chebyshev_series_reference(x, coefficients):
    basis = [torch.ones_like(x), x]
    while len(basis) < len(coefficients):
        basis.append(2 * x * basis[-1] - basis[-2])
    return sum(c * term for c, term in zip(coefficients, basis, strict=False))


def build_chebyshev_series():
    return (
        chebyshev_series,
        chebyshev_series_reference,
        ((torch.rand(3, 5) * 2 - 1).requires_grad_(), param(6)),
        {},
    )
