"""Losses, norms and feed-forward blocks for training language models."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .common import (
    half,
    ints,
    param,
    rows,
    tiles,
    wide,
)


class LinearCrossEntropy(Function):
    """Mean cross entropy of x @ weight.T without holding all the logits."""

    @staticmethod
    def forward(ctx, x, weight, target, ignore_index):
        loss, dx, dw = x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(weight)
        for part in tiles(len(x), 128):
            keep = target[part] != ignore_index
            label = (target[part] * keep)[:, None]
            share = keep.to(x.dtype) / keep.sum().clamp_min(1) * (len(keep) / len(x))
            logp = (x[part] @ weight.T).log_softmax(-1)
            loss -= (logp.gather(1, label)[:, 0] * share).sum()
            dz = (logp.exp() - F.one_hot(label[:, 0], len(weight))) * share[:, None]
            dx[part] = dz @ weight
            dw += dz.T @ x[part]
        ctx.save_for_backward(dx, dw)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dx, dw = ctx.saved_tensors
        return grad * dx, grad * dw, None, None


def linear_cross_entropy(x, weight, target, ignore_index=-100):
    return LinearCrossEntropy.apply(x, weight, target, ignore_index)


def linear_cross_entropy_reference(x, weight, target, ignore_index=-100):
    return F.cross_entropy(x @ weight.T, target, ignore_index=ignore_index)


def build_linear_cross_entropy():
    args = (param(6, 8), param(11, 8), torch.tensor([-100, 3, 0, 7, 10, 2]))
    return linear_cross_entropy, linear_cross_entropy_reference, args, {}


class AddLayerNorm(Function):
    """Layer norm of x + residual, with float32 statistics."""

    @staticmethod
    def forward(ctx, x, residual, weight, bias, eps):
        h = wide(x) + wide(residual)
        var, mean = torch.var_mean(h, -1, correction=0, keepdim=True)
        rstd = (var + eps).rsqrt()
        ctx.save_for_backward(x, residual, weight, mean, rstd)
        return ((h - mean) * rstd * weight + bias).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, residual, weight, mean, rstd = ctx.saved_tensors
        grad = wide(grad)
        unit = (wide(x) + wide(residual) - mean) * rstd
        g = grad * weight
        dh = rstd * (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True))
        return dh, dh.clone(), rows(grad * unit).sum(0), rows(grad).sum(0), None


def add_layer_norm(x, residual, weight, bias, eps=1e-5):
    return AddLayerNorm.apply(x, residual, weight, bias, eps)


def add_layer_norm_reference(x, residual, weight, bias, eps=1e-5):
    h = wide(x) + wide(residual)
    return F.layer_norm(h, h.shape[-1:], wide(weight), wide(bias), eps).to(x.dtype)


def build_add_layer_norm():
    return add_layer_norm, add_layer_norm_reference, (half(2, 5, 16), half(2, 5, 16), half(16), half(16)), {}


class RmsNorm(Function):
    """RMS norm with a two-stage reduction for the weight gradient."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return x * rstd * weight

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        unit, g = x * rstd, grad * weight
        terms = rows(grad * unit)
        programs = min(len(terms), 64)
        step = len(terms) // programs
        partial = torch.stack([terms[i * step : (i + 1) * step].sum(0) for i in range(programs)])
        return rstd * (g - unit * (g * unit).mean(-1, keepdim=True)), partial.sum(0), None


def rms_norm(x, weight, eps=1e-6):
    return RmsNorm.apply(x, weight, eps)


def rms_norm_reference(x, weight, eps=1e-6):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def build_rms_norm():
    return rms_norm, rms_norm_reference, (param(2, 8, 16), param(16)), {}


class DistillationLoss(Function):
    """Per-token KL(teacher || student) for [tokens, vocab] logits, times the squared temperature."""

    @staticmethod
    def forward(ctx, student, teacher, temperature):
        student, teacher = torch.broadcast_tensors(student, teacher)
        tokens, _ = student.shape
        kl = student.new_empty(tokens)
        for part in tiles(tokens, 16):
            logq, logp = ((z[part] / temperature).log_softmax(-1) for z in (student, teacher))
            kl[part] = (logp.exp() * (logp - logq)).sum(-1)
        ctx.save_for_backward(student, teacher, kl)
        ctx.temperature = temperature
        return kl * temperature**2

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        student, teacher, kl = ctx.saved_tensors
        ds, dt = student.new_empty(student.shape), teacher.new_empty(teacher.shape)
        for part in tiles(len(kl), 16):
            logq, logp = ((z[part] / ctx.temperature).log_softmax(-1) for z in (student, teacher))
            g = grad[part, None] * ctx.temperature
            ds[part] = g * (logq.exp() - logp.exp())
            dt[part] = g * logp.exp() * (logp - logq - kl[part, None])
        return ds, dt, None


def distillation_loss(student, teacher, temperature=2.0):
    return DistillationLoss.apply(student, teacher, temperature)


def distillation_loss_reference(student, teacher, temperature=2.0):
    logq, logp = (student / temperature).log_softmax(-1), (teacher / temperature).log_softmax(-1)
    return F.kl_div(logq, logp, reduction="none", log_target=True).sum(-1) * temperature**2


def build_distillation_loss():
    return distillation_loss, distillation_loss_reference, (param(6, 12), param(6, 12)), {}


class ZLossCrossEntropy(Function):
    """Per-token cross entropy plus a penalty on the log partition function; -100 is ignored."""

    @staticmethod
    def forward(ctx, logits, target, z_loss):
        keep = target != -100
        label, lse = target * keep, logits.logsumexp(-1)
        ctx.save_for_backward(logits, label, keep, lse)
        ctx.z_loss = z_loss
        return (lse - logits.gather(1, label[:, None])[:, 0] + z_loss * lse**2) * keep

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        logits, label, keep, lse = ctx.saved_tensors
        p = (logits - lse[:, None]).exp()
        dz = (p - F.one_hot(label, p.shape[1])) * keep[:, None]
        return grad[:, None] * (dz + 2 * ctx.z_loss * lse[:, None] * p), None, None


def z_loss_cross_entropy(logits, target, z_loss=0.0):
    return ZLossCrossEntropy.apply(logits, target, z_loss)


def z_loss_cross_entropy_reference(logits, target, z_loss=0.0):
    penalty = z_loss * logits.logsumexp(-1) ** 2 * (target != -100)
    return F.cross_entropy(logits, target, reduction="none") + penalty


def build_z_loss_cross_entropy():
    return z_loss_cross_entropy, z_loss_cross_entropy_reference, (param(8, 13), ints(13, 8)), {"z_loss": 0.01}


class Geglu(Function):
    """Tanh-approximate GELU of gate, times up."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        c = math.sqrt(8 / math.pi)
        z = c * (gate + 0.044715 * gate**3)
        s = z.sigmoid()
        slope = s + gate * s * (-z).sigmoid() * c * (1 + 3 * 0.044715 * gate**2)
        return grad * up * slope, grad * gate * s


def geglu(gate, up):
    return Geglu.apply(gate, up)


def geglu_reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def build_geglu():
    return geglu, geglu_reference, (param(3, 5, 8), param(3, 5, 8)), {}


class Swiglu(Function):
    """SiLU of gate, times up, with the local derivatives prepared in the forward."""

    @staticmethod
    def forward(ctx, gate, up):
        gate, up = torch.broadcast_tensors(gate, up)
        s = gate.sigmoid()
        ctx.factors = torch.stack([up * s * (1 + gate * (1 - s)), gate * s])
        return gate * s * up

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        dgate, dup = ctx.factors.mul_(grad)
        return dgate.clone(), dup.clone()


def swiglu(gate, up):
    return Swiglu.apply(gate, up)


def swiglu_reference(gate, up):
    return F.silu(gate) * up


def build_swiglu():
    return swiglu, swiglu_reference, (param(4, 16), param(4, 16)), {}


def quarter_turn(x, interleaved):
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotate(x, angle, interleaved=False):
    angle = angle.repeat_interleave(2, -1) if interleaved else torch.cat([angle, angle], -1)
    return x * angle.cos() + quarter_turn(x, interleaved) * angle.sin()


def rotary_angles(x, base):
    length, dim = x.shape[-2:]
    rate = base ** (-torch.arange(0, dim, 2).to(x) / dim)
    return torch.arange(length).to(x)[:, None] * rate


class RotaryEmbedding(Function):
    """Rotate the feature pairs of [..., length, dim] by their position."""

    @staticmethod
    def forward(ctx, x, base, interleaved):
        ctx.angle = rotary_angles(x, base)
        return rotate(x, ctx.angle, interleaved)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return rotate(grad, -ctx.angle), None, None


def rotary_embedding(x, base=10000.0, interleaved=False):
    return RotaryEmbedding.apply(x, base, interleaved)


def rotary_embedding_reference(x, base=10000.0, interleaved=False):
    return rotate(x, rotary_angles(x, base), interleaved)


def build_rotary_embedding():
    return rotary_embedding, rotary_embedding_reference, (param(2, 3, 6, 8),), {}


class TokenLogprobEntropy(Function):
    """The log-probability of each sampled token and the entropy of its distribution."""

    @staticmethod
    def forward(ctx, logits, token, temperature):
        if token.shape != logits.shape[:-1]:
            raise ValueError("expected one token for each row of logits")
        logp = (logits / temperature).log_softmax(-1)
        entropy = -(logp.exp() * logp).sum(-1)
        ctx.save_for_backward(logits, token, entropy)
        ctx.temperature = temperature
        return logp.gather(-1, token[..., None])[..., 0], entropy

    @staticmethod
    @once_differentiable
    def backward(ctx, dlogp, dentropy):
        logits, token, entropy = ctx.saved_tensors
        logp = (logits / ctx.temperature).log_softmax(-1)
        dz = -logp.exp() * (dlogp[..., None] + dentropy[..., None] * (logp + entropy[..., None]))
        return dz.scatter_add_(-1, token[..., None], dlogp[..., None]) / ctx.temperature, None, None


def token_logprob_entropy(logits, token, temperature=1.0):
    return TokenLogprobEntropy.apply(logits, token, temperature)


def token_logprob_entropy_reference(logits, token, temperature=1.0):
    logp = (logits / temperature).log_softmax(-1)
    return logp.gather(-1, token[..., None])[..., 0], -(logp.exp() * logp).sum(-1)


def build_token_logprob_entropy():
    return token_logprob_entropy, token_logprob_entropy_reference, (param(2, 5, 11), ints(11, 2, 5)), {}
