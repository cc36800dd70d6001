"""Sparsemax, by sorting."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.backends.torch_ops._widening import fused


@fused
def sparsemax(x: Tensor, *, dim: int) -> Tensor:
    rows = (x - x.detach().amax(dim, keepdim=True)).movedim(dim, -1)
    ordered = rows.detach().sort(descending=True).values
    ranks = torch.arange(1, rows.shape[-1] + 1, device=x.device)
    lowest = ordered.masked_fill(~(1 + ranks * ordered > ordered.cumsum(-1)), torch.inf).amin(
        -1, keepdim=True
    )
    support = rows >= lowest
    level = (rows.where(support, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
    return (rows - level).where(support, 0).movedim(-1, dim)


OPS: dict[str, Callable[..., Any]] = {"sparsemax": sparsemax}
