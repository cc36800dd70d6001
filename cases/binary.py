from functools import partial

import numpy as np

from harness import (
    Case,
    Invalid,
    constant,
    indices,
    nonzero,
    normal,
    positive,
    tied,
    uniform,
    values,
    with_value,
)
from harness.model.dtypes import COMPLEX, FLOATS, INTEGERS
from harness.reference import binary

from ._catalogue import cases
from ._pointwise import INEXACT, broadcast_cases, floats, powers, signed, sweep

NUMBERS = INEXACT + INTEGERS
ORDERED = FLOATS + INTEGERS
nan, inf = np.nan, np.inf

SUMS = {
    "alpha": Case(normal(3, 1, 5), normal(4, 5), alpha=-3).only(*NUMBERS),
    "fractional_alpha": Case(normal(4, 5), normal(5), alpha=0.3).only(*INEXACT),
    "complex_alpha": Case(normal(4, 5), normal(5), alpha=0.5 - 2j).only(*COMPLEX),
    "number": Case(normal(4, 5), 2).only(*NUMBERS),
}
add_cases = broadcast_cases(binary.add, normal, normal, **SUMS)
sub_cases = broadcast_cases(binary.sub, normal, normal, **SUMS)
mul_cases = broadcast_cases(
    binary.mul,
    normal,
    normal,
    zeros=Case(tied(4, 6), tied(4, 6)),
    number=Case(normal(4, 5), -1.7).only(*INEXACT),
    huge_by_tiny=floats(signed(powers(0.6, 0.7)), powers(-0.7, -0.6)),
)

# Every pair of signs, with no quotient near a whole number.
DIVIDENDS = values([[7], [-7], [13], [-13], [1], [-1]])
DIVISORS = values([2, -2, 3, -5])
MULTIPLES = (values([6, -6, 6, -6, 0, 7, -7, 5]), values([3, 3, -2, -2, 4, 2, 2, -3]))
div_cases = broadcast_cases(
    binary.div,
    normal,
    nonzero,
    floor=Case(DIVIDENDS, DIVISORS, rounding_mode="floor").only(*ORDERED),
    trunc=Case(DIVIDENDS, DIVISORS, rounding_mode="trunc").only(*ORDERED),
    floor_of_multiples=Case(*MULTIPLES, rounding_mode="floor").only(*ORDERED),
    number=Case(normal(4, 5), -1.7).only(*NUMBERS),
    zero_numerators=Case(tied(4, 6), nonzero(4, 6)).only(*INEXACT),
    # The divisor's square is out of range, though the quotient and both gradients are not.
    both_huge=floats(signed(powers(0.6, 0.7)), powers(0.6, 0.7)),
    both_tiny=floats(signed(powers(-0.7, -0.65)), powers(-0.7, -0.65)),
    unknown_rounding=Invalid(normal(4), nonzero(4), rounding_mode="ceil"),
)


def dividend(*shape):
    """With `divisor`, gives quotients that stay clear of the jumps at whole numbers."""
    return nonzero(*shape).map(lambda x: np.sign(x) * (6.4 + np.abs(x) / 6))


def divisor(*shape):
    return nonzero(*shape).map(lambda x: np.sign(x) * (2.5 + np.abs(x) / 8))


REMAINDERS = {
    "every_sign": Case(DIVIDENDS, DIVISORS),
    "multiples": Case(*MULTIPLES),
    "number": Case(DIVIDENDS, -3),
}
remainder_cases = broadcast_cases(binary.remainder, dividend, divisor, **REMAINDERS)
fmod_cases = broadcast_cases(binary.fmod, dividend, divisor, **REMAINDERS)

pow_cases = broadcast_cases(
    binary.pow_,
    positive,
    partial(uniform, low=-0.4, high=2.5),
    zero_base=floats([0.0, 0.0, 0.0, 2.0, 0.5], [2.0, 3.0, 2.5, 0.0, 1.0]),
    negative_exponents=floats(positive(4, 6), uniform(4, 6, low=-3, high=-0.5)),
    negative_base=floats(nonzero(4, 6), indices(4, 6, low=-2, high=4)),
    square=Case(tied(4, 6), 2),
    cube=Case(normal(4, 6), 3),
    root=Case(positive(4, 6), 0.5).only(*INEXACT),
    inverse_root=floats(positive(4, 6), -0.5),
    inverse_square=Case(nonzero(4, 6), -2).only(*INEXACT),
    fractional=Case(positive(4, 6), 1.7).only(*INEXACT),
    zeroth_power=floats(tied(4, 6), 0),
    first_power=floats(tied(4, 6), 1),
    number_as_base=Case(2.5, normal(4, 6)).only(*INEXACT),
    every_quadrant=Case(normal(4, 6), normal(4, 6)).only(*COMPLEX),
)

EXTREMES = {
    "ties": Case(tied(3, 5), tied(3, 5)),
    "nans": floats([nan, 1.0, nan, 2.0, -1.0], [0.5, nan, nan, 3.0, -2.0]),
    "infinities": floats([-inf, 1.0, inf, 2.0], [0.5, -inf, 3.0, inf]),
}
maximum_cases = broadcast_cases(binary.maximum, normal, normal, **EXTREMES)
minimum_cases = broadcast_cases(binary.minimum, normal, normal, **EXTREMES)
fmax_cases = broadcast_cases(binary.fmax, normal, normal, **EXTREMES)
fmin_cases = broadcast_cases(binary.fmin, normal, normal, **EXTREMES)

atan2_cases = broadcast_cases(
    binary.atan2,
    nonzero,
    normal,
    exact_zeros=floats([0.0, 1.5, -0.5], [2.0, 0.0, 0.0]),
    on_the_axes=floats([0.0, 2.0, -2.0, 0.01, -0.01], [3.0, 0.0, 0.0, -1.0, -1.0]),
    large=floats(signed(powers(0.3, 0.45)), powers(0.3, 0.45)),
    small=floats(powers(-0.4, -0.3), signed(powers(-0.4, -0.3))),
)
hypot_cases = broadcast_cases(
    binary.hypot,
    normal,
    normal,
    squares_overflow=floats(signed(powers(0.6, 0.7)), powers(0.6, 0.7)),
    squares_underflow=floats(powers(-0.8, -0.7), signed(powers(-0.8, -0.7))),
    one_is_zero=floats([0.0, -3.0, 3.0], [2.0, 0.0, -4.0]),
)
copysign_cases = broadcast_cases(
    binary.copysign,
    normal,
    nonzero,
    signed_zeros=floats([1.5, -2.0, 3.0, -0.5, 0.0, 0.0], [0.0, 0.0, -0.0, -0.0, 1.0, -1.0]),
    number=floats(normal(4, 6), -2.0),
)
logaddexp_cases = broadcast_cases(
    binary.logaddexp,
    normal,
    normal,
    far_apart=floats(sweep(-30, 30), sweep(-30, 30)),
    large=Case(normal(24, mean=800), normal(24, mean=800)).only("float64", "float32"),
    very_negative=Case(normal(24, mean=-800), normal(24, mean=-800)).only("float64", "float32"),
    ties=floats(tied(4, 6), tied(4, 6)),
    masked=floats(with_value(normal(3, 4), -inf, np.s_[0]), with_value(normal(3, 4), -inf, np.s_[1, :2])),
)
xlogy_cases = broadcast_cases(
    binary.xlogy,
    normal,
    positive,
    zero_factors=floats(tied(4, 6), positive(4, 6)),
    zero_times_log_of_zero=floats([0.0, 1.5, -2.0], [0.0, 2.0, 0.5]),
    tiny=floats(normal(24), powers(-0.6, -0.4)),
    number=floats(normal(4, 6), 2.5),
)
xlog1py_cases = broadcast_cases(
    binary.xlog1py,
    normal,
    positive,
    zero_factors=floats(tied(24), sweep(-0.9, 2, 24)),
    zero_times_log_of_zero=floats([0.0, 1.5, -2.0], [-1.0, 2.0, -0.5]),
    tiny=floats(normal(24), signed(powers(-0.5, -0.3))),
    number=floats(normal(4, 6), 2.5),
)

lerp_cases = broadcast_cases(
    binary.lerp,
    normal,
    normal,
    uniform,
    extrapolating=floats(normal(48), normal(48), sweep(-2, 3)),
    small_number=Case(normal(4, 6), normal(6), 0.3),
    large_number=Case(normal(6), normal(4, 6), 0.8),
    at_the_ends=floats(normal(4, 3), normal(4, 3), [0.0, 0.5, 1.0]),
)
addcmul_cases = broadcast_cases(
    binary.addcmul,
    normal,
    normal,
    normal,
    value=Case(normal(4, 1), normal(4, 5), normal(5), value=-3),
    complex_value=Case(normal(4, 5), normal(4, 5), normal(5), value=0.5 - 2j).only(*COMPLEX),
    zeros=floats(normal(4, 6), tied(4, 6), tied(4, 6), value=0.3),
)
addcdiv_cases = broadcast_cases(
    binary.addcdiv,
    normal,
    normal,
    nonzero,
    value=Case(normal(4, 1), normal(4, 5), nonzero(5), value=-0.3),
    complex_value=Case(normal(4, 5), normal(4, 5), nonzero(5), value=0.5 - 2j).only(*COMPLEX),
    small_denominator=floats(normal(24), normal(24, std=0.02), sweep(0.01, 0.03, 24)),
)

polar_cases = cases(
    binary.polar,
    both_broadcast=Case(positive(3, 1, 5), normal(4, 1, std=3)),
    partial_block=Case(positive(1031), normal(1031, std=3)),
    same_shape=Case(positive(4, 4), normal(4, 4)),
    fixed_magnitude=Case(constant(positive(4, 6)), normal(4, 6, std=3)),
    many_turns=Case(positive(24), sweep(-200, 200, 24)),
    zero_dim=Case(positive(), normal()),
    empty=Case(positive(0, 3), normal(3)),
    shape_mismatch=Invalid(positive(3, 4), normal(3)),
)
