"""Ops that take a dtype by its name, and `copy`."""

from collections.abc import Callable
from typing import Any

import torch


def full(*, dtype: str, **arguments: Any) -> torch.Tensor:
    return torch.full(**arguments, dtype=getattr(torch, dtype))


def arange(*, start: float = 0, end: float, step: float = 1, dtype: str) -> torch.Tensor:
    return torch.arange(start, end, step, dtype=getattr(torch, dtype))


def rand(*, size: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.rand(size, dtype=getattr(torch, dtype))


def randn(*, size: tuple[int, ...], dtype: str) -> torch.Tensor:
    return torch.randn(size, dtype=getattr(torch, dtype))


def copy(x: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    # ATen's functional form has no derivative.
    return x.clone().copy_(src) if x.requires_grad or src.requires_grad else torch.ops.aten.copy(x, src)


OPS: dict[str, Callable[..., Any]] = {
    "full": full,
    "arange": arange,
    "rand": rand,
    "randn": randn,
    "copy": copy,
}
