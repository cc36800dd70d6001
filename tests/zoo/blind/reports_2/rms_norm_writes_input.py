"""RMS norm scales its float32 copy in place, and for a float32 input that copy is the input itself."""

import torch

from .common import widen

SOURCE = "https://github.com/GeeeekExplorer/nano-vllm/issues/170"
FIX = "The scaling is done out of place."


def reference(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def make(faulty):
    def rms_norm(x, weight, eps=1e-6):
        wide = x.float() if faulty else widen(x)
        scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
        if faulty:
            return wide.mul_(scale).to(x.dtype).mul_(weight)
        return (wide * scale * weight).to(x.dtype)

    return rms_norm


def example():
    return (torch.randn(8, 32), torch.randn(32)), {}


trigger = example
