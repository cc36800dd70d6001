"""Normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.op import op
from harness.reference._losses import require_same_shape, weighted

Axes = tuple[int, ...]
RUNNING_STATISTICS = ("running_mean", "running_var")


def _mean(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _inverse_rms(x: Array, axes: Axes, eps: float) -> Array:
    return 1 / np.sqrt(_mean(x * x, axes) + eps)


def _standardize(x: Array, axes: Axes, eps: float) -> tuple[Array, Array]:
    """`x` with mean 0 and variance 1 over `axes`, and the factor that it was scaled by."""
    centred = x - _mean(x, axes)
    scale = _inverse_rms(centred, axes, eps)
    return centred * scale, scale


def _standardize_gradient(g: Array, unit: Array, scale: Array, axes: Axes) -> Array:
    return scale * (g - _mean(g, axes) - unit * _mean(g * unit, axes))


def _affine(unit: Array, weight: Array | None, bias: Array | None) -> Array:
    return weighted(unit, weight) if bias is None else weighted(unit, weight) + bias


def _trailing_axes(x: Array, normalized_shape: Sequence[int], *parameters: Array | None) -> Axes:
    shape = tuple(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"an input of shape {x.shape} does not end in normalized_shape {shape}")
    if any(parameter is not None and parameter.shape != shape for parameter in parameters):
        raise ValueError(f"weight and bias must have normalized_shape {shape}")
    return tuple(range(-len(shape), 0))


@op
def layer_norm(
    x: Array,
    *,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    unit, _ = _standardize(x, _trailing_axes(x, normalized_shape, weight, bias), eps)
    return _affine(unit, weight, bias)


@layer_norm.vjp
def _(
    g: Array, y: Array, x: Array, *, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> dict[str, Array]:
    axes = _trailing_axes(x, normalized_shape)
    unit, scale = _standardize(x, axes, eps)
    return {"x": _standardize_gradient(weighted(g, weight), unit, scale, axes), "weight": g * unit, "bias": g}


def _rms_scale(x: Array, axes: Axes, eps: float | None) -> Array:
    return _inverse_rms(x, axes, float(np.finfo(np.float64).eps) if eps is None else eps)


@op
def rms_norm(
    x: Array, *, normalized_shape: Sequence[int], weight: Array | None = None, eps: float | None = None
) -> Array:
    """With no `eps`, float64's machine epsilon. A kernel takes its own dtype's, so pass one if it matters."""
    return weighted(x * _rms_scale(x, _trailing_axes(x, normalized_shape, weight), eps), weight)


@rms_norm.vjp
def _(
    g: Array, y: Array, x: Array, *, normalized_shape: Sequence[int], weight: Any, eps: float | None
) -> dict[str, Array]:
    axes = _trailing_axes(x, normalized_shape)
    scale = _rms_scale(x, axes, eps)
    unit, to_unit = x * scale, weighted(g, weight)
    return {"x": scale * (to_unit - unit * _mean(to_unit * unit, axes)), "weight": g * unit}


@op
def add_rms_norm(x: Array, residual: Array, weight: Array, *, eps: float = 1e-6) -> tuple[Array, Array]:
    """`rms_norm` of `x + residual` over the last axis, and that sum."""
    require_same_shape(x, residual, "residual")
    total = x + residual
    return rms_norm(total, normalized_shape=x.shape[-1:], weight=weight, eps=eps), total


@add_rms_norm.vjp
def _(g: Any, y: Any, x: Array, residual: Array, weight: Array, *, eps: float) -> tuple[Array, ...]:
    assert rms_norm.vjp_rule is not None
    found = rms_norm.vjp_rule(g[0], y[0], y[1], normalized_shape=x.shape[-1:], weight=weight, eps=eps)
    to_total = found["x"] + g[1]
    return to_total, to_total, found["weight"]


def _per_channel(x: Array, parameter: Array | None) -> Any:
    """`parameter`, shaped to broadcast along axis 1 of `x`."""
    if x.ndim < 2:
        raise ValueError(f"an input of shape {x.shape} has no axis of channels")
    if parameter is None:
        return None
    if parameter.shape != x.shape[1:2]:
        raise ValueError(f"a parameter has shape {parameter.shape}, but there are {x.shape[1]} channels")
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 2))


def _channel_affine(unit: Array, weight: Array | None, bias: Array | None) -> Array:
    return _affine(unit, _per_channel(unit, weight), _per_channel(unit, bias))


def _channel_affine_gradients(g: Array, unit: Array, weight: Array | None) -> tuple[Array, dict[str, Array]]:
    """The gradient to `unit`, and those to the parameters by name."""
    axes = (0, *range(2, g.ndim))
    return weighted(g, _per_channel(g, weight)), {"weight": (g * unit).sum(axes), "bias": g.sum(axes)}


def _grouped(x: Array, groups: int) -> Array:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"the channels of an input of shape {x.shape} do not split into {groups} groups")
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


@op
def group_norm(
    x: Array, *, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    unit, _ = _standardize(_grouped(x, num_groups), (2,), eps)
    return _channel_affine(unit.reshape(x.shape), weight, bias)


@group_norm.vjp
def _(
    g: Array, y: Array, x: Array, *, num_groups: int, weight: Any, bias: Any, eps: float
) -> dict[str, Array]:
    unit, scale = _standardize(_grouped(x, num_groups), (2,), eps)
    to_unit, to_parameters = _channel_affine_gradients(g, unit.reshape(x.shape), weight)
    to_x = _standardize_gradient(_grouped(to_unit, num_groups), unit, scale, (2,))
    return {"x": to_x.reshape(x.shape), **to_parameters}


def _standardize_channels(
    x: Array, mean: Array | None, variance: Array | None, axes: Axes | None, eps: float
) -> tuple[Array, Array]:
    """By the statistics of `x` over `axes`, or by the running ones if `axes` is None."""
    mean, variance = _per_channel(x, mean), _per_channel(x, variance)
    if axes is not None:
        if math.prod(x.shape[axis] for axis in axes) == 1:
            raise ValueError("statistics need more than one value per channel")
        return _standardize(x, axes, eps)
    if mean is None or variance is None:
        raise ValueError("running_mean and running_var are needed when the input's statistics are not used")
    scale = 1 / np.sqrt(variance + eps)
    # Kernels fold the statistics into one factor and one shift per channel, which cancel as these do.
    return x * scale - mean * scale, scale


def _channel_norm_gradients(
    g: Array, x: Array, mean: Any, variance: Any, weight: Array | None, axes: Axes | None, eps: float
) -> dict[str, Array]:
    unit, scale = _standardize_channels(x, mean, variance, axes, eps)
    to_unit, to_parameters = _channel_affine_gradients(g, unit, weight)
    to_x = to_unit * scale if axes is None else _standardize_gradient(to_unit, unit, scale, axes)
    return {"x": to_x, **to_parameters}


@op(mutates=RUNNING_STATISTICS)
def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """The running statistics take no gradient. A kernel may update them; their new values are not outputs."""
    axes = (0, *range(2, x.ndim)) if training else None
    return _channel_affine(_standardize_channels(x, running_mean, running_var, axes, eps)[0], weight, bias)


@batch_norm.vjp
def _(
    g: Array, y: Array, x: Array, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any
) -> dict[str, Array]:
    axes = (0, *range(2, x.ndim)) if options["training"] else None
    return _channel_norm_gradients(g, x, mean, variance, weight, axes, options["eps"])


@op(mutates=RUNNING_STATISTICS)
def batch_norm_update(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Array, ...]:
    """The output of `batch_norm`, which is where its gradients are judged, and the new running statistics."""
    y = batch_norm(x, running_mean, running_var, weight, bias, training=training, eps=eps)
    if running_mean is None or running_var is None:
        return (y,)
    if not training:
        return y, running_mean, running_var
    axes, count = (0, *range(2, x.ndim)), x.size / x.shape[1]
    mean = _mean(x, axes)
    unbiased = _mean((x - mean) ** 2, axes) * (count / (count - 1))
    pairs = (running_mean, mean), (running_var, unbiased)
    return y, *((1 - momentum) * old + momentum * new.ravel() for old, new in pairs)


@op(mutates=RUNNING_STATISTICS)
def instance_norm(
    x: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """The running statistics take no gradient. A kernel may update them; their new values are not outputs."""
    axes = tuple(range(2, x.ndim)) if use_input_stats else None
    return _channel_affine(_standardize_channels(x, running_mean, running_var, axes, eps)[0], weight, bias)


@instance_norm.vjp
def _(
    g: Array, y: Array, x: Array, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any
) -> dict[str, Array]:
    axes = tuple(range(2, x.ndim)) if options["use_input_stats"] else None
    return _channel_norm_gradients(g, x, mean, variance, weight, axes, options["eps"])


def _window_sums(x: Array, before: int, after: int) -> Array:
    """For each channel, the sum from `before` channels below it to `after` above."""
    neighbours = np.arange(x.shape[1])[:, None] + np.arange(-before, after + 1)
    inside = (neighbours >= 0) & (neighbours < x.shape[1])
    windows = x[:, np.where(inside, neighbours, 0)]
    return np.where(inside.reshape(inside.shape + (1,) * (x.ndim - 2)), windows, 0.0).sum(2)


def _local_energy(x: Array, size: int, alpha: float, k: float) -> Array:
    if x.ndim < 3 or size < 1:
        raise ValueError("the input needs at least three axes, and size must be positive")
    return k + alpha / size * _window_sums(x * x, size // 2, (size - 1) // 2)


@op
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    return x / _local_energy(x, size, alpha, k) ** beta


@local_response_norm.vjp
def _(g: Array, y: Array, x: Array, *, size: int, alpha: float, beta: float, k: float) -> Array:
    energy = _local_energy(x, size, alpha, k)
    through_windows = _window_sums(g * y / energy, (size - 1) // 2, size // 2)
    return g / energy**beta - 2 * alpha * beta / size * x * through_windows
