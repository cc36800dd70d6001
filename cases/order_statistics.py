import numpy as np

from harness import Case, Invalid, normal, tied, values, with_value
from harness.model.dtypes import FLOATS, INTEGERS, WIDE_FLOATS
from harness.reference import order_statistics as ops

from ._catalogue import cases
from ._reducing import along_one_axis, distinct, picking_extremes


def extremes(sign: int) -> dict[str, Case]:
    return {**picking_extremes(sign), **along_one_axis(distinct), "empty_axis": Invalid(normal(3, 0), dim=1)}


def positions(sign: int) -> dict[str, Case]:
    return {
        **extremes(sign),
        "flattened": Case(distinct(3, 4, 2)),
        "flattened_keepdim": Case(distinct(3, 4), keepdim=True),
        "ties_across_blocks": Case(with_value(normal(1031), sign * 30, [300, 700, 1030]), dim=0),
    }


max_cases = cases(ops.max_, **extremes(1))
min_cases = cases(ops.min_, **extremes(-1))
argmax_cases = cases(ops.argmax, **positions(1))
argmin_cases = cases(ops.argmin, **positions(-1))

median_cases = cases(
    ops.median,
    odd_length=Case(distinct(2, 5, 3), dim=1),
    even_length=Case(distinct(3, 6), dim=-1),
    ties=Case(tied(3, 5), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1).only(*WIDE_FLOATS, *INTEGERS),
    all_axes=Case(distinct(3, 4)),
    all_axes_tied=Case(values([[1, 3, 2], [2, -1, 4]])),
    nan=Case(with_value(distinct(3, 5), np.nan, np.s_[1, 2]), dim=1).only(*FLOATS),
    **along_one_axis(distinct),
    empty_axis=Invalid(normal(3, 0), dim=1),
)

kthvalue_cases = cases(
    ops.kthvalue,
    middle_axis=Case(distinct(2, 5, 3), k=2, dim=1),
    last_of_default_axis=Case(distinct(3, 6), k=6),
    ties=Case(tied(3, 5), k=3, dim=1),
    partial_block=Case(normal(2, 1031), k=1029).only(*WIDE_FLOATS, *INTEGERS),
    nan_sorts_last=Case(with_value(distinct(3, 5), np.nan, np.s_[1, 2]), k=4).only(*FLOATS),
    **along_one_axis(distinct, k=1),
    k_is_zero=Invalid(normal(4), k=0),
    k_too_large=Invalid(normal(4), k=5),
)
