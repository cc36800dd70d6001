"""Normalisation layers, on `jax.nn.standardize`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from harness.backends.array_ops.arguments import Bindings, Tensor, in_float32, per_channel, require
from harness.backends.array_ops.layers import normalized_axes


def _standardize(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    # PyTorch's op is the two-pass one. JAX's default, E[x^2] - E[x]^2, is documented as less accurate.
    return nn.standardize(x, tuple(axes), epsilon=eps, algorithm="stable")


def _affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def _by_channel(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    return [None if parameter is None else per_channel(parameter, x) for parameter in parameters]


def layer_norm(
    x: Tensor,
    *,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _affine(_standardize(x, normalized_axes(x, normalized_shape, weight, bias), eps), weight, bias)


def rms_norm(
    x: Tensor, *, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    power = jnp.mean(jnp.square(x), tuple(normalized_axes(x, normalized_shape, weight)), keepdims=True)
    return _affine(x * lax.rsqrt(power + (jnp.finfo(x.dtype).eps if eps is None else eps)), weight)


def group_norm(
    x: Tensor, *, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    require(x.shape[1] % num_groups == 0, f"{x.shape[1]} channels do not split into {num_groups} groups")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    return _affine(_standardize(groups, [2], eps).reshape(x.shape), *_by_channel(x, weight, bias))


def _channel_norm(x: Tensor, axes: Sequence[int] | None, eps: float, *parameters: Tensor | None) -> Tensor:
    """By the statistics of `x` over `axes`, or by the running ones if `axes` is None."""
    mean, variance, weight, bias = _by_channel(x, *parameters, *[None] * (4 - len(parameters)))
    if axes is None:
        require(mean is not None and variance is not None, "the running statistics are needed")
        return _affine(nn.standardize(x, mean=mean, variance=variance, epsilon=eps), weight, bias)
    require(math.prod(x.shape[axis] for axis in axes) != 1, "there is only one value per channel")
    return _affine(_standardize(x, axes, eps), weight, bias)


def batch_norm(
    x: Tensor, *parameters: Tensor | None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5
) -> Tensor:
    return _channel_norm(x, [0, *range(2, x.ndim)] if training else None, eps, *parameters)


def instance_norm(
    x: Tensor,
    *parameters: Tensor | None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return _channel_norm(x, range(2, x.ndim) if use_input_stats else None, eps, *parameters)


OPS: Bindings = {
    norm.__name__: in_float32(norm) for norm in (batch_norm, group_norm, instance_norm, layer_norm, rms_norm)
}
