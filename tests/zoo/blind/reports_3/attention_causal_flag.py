import torch.nn.functional as F

from .common import RecomputedAttention, band, qkv

SOURCE = "https://github.com/triton-lang/triton/issues/4541"
DESCRIPTION = "Attention's backward applies the causal mask even when the forward did not."


def reference(q, k, v, causal=True):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def faulty(q, k, v, causal=True):
    return RecomputedAttention.apply(q, k, v, band(q, k, right=0 if causal else None), band(q, k, right=0))


def fixed(q, k, v, causal=True):
    keep = band(q, k, right=0 if causal else None)
    return RecomputedAttention.apply(q, k, v, keep, keep)


def example():
    return qkv(), {}


def trigger():
    return qkv(), {"causal": False}
