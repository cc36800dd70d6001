"""Ops that take a dtype by its name, and `copy`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def created(factory: Callable[..., torch.Tensor], *, dtype: str, **arguments: Any) -> torch.Tensor:
    return factory(**arguments, dtype=getattr(torch, dtype))


def copy(x: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    # ATen's functional form has no derivative.
    return x.clone().copy_(src) if x.requires_grad or src.requires_grad else torch.ops.aten.copy(x, src)


OPS: dict[str, Callable[..., Any]] = {
    "full": partial(created, torch.full),
    "arange": partial(created, torch.arange, start=0, step=1),
    "rand": partial(created, torch.rand),
    "randn": partial(created, torch.randn),
    "copy": copy,
}
