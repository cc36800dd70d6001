"""Activation functions."""

import math

import numpy as np
from scipy.special import erf, expit, log_expit

from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.op import in_pytorch, op
from harness.reference._pointwise import ORDERED, pointwise

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x)) if np.iscomplexobj(x) else expit(x)


def _silu_slope(y: Array, x: Array) -> Array:
    s = expit(x)
    return s + y * (1 - s)


def _mish_gate(x: Array) -> Array:
    return np.tanh(np.logaddexp(x, 0))


def _mish_slope(y: Array, x: Array) -> Array:
    t = _mish_gate(x)
    return t + x * expit(x) * (1 - t * t)


def _hardsigmoid(x: Array) -> Array:
    return np.where(x <= -3, 0, np.where(x >= 3, 1, x / 6 + 0.5))


def _hardswish_slope(y: Array, x: Array) -> Array:
    return np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + 0.5))


sigmoid = pointwise("sigmoid", _sigmoid, lambda y, x: y * (1 - y), ALL_DTYPES)
tanh = pointwise("tanh", np.tanh, lambda y, x: 1 - y * y, ALL_DTYPES)
logsigmoid = pointwise("logsigmoid", log_expit, lambda y, x: expit(-x))
silu = pointwise("silu", lambda x: x * expit(x), _silu_slope)
mish = pointwise("mish", lambda x: x * _mish_gate(x), _mish_slope)
softsign = pointwise("softsign", lambda x: x / (1 + np.abs(x)), lambda y, x: (1 - np.abs(y)) ** 2)
# The slope is tanh(x)^2, written as the difference that differentiating each term leaves.
tanhshrink = pointwise("tanhshrink", lambda x: x - np.tanh(x), lambda y, x: 1 - 1 / np.cosh(x) ** 2)
hardsigmoid = pointwise("hardsigmoid", _hardsigmoid, lambda y, x: np.where(np.abs(x) < 3, 1 / 6, 0))
hardswish = pointwise("hardswish", lambda x: x * _hardsigmoid(x), _hardswish_slope)
relu = pointwise("relu", lambda x: np.maximum(x, 0), lambda y, x: x > 0, ORDERED, exact=True)
relu6 = pointwise("relu6", lambda x: np.clip(x, 0, 6), lambda y, x: (x > 0) & (x < 6), ORDERED, exact=True)
selu = pointwise(
    "selu",
    lambda x: SELU_SCALE * np.where(x > 0, x, SELU_ALPHA * np.expm1(np.minimum(x, 0))),
    lambda y, x: np.where(x > 0, SELU_SCALE, y + SELU_SCALE * SELU_ALPHA),
)
for _each in (silu, mish, hardsigmoid, hardswish, relu, relu6, selu):
    in_pytorch("input, inplace=...")(_each)


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))


@op
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return 0.5 * x * (1 + (_gelu_tanh(x) if approximate == "tanh" else erf(x / math.sqrt(2))))


@gelu.vjp
def _(g: Array, y: Array, x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        t = _gelu_tanh(x)
        slope = (1 - t * t) * (1 + 3 * GELU_CUBIC * x * x)
    else:
        t, slope = erf(x / math.sqrt(2)), np.exp(-x * x / 2)
    return 0.5 * g * (1 + t + GELU_SCALE * x * slope)


@op
def softplus(x: Array, *, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """The identity wherever `beta * x` is above `threshold`."""
    z = beta * x
    return np.where(z > threshold, x, np.logaddexp(z, 0) / beta)


@softplus.vjp
def _(g: Array, y: Array, x: Array, *, beta: float, threshold: float) -> Array:
    z = beta * x
    return np.where(z > threshold, g, g * expit(z))


@in_pytorch("input, negative_slope, inplace=...")
@op
def leaky_relu(x: Array, *, negative_slope: float = 0.01) -> Array:
    return np.where(x > 0, x, negative_slope * x)


@leaky_relu.vjp
def _(g: Array, y: Array, x: Array, *, negative_slope: float) -> Array:
    return np.where(x > 0, g, negative_slope * g)


def _per_channel(weight: Array, x: Array) -> Array:
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.size not in (1, channels):
        raise ValueError(f"a weight of shape {weight.shape} does not fit {channels} channels")
    return weight.reshape([weight.size if axis == 1 else 1 for axis in range(x.ndim)])


@op
def prelu(x: Array, weight: Array) -> Array:
    return np.where(x > 0, x, _per_channel(weight, x) * x)


@prelu.vjp
def _(g: Array, y: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    shared = tuple(axis for axis in range(x.ndim) if axis != 1 or weight.size == 1)
    to_weight = np.where(x > 0, 0, g * x).sum(shared, keepdims=True).reshape(weight.shape)
    return np.where(x > 0, g, _per_channel(weight, x) * g), to_weight


@in_pytorch("input, alpha, inplace=...")
@op
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@elu.vjp
def _(g: Array, y: Array, x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, g, g * (y + alpha))


@in_pytorch("input, alpha, inplace=...")
@op
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    if alpha == 0:
        raise ValueError("alpha must not be 0")
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


@celu.vjp
def _(g: Array, y: Array, x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, g, g * (y / alpha + 1))


@op
def glu(x: Array, *, dim: int = -1) -> Array:
    value, gate = np.split(x, 2, dim)
    return value * expit(gate)


@glu.vjp
def _(g: Array, y: Array, x: Array, *, dim: int) -> Array:
    s = expit(np.split(x, 2, dim)[1])
    return np.concatenate([g * s, g * y * (1 - s)], dim)


@in_pytorch("input, min_val, max_val, inplace=...")
@op(exact=True)
def hardtanh(x: Array, *, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is above max_val {max_val}")
    return np.clip(x, min_val, max_val)


@hardtanh.vjp
def _(g: Array, y: Array, x: Array, *, min_val: float, max_val: float) -> Array:
    return np.where((x > min_val) & (x < max_val), g, 0)


@op(exact=True)
def hardshrink(x: Array, *, lambd: float = 0.5) -> Array:
    return np.where(np.abs(x) <= lambd, 0, x)


@op
def softshrink(x: Array, *, lambd: float = 0.5) -> Array:
    if lambd < 0:
        raise ValueError(f"lambd must not be negative, but is {lambd}")
    return np.where(np.abs(x) <= lambd, 0, x - np.copysign(lambd, x))


@hardshrink.vjp
@softshrink.vjp
def _(g: Array, y: Array, x: Array, *, lambd: float) -> Array:
    return np.where(np.abs(x) <= lambd, 0, g)


@in_pytorch("input, threshold, value, inplace=...")
@op(exact=True)
def threshold(x: Array, *, threshold: float, value: float) -> Array:
    return np.where(x <= threshold, value, x)


@threshold.vjp
def _(g: Array, y: Array, x: Array, *, threshold: float, value: float) -> Array:
    return np.where(x <= threshold, 0, g)
