"""Gated linear units, composed from PyTorch's activations."""

from torch.nn import functional

OPS = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up, **options: functional.gelu(gate, **options) * up,
}
