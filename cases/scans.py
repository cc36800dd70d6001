import numpy as np

from harness import Case, Invalid, masked, nonzero, normal, positive, values, with_value
from harness.model.dtypes import COMPLEX, FLOATS, HALVES, WIDE_FLOATS
from harness.reference import scans as ops

from ._catalogue import cases
from ._reducing import beyond_exp, distinct, near_one, picking_extremes, scanned

cumsum_cases = cases(
    ops.cumsum,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1),
    # A running total in half precision stops growing long before the end.
    long_positive=Case(positive(4099), dim=0).only(*FLOATS),
    long_first_axis=Case(positive(1031, 2), dim=0).only(*FLOATS),
    **scanned(),
    empty_axis=Case(normal(3, 0), dim=1),
    beyond_32_bits=Case(values([2**30, 2**30, 2**30, 1]), dim=0).only("int64", "int32"),
)

cumprod_cases = cases(
    ops.cumprod,
    middle_axis=Case(nonzero(2, 5, 3), dim=1),
    one_zero=Case(values([2, 0, 3]), dim=0),
    zeros_by_row=Case(
        values([[2, 0, 3, -1], [0, 5, 0, 2], [3, -2, 1, 2], [2, 3, -2, 0], [2, 0, 0, 3]]), dim=1
    ),
    zero_in_first_axis=Case(with_value(nonzero(4, 3), 0, np.s_[1, 1]), dim=0),
    partial_block=Case(near_one(2, 1031), dim=-1).only(*WIDE_FLOATS, *COMPLEX),
    past_one_vector=Case(near_one(2, 35), dim=-1).only(*HALVES),
    **scanned(nonzero),
    empty_axis=Case(normal(3, 0), dim=1),
)

logcumsumexp_cases = cases(
    ops.logcumsumexp,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1),
    masked_start=Case(masked(normal(4, 8)), dim=-1),
    masked_middle=Case(with_value(normal(3, 6), -np.inf, np.s_[::2, 2:4]), dim=1),
    large=Case(beyond_exp(1, 3, 6), dim=1).only(*WIDE_FLOATS, "float16"),
    # Shifting by the row's maximum, not the running one, loses the early elements.
    steep_rise=Case(values([-900, -899, -400, 0, 1, 900, 899]), dim=0).only(*WIDE_FLOATS),
    **scanned(),
    empty_axis=Case(normal(3, 0), dim=1),
)


def running_extremes(sign: int) -> dict[str, Case]:
    return {
        **picking_extremes(sign),
        "always_a_record": Case(values(sign * np.arange(1, 8)), dim=0),
        **scanned(distinct),
        "empty_axis": Case(normal(3, 0), dim=1),
    }


cummax_cases = cases(ops.cummax, **running_extremes(1))
cummin_cases = cases(ops.cummin, **running_extremes(-1))

diff_cases = cases(
    ops.diff,
    last_axis=Case(normal(3, 5)),
    second_order_first_axis=Case(normal(5, 5), n=2, dim=0),
    both_ends=Case(normal(2, 4, 3), n=2, dim=-2, prepend=normal(2, 1, 3), append=normal(2, 2, 3)),
    prepend=Case(normal(3, 4), prepend=normal(3, 2)),
    append=Case(normal(3, 4), dim=0, append=normal(1, 4)),
    third_order=Case(normal(7), n=3),
    order_zero=Case(normal(2, 3), n=0),
    partial_block=Case(normal(1031)),
    size_one_axis=Case(normal(3, 1)),
    order_beyond_length=Case(normal(2, 3), n=4),
    zero_dim=Invalid(normal()),
    negative_order=Invalid(normal(4), n=-1),
    prepend_of_other_shape=Invalid(normal(3, 4), prepend=normal(2, 1)),
)
