import torch
import torch.nn.functional as F

from .common import attend, band, qkv

SOURCE = "https://github.com/NVIDIA/TransformerEngine/issues/3528"
DESCRIPTION = "The -1 that marks an open side of the window is taken as a distance, which empties the mask."


def reference(q, k, v, left=-1, right=0):
    lag = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    keep = ((lag <= left) | (left < 0)) & ((-lag <= right) | (right < 0))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=keep)


def faulty(q, k, v, left=-1, right=0):
    if left < 0 and right < 0:
        left = right = None
    return attend(q, k, v, band(q, k, left, right))


def fixed(q, k, v, left=-1, right=0):
    return attend(q, k, v, band(q, k, None if left < 0 else left, None if right < 0 else right))


def example():
    return qkv(), {}


def trigger():
    return qkv(), {"left": -1, "right": 0}
