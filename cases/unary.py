import math
from functools import partial

import numpy as np

from harness import Case, Input, Invalid, nonzero, normal, positive, tied, uniform, values
from harness.model.dtypes import COMPLEX, FLOATS, WIDE_FLOATS
from harness.reference import unary

from ._pointwise import TINY, among, floats, inside_one, powers, signed, sweep, unary_cases

above_one = partial(uniform, low=1.2, high=5.0)
several_units = partial(normal, std=4.0)

LARGE = floats(signed(powers(0.2, 0.45)))
TINY_POSITIVE = floats(powers(-0.9, -0.3))
HUGE_POSITIVE = floats(powers(0.3, 0.9))
TINY_COMPLEX = Case(normal(24, std=1e-5)).only(*COMPLEX)
NEAR_ONE = floats(sweep(0.97, 1.03))
NEAR_THE_EDGES = floats(signed(sweep(0.9, 0.98)))
ZEROS = floats(among(0.0, -0.0))
# Many periods away, where a cheap range reduction drifts.
MANY_PERIODS = Case(sweep(-2000, 2000)).only(*WIDE_FLOATS)
HALVES_AND_WHOLES = floats(among(-2.5, -2, -1.5, -0.5, 0, 0.5, 1, 1.5, 2.5))
# Beyond int32, and beyond int64 where the dtype reaches that far.
BEYOND_INTEGERS = floats(signed(powers(0.02, 0.9))).not_derivative(
    "numbers this large are all whole, so differences see the identity"
)
# Past the point where exp overflows, but not yet sinh and cosh: 89.25 in float32.
BEFORE_OVERFLOW = Case(
    Input(lambda rng, dtype: np.full(64, math.floor(4 * (math.log(dtype.largest) + math.log(2))) / 4))
).only(*WIDE_FLOATS)


def exponents(low, high, log=np.log):
    """A case whose results sweep these powers of the dtype's largest number."""
    return floats(powers(low, high).map(log))


exp_cases = unary_cases(
    unary.exp,
    large=exponents(0.6, 0.85),
    very_negative=exponents(-0.85, -0.6),
    masked=floats(among(-np.inf, -1e4, 0.0)),
)
exp2_cases = unary_cases(
    unary.exp2, large=exponents(0.6, 0.85, np.log2), very_negative=exponents(-0.85, -0.6, np.log2)
)
expm1_cases = unary_cases(
    unary.expm1,
    tiny=TINY,
    large=exponents(0.6, 0.85),
    saturated=floats(sweep(-30, 2)),
    tiny_complex=TINY_COMPLEX,
)

LOGARITHM = {"tiny": TINY_POSITIVE, "huge": floats(powers(0.3, 0.8)), "near_one": NEAR_ONE}
log_cases = unary_cases(unary.log, positive, **LOGARITHM, zero=floats([0.0, 1.0, 2.0, 0.5]))
log2_cases = unary_cases(unary.log2, positive, **LOGARITHM)
log10_cases = unary_cases(unary.log10, positive, **LOGARITHM)
log1p_cases = unary_cases(
    unary.log1p,
    positive,
    tiny=TINY,
    negative=floats(sweep(-0.98, 0)),
    huge=HUGE_POSITIVE,
    tiny_complex=TINY_COMPLEX,
)

sqrt_cases = unary_cases(
    unary.sqrt, positive, tiny=TINY_POSITIVE, huge=HUGE_POSITIVE, zero=floats([0.0, 1.0, 4.0, 0.5])
)
rsqrt_cases = unary_cases(
    unary.rsqrt, positive, tiny=floats(powers(-0.55, -0.2)), large=floats(powers(0.2, 0.55))
)
reciprocal_cases = unary_cases(
    unary.reciprocal, nonzero, tiny=floats(signed(powers(-0.4, -0.2))), large=LARGE
)
square_cases = unary_cases(unary.square, large=LARGE, tiny=floats(signed(powers(-0.4, -0.2))))
neg_cases = unary_cases(unary.neg, huge=floats(signed(powers(0.5, 0.99))))

sin_cases = unary_cases(unary.sin, whole_period=floats(sweep(-7, 7)), many_periods=MANY_PERIODS, tiny=TINY)
cos_cases = unary_cases(unary.cos, whole_period=floats(sweep(-7, 7)), many_periods=MANY_PERIODS, tiny=TINY)
tan_cases = unary_cases(
    unary.tan,
    inside_one,
    other_branches=floats(signed(sweep(1.7, 4.5))),
    many_periods=MANY_PERIODS,
    tiny=TINY,
)
asin_cases = unary_cases(unary.asin, inside_one, near_the_edges=NEAR_THE_EDGES, tiny=TINY)
acos_cases = unary_cases(
    unary.acos, inside_one, near_the_edges=NEAR_THE_EDGES, zeros=floats([0.0, -0.0, 0.5])
)
atan_cases = unary_cases(unary.atan, large=LARGE, tiny=TINY)
sinh_cases = unary_cases(unary.sinh, tiny=TINY, large=floats(sweep(-9, 9)), before_overflow=BEFORE_OVERFLOW)
cosh_cases = unary_cases(unary.cosh, tiny=TINY, large=floats(sweep(-9, 9)), before_overflow=BEFORE_OVERFLOW)
asinh_cases = unary_cases(unary.asinh, large=LARGE, tiny=TINY)
acosh_cases = unary_cases(
    unary.acosh, above_one, near_one=floats(sweep(1.03, 1.2)), large=floats(powers(0.2, 0.45))
)
atanh_cases = unary_cases(unary.atanh, inside_one, near_the_edges=NEAR_THE_EDGES, tiny=TINY)
sinc_cases = unary_cases(unary.sinc, zeros=ZEROS, several_lobes=floats(sweep(-6, 6)))
# At any other integer the value is a rounding error, which is small only beside the 1 at zero.
for _name in ("ordinary", "partial_block"):
    sinc_cases.cases[_name] = sinc_cases.cases[_name].assuming(lambda x: x.dtype.kind != "i" or not x.all())

abs_cases = unary_cases(
    unary.abs_,
    zeros=Case(tied(4, 6)),
    huge=Case(Input(lambda rng, dtype: normal(24).draw(rng, dtype) * dtype.largest**0.7)).only(
        *FLOATS, *COMPLEX
    ),
    tiny=TINY,
)
sign_cases = unary_cases(unary.sign, zeros=ZEROS, tiny=TINY)
floor_cases = unary_cases(
    unary.floor, several_units, halves=HALVES_AND_WHOLES, huge=BEYOND_INTEGERS, tiny=TINY
)
ceil_cases = unary_cases(unary.ceil, several_units, halves=HALVES_AND_WHOLES, huge=BEYOND_INTEGERS, tiny=TINY)
trunc_cases = unary_cases(unary.trunc, several_units, halves=HALVES_AND_WHOLES, huge=BEYOND_INTEGERS)
frac_cases = unary_cases(unary.frac, several_units, halves=HALVES_AND_WHOLES, tiny=TINY)
round_cases = unary_cases(
    unary.round_,
    several_units,
    halves=HALVES_AND_WHOLES,
    huge=BEYOND_INTEGERS,
    tens=floats([-127.0, -14.0, -3.0, 6.5, 48.0, 92.0], decimals=-1),
    # Ten times 0.05 is a half or not, as it happens to round.
    tenths=floats([-2.53, -0.47, 0.02, 0.98, 1.47, 3.52], decimals=1).assuming(
        lambda x, **_: (abs(10 * x % 1 - 0.5) > 1e-4).all()
    ),
)

AXES = Case(values([2, -2, 3j, -3j, -1 + 1e-3j, -1 - 1e-3j])).only(*COMPLEX)
SMALL_COMPLEX = Case(nonzero(24).map(lambda z: z * 1e-12)).only(*COMPLEX)
sgn_cases = unary_cases(unary.sgn, on_the_axes=AXES, tiny=SMALL_COMPLEX)
angle_cases = unary_cases(unary.angle, on_the_axes=AXES, tiny=SMALL_COMPLEX)
conj_cases = unary_cases(unary.conj, on_the_axes=AXES)
real_cases = unary_cases(unary.real, on_the_axes=AXES)
imag_cases = unary_cases(unary.imag, on_the_axes=AXES)

NOT_FINITE = among(np.nan, np.inf, -np.inf)
nan_to_num_cases = unary_cases(
    unary.nan_to_num,
    all_replaced=floats(NOT_FINITE, nan=1.5, posinf=8.0, neginf=-4.0),
    nan_to_zero=floats(among(np.nan, 0.0)),
    largest_by_default=Case(NOT_FINITE).only("float64"),
)

clamp_cases = unary_cases(
    unary.clamp,
    required={"min": -1, "max": 1},
    tensor_bounds=Case(normal(3, 1, 8), uniform(4, 1, low=-1, high=0), uniform(8, low=0.1, high=1)),
    min_only=floats(sweep(-2, 2), min=0.25),
    max_only=floats(sweep(-2, 2), max=-0.25),
    on_the_bounds=floats(among(-0.5, 0.75), min=-0.5, max=0.75),
    crossed_bounds=floats(sweep(-2, 2), min=1.0, max=-0.5),
    tensor_min_only=Case(normal(4, 6), normal(6)),
    tensor_max_only=Case(normal(6), max=normal(4, 6)),
    crossed_tensor_bounds=Case(normal(5, 8), normal(5, 8), normal(5, 8)),
    on_the_tensor_bounds=floats([-1.0, 2.0, 0.5, 3.0], [-1.0, 0.0, 0.0, 1.0], [1.0, 2.0, 1.0, 2.5]),
    equal_tensor_bounds=floats([-5.0, 5.0], [1.0, 1.0], [1.0, 1.0]),
    exact_zeros=floats([0.0, -1.0, 2.0], [-1.0, 0.0, -2.0], [1.0, 1.0, 0.0]),
    no_bounds=Invalid(normal(4)),
    shape_mismatch=Invalid(normal(3, 4), normal(3)),
)
