"""Gated linear units: an activation of one projection, times another projection."""

from harness.model.dtypes import Array
from harness.model.op import Op, op
from harness.reference.activations import gelu, silu


def gated_gradients(activation: Op, g: Array, gate: Array, up: Array, **options: str) -> tuple[Array, Array]:
    assert activation.vjp_rule is not None
    opened = activation(gate, **options)
    return activation.vjp_rule(g * up, opened, gate, **options), g * opened


@op
def swiglu(gate: Array, up: Array) -> Array:
    """`silu(gate) * up`."""
    return silu(gate) * up


@swiglu.vjp
def _(g: Array, y: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    return gated_gradients(silu, g, gate, up)


@op
def geglu(gate: Array, up: Array, *, approximate: str = "none") -> Array:
    """`gelu(gate) * up`."""
    return gelu(gate, approximate=approximate) * up


@geglu.vjp
def _(g: Array, y: Array, gate: Array, up: Array, *, approximate: str) -> tuple[Array, Array]:
    return gated_gradients(gelu, g, gate, up, approximate=approximate)
