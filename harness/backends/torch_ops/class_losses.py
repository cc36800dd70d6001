"""`linear_cross_entropy` for the versions of PyTorch that lack it."""

from typing import Any

import torch
from torch.nn import functional


def linear_cross_entropy(
    x: torch.Tensor,
    linear_weight: torch.Tensor,
    target: torch.Tensor,
    *,
    linear_bias: torch.Tensor | None = None,
    ignore_index: int | None = None,
    **options: Any,
) -> torch.Tensor:
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = functional.linear(x, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return functional.cross_entropy(logits, target, ignore_index=ignored, **options)


OPS = {"linear_cross_entropy": getattr(functional, "linear_cross_entropy", linear_cross_entropy)}
