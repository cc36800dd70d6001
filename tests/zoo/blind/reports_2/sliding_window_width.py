"""A window's size is passed on as an inclusive reach, so each query sees one key too many."""

import math

import torch

from .common import leaf, widen

SOURCE = "https://github.com/huggingface/transformers/issues/39408"
FIX = "The reach to the left is the window's size less one."


def reference(q, k, v, window):
    allowed = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril().triu(1 - window)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(~allowed, -math.inf).softmax(-1) @ v


def make(faulty):
    def sliding_window_attention(q, k, v, window):
        reach = window if faulty else window - 1
        rows = torch.arange(q.shape[-2], device=q.device)[:, None]
        columns = torch.arange(k.shape[-2], device=q.device)
        scores = widen(q) @ widen(k).mT / math.sqrt(q.shape[-1])
        scores = scores.masked_fill((columns > rows) | (columns < rows - reach), -math.inf)
        return (scores.softmax(-1) @ widen(v)).to(q.dtype)

    return sliding_window_attention


def example():
    return (leaf(2, 2, 16, 8), leaf(2, 2, 16, 8), leaf(2, 2, 16, 8), 4), {}


trigger = example
