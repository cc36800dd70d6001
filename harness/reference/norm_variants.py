"""Norms of weights, and norms that are gated, modulated or taken across channels."""

from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._composing import pulled_back, require_axes
from harness.reference._losses import require_same_shape
from harness.reference.gated_units import swiglu
from harness.reference.norms import layer_norm, rms_norm


def _norms(v: Array, g: Array) -> tuple[Array, tuple[int, ...]]:
    axes = tuple(axis for axis, size in enumerate(g.shape) if size == 1)
    if v.ndim < 2 or g.ndim != v.ndim or len(axes) < v.ndim - 1 or np.broadcast(v, g).shape != v.shape:
        raise ValueError(f"g of shape {g.shape} is not a gain along one axis of shape {v.shape}")
    return np.sqrt((v * v).sum(axes, keepdims=True)), axes


@op
def weight_norm(v: Array, g: Array) -> Array:
    """`g * v / norm(v)`. The norm is over the axes where `g` has size 1: all of them, or all but one."""
    return v * (g / _norms(v, g)[0])


@weight_norm.vjp
def _(to_y: Array, y: Array, v: Array, g: Array) -> tuple[Array, Array]:
    norms, axes = _norms(v, g)
    to_g = (to_y * v).sum(axes, keepdims=True) / norms
    return g / norms * (to_y - v * to_g / norms), to_g


@op
def gated_rms_norm(
    x: Array, gate: Array, weight: Array, *, eps: float = 1e-6, norm_before_gate: bool = False
) -> Array:
    """`rms_norm(x * silu(gate))` over the last axis, or `rms_norm(x) * silu(gate)` if `norm_before_gate`."""
    require_same_shape(x, gate, "gate")
    norm: dict[str, Any] = {"normalized_shape": x.shape[-1:], "weight": weight, "eps": eps}
    return swiglu(gate, rms_norm(x, **norm)) if norm_before_gate else rms_norm(swiglu(gate, x), **norm)


@gated_rms_norm.vjp
def _(g: Array, y: Array, x: Array, gate: Array, weight: Array, *, eps: float, norm_before_gate: bool) -> Any:
    norm: dict[str, Any] = {"normalized_shape": x.shape[-1:], "weight": weight, "eps": eps}
    if norm_before_gate:
        to_gate, to_normed = pulled_back(swiglu, g, gate, rms_norm(x, **norm))
        return pulled_back(rms_norm, to_normed, x, **norm) | {"gate": to_gate}
    found = pulled_back(rms_norm, g, swiglu(gate, x), **norm)
    return found | dict(zip(("gate", "x"), pulled_back(swiglu, found["x"], gate, x)))


@op
def modulated_layer_norm(x: Array, scale: Array, shift: Array, *, eps: float = 1e-6) -> Array:
    """A diffusion transformer's `layer_norm(x) * (1 + scale) + shift`, with a scale and shift by sample."""
    require_axes(x=(x, "batch tokens width"), scale=(scale, "batch width"), shift=(shift, "batch width"))
    return layer_norm(x, normalized_shape=x.shape[-1:], eps=eps) * (1 + scale[:, None]) + shift[:, None]


@modulated_layer_norm.vjp
def _(g: Array, y: Array, x: Array, scale: Array, shift: Array, *, eps: float) -> tuple[Array, ...]:
    norm: dict[str, Any] = {"normalized_shape": x.shape[-1:], "eps": eps}
    to_x = pulled_back(layer_norm, g * (1 + scale[:, None]), x, **norm)["x"]
    return to_x, (g * layer_norm(x, **norm)).sum(1), g.sum(1)


def _responses(x: Array, eps: float) -> tuple[Array, Array]:
    norms = np.sqrt((x * x).sum((1, 2), keepdims=True))
    return norms, norms.sum(-1, keepdims=True) / x.shape[-1] + eps


@op
def global_response_norm(x: Array, weight: Array, bias: Array, *, eps: float = 1e-6) -> Array:
    """ConvNeXt V2's `x + weight * x * n / (mean(n) + eps) + bias`, where `n` is each channel's norm.

    x is [batch, height, width, channels].
    """
    require_axes(x=(x, "batch height width channels"), weight=(weight, "channels"), bias=(bias, "channels"))
    norms, mean = _responses(x, eps)
    return x + weight * x * (norms / mean) + bias


@global_response_norm.vjp
def _(g: Array, y: Array, x: Array, weight: Array, bias: Array, *, eps: float) -> tuple[Array, ...]:
    norms, mean = _responses(x, eps)
    shares, to_shares = norms / mean, (g * weight * x).sum((1, 2), keepdims=True)
    to_norms = (to_shares - (to_shares * shares).sum(-1, keepdims=True) / x.shape[-1]) / mean
    return g + g * weight * shares + to_norms * x / np.where(norms == 0, 1, norms), g * x * shares, g
