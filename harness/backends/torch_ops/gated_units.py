"""Gated linear units, composed from PyTorch's activations."""

from torch import Tensor
from torch.nn import functional

from harness.backends.torch_ops._widening import fused


@fused
def clamped_swiglu(gate: Tensor, up: Tensor, *, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


OPS = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up, **options: functional.gelu(gate, **options) * up,
    "clamped_swiglu": clamped_swiglu,
}
