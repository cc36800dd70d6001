"""Gated linear units: an activation of one projection, times another projection."""

import numpy as np
from scipy.special import expit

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


@op
def clamped_swiglu(gate: Array, up: Array, *, alpha: float = 1.702, limit: float = 7.0) -> Array:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `up` within it."""
    gate = np.minimum(gate, limit)
    return gate * expit(alpha * gate) * (np.clip(up, -limit, limit) + 1)


@clamped_swiglu.vjp
def _(g: Array, y: Array, gate: Array, up: Array, *, alpha: float, limit: float) -> tuple[Array, Array]:
    capped = np.minimum(gate, limit)
    opened = expit(alpha * capped)
    to_gate = g * (np.clip(up, -limit, limit) + 1) * opened * (1 + alpha * capped * (1 - opened))
    return to_gate * (gate <= limit), g * capped * opened * (abs(up) <= limit)
