import numpy as np

from harness import Case, Input, Invalid, normal, tied, values, with_value
from harness.model.dtypes import FLOATS, INTEGERS
from harness.reference import predicates as ops

from ._catalogue import cases
from ._moving import beyond_float, big_integers
from ._pointwise import among, floats

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0]
TWO_DTYPES = ("float32", "int32")


def of_two(draw, **particular):
    return {
        "both_broadcast": Case(draw(3, 1, 5), draw(4, 1)),
        "partial_block": Case(draw(1031), draw(1031)),
        **particular,
        "zero_dim": Case(draw(), draw()).only(*TWO_DTYPES),
        "empty": Case(draw(0, 3), draw(3)).only(*TWO_DTYPES),
        "shape_mismatch": Invalid(draw(3, 4), draw(3)),
    }


def of_one(draw, **particular):
    return {
        "ordinary": Case(draw(2, 5, 7)),
        "partial_block": Case(draw(1031)),
        **particular,
        "zero_dim": Case(draw()).only(*TWO_DTYPES),
        "empty": Case(draw(0, 3)).only(*TWO_DTYPES),
    }


def smallest(*shape) -> Input:
    """Zeros among the smallest normal numbers of float16, which a cast to integers loses."""
    return tied(*shape).map(lambda array: array * 2.0**-14)


EVERY_PAIR = floats(values(np.repeat(SPECIAL, 6)), values(np.tile(SPECIAL, 6)))
COMPARED = of_two(
    tied,
    special_values=EVERY_PAIR,
    number=Case(tied(4, 9), 1).only(*FLOATS, *INTEGERS),
    fraction=Case(tied(4, 9), 0.5).only(*TWO_DTYPES),
    big_integers=big_integers(beyond_float(9, 1), beyond_float(37)),
)
eq_cases = cases(ops.eq, **COMPARED)
ne_cases = cases(ops.ne, **COMPARED)
lt_cases = cases(ops.lt, **COMPARED)
le_cases = cases(ops.le, **COMPARED)
gt_cases = cases(ops.gt, **COMPARED)
ge_cases = cases(ops.ge, **COMPARED)

LOGICAL = of_two(tied, special_values=EVERY_PAIR, fractions=floats(smallest(37), smallest(37)))
logical_and_cases = cases(ops.logical_and, **LOGICAL)
logical_or_cases = cases(ops.logical_or, **LOGICAL)
logical_xor_cases = cases(ops.logical_xor, **LOGICAL)
logical_not_cases = cases(
    ops.logical_not, **of_one(tied, special_values=floats(among(*SPECIAL)), fractions=floats(smallest(37)))
)


def any_bits(*shape) -> Input:
    def draw(rng, dtype):
        limits = (0, 1) if dtype.name == "bool" else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
        return rng.integers(*limits, shape, endpoint=True)

    return Input(draw)


BITWISE = of_two(any_bits, number=Case(any_bits(4, 9), 0b1011010).only(*INTEGERS, "uint8"))
bitwise_and_cases = cases(ops.bitwise_and, **BITWISE)
bitwise_or_cases = cases(ops.bitwise_or, **BITWISE)
bitwise_xor_cases = cases(ops.bitwise_xor, **BITWISE)
bitwise_not_cases = cases(ops.bitwise_not, **of_one(any_bits))

CLASSIFIED = {
    "special_values": floats(among(*SPECIAL)),
    "largest": floats(Input(lambda rng, dtype: [dtype.largest, -dtype.largest, np.inf, -np.nan])),
    "one_part": Case(values([complex(1, np.nan), complex(np.inf, 1), complex(0, -np.inf), 1j])).only(
        "complex128", "complex64"
    ),
    **of_one(normal),
}
isnan_cases = cases(ops.isnan, **CLASSIFIED)
isinf_cases = cases(ops.isinf, **CLASSIFIED)


def nearly_all(usual: bool, *shape, at) -> Input:
    return with_value(values(np.full(shape, float(usual))), float(not usual), at)


def quantified(usual: bool):
    """Cases for `all` if the elements are `usual`ly true, and else for `any`."""
    cube = nearly_all(usual, 3, 3, 3, at=([0, 2], [1, 1], [2, 0]))
    return {
        "middle_axis": Case(cube, dim=1),
        "partial_block": Case(nearly_all(usual, 3, 1031, at=([0, 1], [1030, 0])), dim=-1),
        "all_axes": Case(cube),
        "no_exception": Case(values(np.full((3, 4), float(usual)))),
        "two_axes_keepdim": Case(cube, dim=(0, -1), keepdim=True),
        # They sum to zero, or are no whole numbers.
        "special_values": floats([[1, -1], [np.nan, 0], [np.nan, 0.25], [-0.0, 0], [0.25, 0]], dim=1),
        "zero_dim": Case(tied(), dim=0).only(*TWO_DTYPES),
        "empty_axis": Case(tied(3, 0), dim=1).only(*TWO_DTYPES),
        "axis_out_of_range": Invalid(tied(3, 4), dim=2),
    }


any_cases = cases(ops.any_, **quantified(False))
all_cases = cases(ops.all_, **quantified(True))

nonzero_cases = cases(
    ops.nonzero,
    **of_one(tied, special_values=floats(among(*SPECIAL)), fractions=floats(smallest(4, 9))),
    all_zero=Case(values(np.zeros((2, 3)))).only(*TWO_DTYPES),
)
