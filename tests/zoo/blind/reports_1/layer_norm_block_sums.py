"""Layer norm's backward takes its two row sums over a whole block of rows."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/flagos-ai/FlagGems/pull/59"
FIX = "The backward sums each row separately."
BLOCK_ROWS = 4


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _standardise(rows, eps):
    centred = rows - rows.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + eps).rsqrt()
    return centred * scale, scale


def make(faulty):
    def row_sums(values):
        if faulty:
            return torch.cat([block.sum().expand(len(block), 1) for block in values.split(BLOCK_ROWS)])
        return values.sum(1, keepdim=True)

    class Standardise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, eps):
            ctx.save_for_backward(rows)
            ctx.eps = eps
            return _standardise(rows, eps)[0]

        @staticmethod
        def backward(ctx, grad):
            unit, scale = _standardise(*ctx.saved_tensors, ctx.eps)
            return scale * (grad - (row_sums(grad) + unit * row_sums(grad * unit)) / grad.shape[1]), None

    def layer_norm(x, weight, bias, eps=1e-5):
        unit = Standardise.apply(widen(x).reshape(-1, x.shape[-1]), eps)
        return (unit.reshape(x.shape) * weight + bias).to(x.dtype)

    return layer_norm


def example():
    return (leaf(8, 32), leaf(32), leaf(32)), {}


trigger = example
