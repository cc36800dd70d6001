"""A fused softmax numbers heads across the batch, so later batch items get the wrong ALiBi slopes."""

import torch

from .common import widen

SOURCE = "https://github.com/ggml-org/llama.cpp/issues/10683"
FIX = "Head numbers restart with each batch item."


def _slope(head, heads, max_bias):
    if max_bias <= 0:
        return 1.0
    power = 1 << (heads.bit_length() - 1)
    rank = head + 1 if head < power else head - power + 0.5
    return 2 ** (-max_bias * rank / power)


def reference(x, mask, scale=1.0, max_bias=0.0):
    heads = x.shape[1]
    slopes = x.new_tensor([_slope(head, heads, max_bias) for head in range(heads)])
    return (x * scale + slopes[:, None, None] * mask).softmax(-1)


def make(faulty):
    def biased_softmax(x, mask, scale=1.0, max_bias=0.0):
        batch, heads = x.shape[:2]
        scores = widen(x) * scale
        slopes = [
            _slope(plane if faulty else plane % heads, heads, max_bias) for plane in range(batch * heads)
        ]
        return (scores + scores.new_tensor(slopes).view(batch, heads, 1, 1) * mask).softmax(-1).to(x.dtype)

    return biased_softmax


def example():
    return (torch.randn(2, 4, 8, 8), torch.randn(8, 8)), {}


def trigger():
    return example()[0], {"max_bias": 8.0}
