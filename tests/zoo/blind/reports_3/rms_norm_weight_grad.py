import torch

from .common import leaf, widen

SOURCE = "https://github.com/unslothai/unsloth/issues/4533"
DESCRIPTION = "RMS norm's backward gives no gradient for the weight."


def normalize(x, eps):
    rstd = (widen(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd, rstd


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, train_weight):
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.train_weight = eps, train_weight
        return (normalize(x, eps)[0] * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        unit, rstd = normalize(x, ctx.eps)
        scaled = widen(grad) * weight
        dx = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
        return dx, (grad * unit).sum_to_size(weight.shape) if ctx.train_weight else None, None, None


def reference(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


def faulty(x, weight, eps=1e-6):
    return RMSNorm.apply(x, weight, eps, False)


def fixed(x, weight, eps=1e-6):
    return RMSNorm.apply(x, weight, eps, True)


def example():
    return (leaf(2, 8, 32), leaf(32)), {}


trigger = example
