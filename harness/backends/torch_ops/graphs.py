"""Message passing by gathering and scattering."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.backends.torch_ops._widening import fused


@fused
def edge_softmax(scores: Tensor, index: Tensor, *, num_nodes: int) -> Tensor:
    zeros, places = scores.new_zeros(num_nodes, scores.shape[1]), index.long()[:, None].expand_as(scores)
    peaks = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks[index]).exp()
    return weights / zeros.index_add(0, index, weights)[index]


@fused
def edge_aggregate(
    x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, *, reduce: str = "sum"
) -> Tensor:
    sources, targets = edge_index
    messages = x.index_select(0, sources)
    messages = messages if edge_weight is None else messages * edge_weight[:, None]
    total = torch.zeros_like(x).index_add(0, targets, messages)
    return total / {"sum": 1, "mean": targets.bincount(minlength=len(x)).clamp(min=1)[:, None]}[reduce]


@fused
def edge_dot(a: Tensor, b: Tensor, edge_index: Tensor) -> Tensor:
    return (a.index_select(0, edge_index[0]) * b.index_select(0, edge_index[1])).sum(-1)


OPS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel for kernel in (edge_softmax, edge_aggregate, edge_dot)
}
