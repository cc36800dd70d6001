"""Elementwise functions of two or three operands, which broadcast. Where it is `Any`, one may be a number."""

from typing import Any

import numpy as np
from scipy import special

from harness.model.dtypes import ALL_DTYPES, COMPLEX, FLOATS, WIDE_FLOATS, Array
from harness.model.op import op
from harness.reference._pointwise import NUMBERS, ORDERED, REALS, floating

Pair = tuple[Array, Array]
Triple = tuple[Array, Array, Array]


def _scaled(x: Any, factor: complex) -> Any:
    # Multiplying by 1 would turn booleans into integers, and is no rounding step.
    return x if factor == 1 else factor * x


@op(dtypes=ALL_DTYPES)
def add(x: Array, other: Any, *, alpha: complex = 1) -> Array:
    return x + _scaled(other, alpha)


@add.vjp
def _(g: Array, y: Array, x: Array, other: Any, *, alpha: complex) -> Pair:
    return g, _scaled(g, alpha.conjugate())


@op(dtypes=NUMBERS)
def sub(x: Array, other: Any, *, alpha: complex = 1) -> Array:
    return x - _scaled(other, alpha)


@sub.vjp
def _(g: Array, y: Array, x: Array, other: Any, *, alpha: complex) -> Pair:
    return g, -_scaled(g, alpha.conjugate())


@op(dtypes=ALL_DTYPES)
def mul(x: Array, other: Any) -> Array:
    return x * other


@mul.vjp
def _(g: Array, y: Array, x: Array, other: Any) -> Pair:
    return g * np.conj(other), g * np.conj(x)


def _truncated_quotient(x: Array, other: Any) -> Array:
    quotient = np.floor_divide(np.abs(x), abs(other))
    return np.where((x < 0) == (other < 0), quotient, -quotient)


@op(dtypes=NUMBERS)
def div(x: Array, other: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return np.floor_divide(x, other)
    # As in C, a floating quotient is rounded before it is truncated.
    return np.trunc(x / other) if np.result_type(x, other).kind == "f" else _truncated_quotient(x, other)


@div.vjp
def _(g: Array, y: Array, x: Array, other: Any, *, rounding_mode: str | None) -> Pair:
    if rounding_mode is not None:
        return np.zeros_like(g), np.zeros_like(g)
    return g / np.conj(other), -g * np.conj(y / other)


@op(dtypes=ORDERED)
def remainder(x: Array, other: Any) -> Array:
    """Has the sign of `other`."""
    return np.remainder(x, other)


@remainder.vjp
def _(g: Array, y: Array, x: Array, other: Any) -> Pair:
    return g, -g * np.floor_divide(x, other)


@op(dtypes=ORDERED)
def fmod(x: Array, other: Any) -> Array:
    """Has the sign of `x`."""
    return np.fmod(x, other)


@fmod.vjp
def _(g: Array, y: Array, x: Array, other: Any) -> Pair:
    return g, -g * _truncated_quotient(x, other)


@op(name="pow", dtypes=NUMBERS)
def pow_(x: Any, exponent: Any) -> Array:
    return np.power(x, exponent)


@pow_.vjp
def _(g: Array, y: Array, x: Any, exponent: Any) -> Pair:
    # x^0 is 1 for every x, and 0^e is 0 for every positive e.
    in_base = np.where(exponent == 0, 0, exponent * np.power(floating(x), exponent - 1))
    in_exponent = np.where((x == 0) & (np.real(exponent) > 0), 0, y * np.log(x))
    return g * np.conj(in_base), g * np.conj(in_exponent)


@op(dtypes=REALS, exact=True)
def maximum(x: Array, other: Array) -> Array:
    return np.maximum(x, other)


@op(dtypes=REALS, exact=True)
def minimum(x: Array, other: Array) -> Array:
    return np.minimum(x, other)


@maximum.vjp
@minimum.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> Pair:
    share = np.where(np.isnan(y), np.nan, np.where(x == other, 0.5, y == x))
    return g * share, g * (1 - share)


@op(dtypes=REALS, exact=True)
def fmax(x: Array, other: Array) -> Array:
    """The maximum of the operands that are not NaN."""
    return np.fmax(x, other)


@op(dtypes=REALS, exact=True)
def fmin(x: Array, other: Array) -> Array:
    """The minimum of the operands that are not NaN."""
    return np.fmin(x, other)


@fmax.vjp
@fmin.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> Pair:
    share = np.where(np.isnan(y), np.nan, y == x)
    return g * share, g * (1 - share)


@op(dtypes=ORDERED)
def atan2(x: Array, other: Array) -> Array:
    return np.arctan2(x, other)


@atan2.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> Pair:
    radius = np.hypot(x, other)
    return g * (other / radius) / radius, -g * (x / radius) / radius


@op
def hypot(x: Array, other: Array) -> Array:
    return np.hypot(x, other)


@hypot.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> Pair:
    return g * (x / y), g * (other / y)


@op(dtypes=ORDERED, exact=True)
def copysign(x: Array, other: Any) -> Array:
    return np.copysign(x, other)


@copysign.vjp
def _(g: Array, y: Array, x: Array, other: Any) -> Pair:
    return g * np.sign(x) * np.sign(y), np.zeros_like(g)


@op
def logaddexp(x: Array, other: Array) -> Array:
    return np.logaddexp(x, other)


@logaddexp.vjp
def _(g: Array, y: Array, x: Array, other: Array) -> Pair:
    return g * np.exp(x - y), g * np.exp(other - y)


@op(dtypes=ORDERED)
def xlogy(x: Any, other: Any) -> Array:
    """0 wherever `x` is 0."""
    return special.xlogy(floating(x), floating(other))


@xlogy.vjp
def _(g: Array, y: Array, x: Any, other: Any) -> Pair:
    return g * np.log(other), g * x / other


@op(dtypes=ORDERED)
def xlog1py(x: Any, other: Any) -> Array:
    """0 wherever `x` is 0."""
    return special.xlog1py(floating(x), floating(other))


@xlog1py.vjp
def _(g: Array, y: Array, x: Any, other: Any) -> Pair:
    return g * np.log1p(other), g * x / (1 + other)


@op(dtypes=FLOATS + COMPLEX)
def lerp(x: Array, end: Array, weight: Any) -> Array:
    return x + weight * (end - x)


@lerp.vjp
def _(g: Array, y: Array, x: Array, end: Array, weight: Any) -> Triple:
    return g * np.conj(1 - weight), g * np.conj(weight), g * np.conj(end - x)


@op(dtypes=NUMBERS)
def addcmul(x: Array, tensor1: Array, tensor2: Array, *, value: complex = 1) -> Array:
    return x + _scaled(tensor1 * tensor2, value)


@addcmul.vjp
def _(g: Array, y: Array, x: Array, tensor1: Array, tensor2: Array, *, value: complex) -> Triple:
    return g, g * np.conj(_scaled(tensor2, value)), g * np.conj(_scaled(tensor1, value))


@op(dtypes=FLOATS + COMPLEX)
def addcdiv(x: Array, tensor1: Array, tensor2: Array, *, value: complex = 1) -> Array:
    return x + _scaled(tensor1 / tensor2, value)


@addcdiv.vjp
def _(g: Array, y: Array, x: Array, tensor1: Array, tensor2: Array, *, value: complex) -> Triple:
    to_numerator = g * np.conj(value / tensor2)
    return g, to_numerator, -to_numerator * np.conj(tensor1 / tensor2)


@op(dtypes=WIDE_FLOATS)
def polar(abs: Array, angle: Array) -> Array:
    return abs * np.exp(1j * angle)


@polar.vjp
def _(g: Array, y: Array, abs: Array, angle: Array) -> tuple[Array, Array]:
    return g * np.exp(-1j * angle), g * np.conj(1j * y)
