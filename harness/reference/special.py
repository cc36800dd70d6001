"""Special functions."""

import math

import numpy as np
from scipy import special

from harness.model.dtypes import BOOL, INTEGERS, WIDE_FLOATS, Array
from harness.model.op import op
from harness.reference._pointwise import REALS, floating, pointwise

ERF_SLOPE = 2 / math.sqrt(math.pi)
ROOT_2PI = math.sqrt(2 * math.pi)
# For the functions that PyTorch has no half-precision kernels for.
WIDE_REALS = WIDE_FLOATS + INTEGERS + BOOL


def _i1_slope(y: Array, x: Array) -> Array:
    return np.where(x == 0, 0.5, special.i0(x) - y / x)


def _i1e_slope(y: Array, x: Array) -> Array:
    return np.where(x == 0, 0.5, special.i0e(x) - y * (np.sign(x) + 1 / x))


erf = pointwise("erf", special.erf, lambda y, x: ERF_SLOPE * np.exp(-x * x), REALS)
erfc = pointwise("erfc", special.erfc, lambda y, x: -ERF_SLOPE * np.exp(-x * x), REALS)
erfcx = pointwise("erfcx", special.erfcx, lambda y, x: 2 * x * y - ERF_SLOPE, WIDE_REALS)
erfinv = pointwise("erfinv", special.erfinv, lambda y, x: np.exp(y * y) / ERF_SLOPE, REALS)

ndtr = pointwise("ndtr", special.ndtr, lambda y, x: np.exp(-x * x / 2) / ROOT_2PI, REALS)
log_ndtr = pointwise("log_ndtr", special.log_ndtr, lambda y, x: np.exp(-x * x / 2 - y) / ROOT_2PI, WIDE_REALS)
ndtri = pointwise("ndtri", special.ndtri, lambda y, x: ROOT_2PI * np.exp(y * y / 2), WIDE_REALS)

lgamma = pointwise("lgamma", special.gammaln, lambda y, x: special.digamma(x), REALS)
digamma = pointwise("digamma", special.digamma, lambda y, x: special.zeta(2, x), REALS)
entr = pointwise("entr", special.entr, lambda y, x: -1 - np.log(x), REALS)

i0 = pointwise("i0", special.i0, lambda y, x: special.i1(x), REALS)
i0e = pointwise("i0e", special.i0e, lambda y, x: special.i1e(x) - np.sign(x) * y, REALS)
i1 = pointwise("i1", special.i1, _i1_slope, REALS)
i1e = pointwise("i1e", special.i1e, _i1e_slope, REALS)


@op(dtypes=REALS)
def logit(x: Array, *, eps: float | None = None) -> Array:
    """With `eps`, `x` is first clamped to [eps, 1 - eps]."""
    return special.logit(floating(x) if eps is None else np.clip(x, eps, 1 - eps))


@logit.vjp
def _(g: Array, y: Array, x: Array, *, eps: float | None) -> Array:
    gradient = g / (x * (1 - x))
    return gradient if eps is None else np.where((x < eps) | (x > 1 - eps), 0, gradient)
