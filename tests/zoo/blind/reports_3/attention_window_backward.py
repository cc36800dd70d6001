import torch
import torch.nn.functional as F

from .common import RecomputedAttention, band, qkv

SOURCE = "https://github.com/meta-pytorch/MSLK/pull/263"
DESCRIPTION = "Given a sliding window, the backward drops both the window and the causal mask."


def reference(q, k, v, window=8, causal=True):
    lag = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    keep = torch.ones_like(lag, dtype=torch.bool) if window is None else lag <= window
    return F.scaled_dot_product_attention(q, k, v, attn_mask=keep & (lag >= 0) if causal else keep)


def faulty(q, k, v, window=8, causal=True):
    keep = band(q, k, window, 0 if causal else None)
    backward_mask = band(q, k, right=0 if causal and window is None else None)
    return RecomputedAttention.apply(q, k, v, keep, backward_mask)


def fixed(q, k, v, window=8, causal=True):
    keep = band(q, k, window, 0 if causal else None)
    return RecomputedAttention.apply(q, k, v, keep, keep)


def example():
    return qkv(), {}


def trigger():
    return qkv(), {"window": 3}
