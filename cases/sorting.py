import numpy as np

from harness import Case, Invalid, masked, normal, tied, with_value
from harness.model.dtypes import FLOATS
from harness.reference.sorting import argsort, sort, topk

from ._catalogue import cases
from ._moving import beyond_float, big_integers, not_finite


def sorting_cases(op):
    return cases(
        op,
        middle_axis=Case(normal(2, 7, 3), dim=1),
        descending_ties=Case(tied(3, 8), descending=True),
        # An insertion sort, which many kernels use for short rows, is stable by accident.
        stable=Case(tied(2, 67), stable=True),
        stable_descending=Case(tied(67, 2), dim=0, descending=True, stable=True),
        ties=Case(tied(3, 8)),
        square=Case(normal(5, 5), dim=-2, descending=True).only(*FLOATS),
        partial_block=Case(normal(2, 1031)),
        # A block padded with zeros would bring them into the row.
        all_positive=Case(normal(2, 37, mean=9)).only(*FLOATS),
        all_negative=Case(normal(2, 37, mean=-9), descending=True).only(*FLOATS),
        not_finite=Case(not_finite(2, 7)).only(*FLOATS),
        not_finite_descending=Case(not_finite(2, 7), descending=True).only(*FLOATS),
        big_integers=big_integers(beyond_float(2, 9)),
        size_one_axis=Case(normal(3, 1)).only(*FLOATS),
        zero_dim=Case(normal(), dim=0).only(*FLOATS),
        empty_batch=Case(normal(0, 4)).only(*FLOATS),
        empty_axis=Case(normal(3, 0)).only(*FLOATS),
        axis_out_of_range=Invalid(normal(3, 4), dim=2),
    )


sort_cases = sorting_cases(sort)
argsort_cases = sorting_cases(argsort)

topk_cases = cases(
    topk,
    middle_axis=Case(normal(2, 7, 3), k=3, dim=1),
    smallest_of_ties=Case(tied(3, 8), k=4, largest=False),
    partial_block=Case(with_value(normal(2, 1031), 40, np.s_[0, -1]), k=5),
    ties=Case(tied(3, 8), k=3),
    unsorted=Case(normal(3, 37), k=9, sorted=False),
    smallest_unsorted=Case(normal(9, 3), k=4, dim=0, largest=False, sorted=False),
    whole_axis=Case(normal(5, 5), k=5, dim=-2).only(*FLOATS),
    only_the_best=Case(normal(4, 6), k=1).only(*FLOATS),
    all_negative=Case(normal(2, 37, mean=-9), k=3).only(*FLOATS),
    reaches_into_mask=Case(masked(normal(2, 8)), k=6).only(*FLOATS),
    not_finite=Case(not_finite(2, 7), k=3).only(*FLOATS),
    big_integers=big_integers(beyond_float(2, 9), k=3),
    k_zero=Case(normal(3, 4), k=0).only(*FLOATS),
    zero_dim=Case(normal(), k=1, dim=0).only(*FLOATS),
    empty_batch=Case(normal(0, 4), k=2).only(*FLOATS),
    k_above_length=Invalid(normal(3, 4), k=5),
    negative_k=Invalid(normal(3, 4), k=-1),
    axis_out_of_range=Invalid(normal(3, 4), k=1, dim=2),
)
