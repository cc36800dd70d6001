from functools import partial

from harness import Case, positive, uniform
from harness.model.dtypes import WIDE_FLOATS
from harness.reference import special

from ._pointwise import TINY, among, floats, inside_one, powers, signed, sweep, unary_cases

probability = partial(uniform, low=0.05, high=0.95)

TINY_POSITIVE = floats(powers(-0.4, -0.2))
BOTH_TAILS = floats(sweep(-7, 7))
ZEROS = floats(among(0.0))
# Clear of the poles at the negative whole numbers.
BETWEEN_POLES = floats(sweep(0.2, 0.8, 24).map(lambda x: x - [1, 2, 3, 4] * 6))


def wide(x):
    """A case whose results are out of half precision's reach."""
    return Case(x).only(*WIDE_FLOATS)


erf_cases = unary_cases(special.erf, both_tails=BOTH_TAILS, tiny=TINY)
erfc_cases = unary_cases(special.erfc, both_tails=BOTH_TAILS, upper_tail=wide(sweep(6, 8)))
erfcx_cases = unary_cases(special.erfcx, large=floats(sweep(10, 100)), negative=floats(sweep(-8, -2)))
erfinv_cases = unary_cases(
    special.erfinv,
    inside_one,
    near_the_edges=floats(signed(sweep(0.9, 0.98))),
    far_tails=wide(signed(sweep(-5, -2).map(lambda power: 1 - 10**power))),
    tiny=TINY,
)

ndtr_cases = unary_cases(special.ndtr, both_tails=BOTH_TAILS, lower_tail=wide(sweep(-11, -9)))
log_ndtr_cases = unary_cases(
    special.log_ndtr, lower_tail=floats(sweep(-60, -10)), upper_tail=floats(sweep(6, 9))
)
ndtri_cases = unary_cases(
    special.ndtri, probability, lower_tail=floats(powers(-0.5, -0.05)), near_one=floats(sweep(0.99, 0.9999))
)

GAMMA = {"negative": BETWEEN_POLES, "large": floats(sweep(8, 500)), "tiny": TINY_POSITIVE}
lgamma_cases = unary_cases(special.lgamma, positive, **GAMMA)
digamma_cases = unary_cases(special.digamma, positive, **GAMMA)
entr_cases = unary_cases(
    special.entr,
    positive,
    probabilities=floats(sweep(0.01, 1)),
    zero=floats([0.0, 0.25, 1.0]),
    tiny=TINY_POSITIVE,
)

# The usual expansions change over at 8.
PAST_EIGHT = floats(signed(sweep(6, 11)))
i0_cases = unary_cases(special.i0, past_eight=PAST_EIGHT, zeros=ZEROS, large=wide(signed(sweep(60, 80))))
i1_cases = unary_cases(
    special.i1, past_eight=PAST_EIGHT, zeros=ZEROS, large=wide(signed(sweep(60, 80))), tiny=TINY
)
i0e_cases = unary_cases(special.i0e, past_eight=PAST_EIGHT, zeros=ZEROS, large=wide(signed(sweep(100, 1000))))
i1e_cases = unary_cases(special.i1e, past_eight=PAST_EIGHT, zeros=ZEROS, large=wide(signed(sweep(100, 1000))))

logit_cases = unary_cases(
    special.logit,
    probability,
    clamped=floats(sweep(-0.25, 1.25), eps=0.125),
    zero_and_one=floats([0.0, 1.0, 0.25, 0.625], eps=2**-6),
    tiny=TINY_POSITIVE,
)
