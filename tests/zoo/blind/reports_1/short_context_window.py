"""Causal attention loses its whole mask when the sliding window covers the sequence."""

import math

import torch

from .common import leaf, widen

SOURCE = "https://github.com/tlc-pack/libflash_attn/pull/11"
FIX = "Causality is kept when a window that covers the sequence is dropped."


def reference(q, k, v, window=None):
    allowed = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
    if window is not None:
        allowed = allowed.triu(1 - window)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(~allowed, -math.inf).softmax(-1) @ v


def make(faulty):
    def causal_self_attention(q, k, v, window=None):
        length = q.shape[-2]
        causal = window is None
        if window is not None and window >= length:
            window = None
        if not faulty:
            causal = window is None
        position = torch.arange(length, device=q.device)
        age = position[:, None] - torch.arange(k.shape[-2], device=q.device)
        scores = widen(q) @ widen(k).mT / math.sqrt(q.shape[-1])
        if causal:
            scores = scores.masked_fill(age < 0, -math.inf)
        elif window is not None:
            scores = scores.masked_fill((age < 0) | (age >= window), -math.inf)
        return (scores.softmax(-1) @ widen(v)).to(q.dtype)

    return causal_self_attention


def example():
    return (leaf(2, 2, 16, 8), leaf(2, 2, 16, 8), leaf(2, 2, 16, 8)), {}


def trigger():
    return example()[0], {"window": 32}
