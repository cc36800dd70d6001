"""PyTorch's weight norm, and the norms that it has no function for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


def weight_norm(v: Tensor, g: Tensor) -> Tensor:
    # To this op, a `dim` of -1 means the norm of the whole tensor.
    return torch._weight_norm(v, g, next((axis for axis, size in enumerate(g.shape) if size != 1), -1))


@fused
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6, norm_before_gate: bool = False
) -> Tensor:
    if norm_before_gate:
        return functional.rms_norm(x, x.shape[-1:], weight, eps) * functional.silu(gate)
    return functional.rms_norm(x * functional.silu(gate), x.shape[-1:], weight, eps)


@fused
def modulated_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float = 1e-6) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale[:, None]) + shift[:, None]


@fused
def global_response_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-6) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return x + weight * (x * (norms / (norms.mean(-1, keepdim=True) + eps))) + bias


OPS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (weight_norm, gated_rms_norm, modulated_layer_norm, global_response_norm)
}
