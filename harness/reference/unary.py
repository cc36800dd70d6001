"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, COMPLEX, Array
from harness.model.op import Op, Rule, op
from harness.reference._pointwise import NUMBERS, ORDERED, is_whole, pointwise

LN2, LN10 = math.log(2), math.log(10)


def _log1p(x: Array) -> Array:
    if not np.iscomplexobj(x):
        return np.log1p(x)
    # NumPy's complex log1p is log(1 + x), which loses a small x.
    a, b = np.real(x), np.imag(x)
    size = np.where(np.abs(x) < 0.5, np.log1p(a * (2 + a) + b * b) / 2, np.log(np.abs(1 + x)))
    return size + 1j * np.arctan2(b, 1 + a)


def _sinc(x: Array) -> Array:
    angle = np.pi * x
    return np.where(x == 0, 1, np.sin(angle) / angle)


def _sinc_slope(y: Array, x: Array) -> Array:
    # Next to zero the quotient is all rounding error, which would look like a kink.
    return np.where(np.abs(x) < 1e-9, -(np.pi**2) / 3 * x, (np.cos(np.pi * x) - y) / x)


def _unless_whole(rounding: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: x if is_whole(x) else rounding(x)


exp = pointwise("exp", np.exp, lambda y, x: y, ALL_DTYPES)
exp2 = pointwise("exp2", np.exp2, lambda y, x: y * LN2, ALL_DTYPES)
expm1 = pointwise("expm1", np.expm1, lambda y, x: y + 1, ALL_DTYPES)
log = pointwise("log", np.log, lambda y, x: 1 / x, ALL_DTYPES)
log2 = pointwise("log2", np.log2, lambda y, x: 1 / (x * LN2), ALL_DTYPES)
log10 = pointwise("log10", np.log10, lambda y, x: 1 / (x * LN10), ALL_DTYPES)
log1p = pointwise("log1p", _log1p, lambda y, x: 1 / (1 + x), ALL_DTYPES)

sqrt = pointwise("sqrt", np.sqrt, lambda y, x: 0.5 / y, ALL_DTYPES)
rsqrt = pointwise("rsqrt", lambda x: 1 / np.sqrt(x), lambda y, x: -0.5 * y * y * y, ALL_DTYPES)
reciprocal = pointwise("reciprocal", lambda x: 1 / x, lambda y, x: -y * y, ALL_DTYPES)
square = pointwise("square", np.square, lambda y, x: 2 * x, NUMBERS, keeps_integers=True)
neg = pointwise("neg", np.negative, lambda y, x: -1, NUMBERS, exact=True)

sin = pointwise("sin", np.sin, lambda y, x: np.cos(x), ALL_DTYPES)
cos = pointwise("cos", np.cos, lambda y, x: -np.sin(x), ALL_DTYPES)
tan = pointwise("tan", np.tan, lambda y, x: 1 + y * y, ALL_DTYPES)
asin = pointwise("asin", np.arcsin, lambda y, x: 1 / np.sqrt(1 - x * x), ALL_DTYPES)
acos = pointwise("acos", np.arccos, lambda y, x: -1 / np.sqrt(1 - x * x), ALL_DTYPES)
atan = pointwise("atan", np.arctan, lambda y, x: 1 / (1 + x * x), ALL_DTYPES)
sinh = pointwise("sinh", np.sinh, lambda y, x: np.cosh(x), ALL_DTYPES)
cosh = pointwise("cosh", np.cosh, lambda y, x: np.sinh(x), ALL_DTYPES)
asinh = pointwise("asinh", np.arcsinh, lambda y, x: 1 / np.sqrt(x * x + 1), ALL_DTYPES)
# Two roots, because sqrt(x * x - 1) is on the wrong branch in the left half of the complex plane.
acosh = pointwise("acosh", np.arccosh, lambda y, x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)), ALL_DTYPES)
atanh = pointwise("atanh", np.arctanh, lambda y, x: 1 / (1 - x * x), ALL_DTYPES)
sinc = pointwise("sinc", _sinc, _sinc_slope, ALL_DTYPES)

sign = pointwise("sign", np.sign, lambda y, x: 0, ORDERED, exact=True)
floor = pointwise("floor", _unless_whole(np.floor), lambda y, x: 0, ORDERED, exact=True)
ceil = pointwise("ceil", _unless_whole(np.ceil), lambda y, x: 0, ORDERED, exact=True)
trunc = pointwise("trunc", _unless_whole(np.trunc), lambda y, x: 0, ORDERED, exact=True)
frac = pointwise("frac", lambda x: np.fmod(x, 1), lambda y, x: 1, exact=True)


@op(name="round", dtypes=ORDERED, exact=True)
def round_(x: Array, *, decimals: int = 0) -> Array:
    """Halves go to the even neighbour."""
    return np.round(x, decimals)


@round_.vjp
def _(g: Array, y: Array, x: Array, *, decimals: int) -> Array:
    return np.zeros_like(g)


def _not_holomorphic(
    name: str, function: Callable[[Array], Array], vjp: Rule, dtypes: Sequence[str], exact: bool = False
) -> Op:
    """For complex input no single derivative gives the gradient, so `vjp(g, y, x)` is written out."""

    @op(name=name, dtypes=dtypes, exact=exact)
    def made(x: Array) -> Array:
        return function(x)

    made.vjp(vjp)
    return made


def _angle(x: Array) -> Array:
    return np.arctan2(np.imag(x), np.real(x)) if np.iscomplexobj(x) else np.where(x < 0, np.pi, 0.0)


def _angle_vjp(g: Array, y: Array, x: Array) -> Array:
    return g * 1j / np.conj(x) if np.iscomplexobj(x) else np.zeros_like(g)


abs_ = _not_holomorphic("abs", np.abs, lambda g, y, x: g * np.sign(x), NUMBERS)
sgn = _not_holomorphic("sgn", np.sign, lambda g, y, x: (g - y * y * np.conj(g)) / (2 * np.abs(x)), COMPLEX)
angle = _not_holomorphic("angle", _angle, _angle_vjp, ALL_DTYPES)
conj = _not_holomorphic("conj", np.conj, lambda g, y, x: np.conj(g), COMPLEX, exact=True)
real = _not_holomorphic("real", np.real, lambda g, y, x: g + 0j, COMPLEX, exact=True)
imag = _not_holomorphic("imag", np.imag, lambda g, y, x: g * 1j, COMPLEX, exact=True)


@op(exact=True)
def nan_to_num(
    x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """By default infinities become the largest finite number, which here is that of float64."""
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


@nan_to_num.vjp
def _(g: Array, y: Array, x: Array, *, nan: float, posinf: float | None, neginf: float | None) -> Array:
    return np.where(np.isfinite(x), g, 0)


@op(dtypes=ORDERED, exact=True)
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """The bounds are both numbers or both tensors. Where they cross, `max` wins."""
    if min is None and max is None:
        raise ValueError("clamp needs min or max")
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


@clamp.vjp
def _(g: Array, y: Array, x: Array, min: Any, max: Any) -> tuple[Array, Array, Array]:
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    inside = (low <= x) & (x <= high)
    below = (x < low) & (low < high)
    return np.where(inside, g, 0), np.where(below, g, 0), np.where(inside | below, 0, g)
