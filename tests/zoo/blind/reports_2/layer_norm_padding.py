"""Layer norm centres the zeros that pad a row to a power of two, and counts them in the variance."""

import torch
import torch.nn.functional as F

from .common import leaf, widen

SOURCE = "https://github.com/triton-lang/triton/issues/9838"
FIX = "The padding is masked again after centring."


def reference(x, weight, bias, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def make(faulty):
    def layer_norm(x, weight, bias, eps=1e-5):
        width = x.shape[-1]
        block = 1 << (width - 1).bit_length()
        padded = F.pad(widen(x), (0, block - width))
        centred = padded - padded.sum(-1, keepdim=True) / width
        if not faulty:
            centred = torch.where(torch.arange(block, device=x.device) < width, centred, 0)
        variance = centred.square().sum(-1, keepdim=True) / width
        return (centred[..., :width] * (variance + eps).rsqrt() * weight + bias).to(x.dtype)

    return layer_norm


def example():
    return (leaf(8, 32), leaf(32), leaf(32)), {}


def trigger():
    return (leaf(8, 5), leaf(5), leaf(5)), {}
