"""A norm with its residual, and batch norm as exported and compiled graphs call it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, *, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return functional.rms_norm(total, x.shape[-1:], weight, eps), total


def batch_norm_update(
    x: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Any, ...]:
    running = () if running_mean is None else (running_mean, running_var)
    if training:
        y = torch.ops.aten._native_batch_norm_legit(x, weight, bias, *running, True, momentum, eps)[0]
    else:
        y = torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, *running, momentum, eps)[0]
    return y, *running


OPS: dict[str, Callable[..., Any]] = {"add_rms_norm": add_rms_norm, "batch_norm_update": batch_norm_update}
