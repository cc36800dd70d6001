import numpy as np

from harness import Case, Invalid, indices, nonzero, normal, tied, values, with_value
from harness.model.dtypes import FLOATS
from harness.reference.scattering import (
    index_add,
    index_copy,
    index_fill,
    index_put,
    scatter,
    scatter_add,
    scatter_reduce,
)

from ._catalogue import cases, moving_cases
from ._moving import MANY, at, distinct_indices, not_finite, same_place


def like_terms(*shape):
    """A half-precision sum of these stops growing at 256 or 2048."""
    return normal(*shape, mean=3, std=0.1)


def slabs():
    """Cases for an op that puts whole slices of `source` along an axis."""
    return {
        "middle_axis": Case(normal(2, 5, 3), dim=1, index=at([4, 0, 2]), source=normal(2, 3, 3)),
        "square": Case(normal(3, 3), dim=-1, index=at([1, 2, 0]), source=normal(3, 3)),
        "partial_block": Case(normal(3, 1031), dim=0, index=at([2, 0]), source=normal(2, 1031)),
        "zero_dim": Case(normal(), dim=0, index=at([0]), source=normal()),
        "empty_index": Case(normal(3, 4), dim=1, index=at([]), source=normal(3, 0)),
        "index_out_of_range": Invalid(normal(3, 2), dim=0, index=at([3]), source=normal(1, 2)),
        "source_mismatch": Invalid(normal(3, 2), dim=0, index=at([0, 1]), source=normal(3, 2)),
    }


index_add_cases = moving_cases(
    index_add,
    repeated_scaled=Case(normal(4, 3), dim=0, index=at([3, 1, 3, 3], "int32"), source=normal(4, 3), alpha=-2),
    **slabs(),
    fractional_alpha=Case(normal(2, 4), dim=1, index=at([1, 1]), source=normal(2, 2), alpha=0.25),
    one_place_many_times=Case(normal(3, 2), dim=0, index=same_place(MANY), source=like_terms(MANY, 2)),
)

index_copy_cases = moving_cases(
    index_copy,
    **slabs(),
    overwrites_nan=Case(not_finite(2, 5), dim=1, index=at([1, 0]), source=normal(2, 2)),
)

index_fill_cases = moving_cases(
    index_fill,
    middle_axis=Case(normal(2, 5, 3), dim=1, index=at([4, 0]), value=3),
    tensor_value=Case(normal(4, 4), dim=-1, index=at([1, 3]), value=normal()),
    partial_block=Case(normal(3, 1031), dim=0, index=at([2]), value=1),
    repeated_tensor_value=Case(normal(4, 3), dim=0, index=at([1, 3, 1]), value=normal()),
    negative_index=Case(normal(4, 3), dim=0, index=at([-1, 1]), value=-np.inf),
    overwrites_nan=Case(not_finite(2, 5), dim=1, index=at([1, 0]), value=0.5),
    zero_dim=Case(normal(), dim=0, index=at([0]), value=2),
    empty_index=Case(normal(3, 4), dim=1, index=at([]), value=normal()),
    index_out_of_range=Invalid(normal(3, 2), dim=0, index=at([3]), value=1),
    vector_value=Invalid(normal(3, 2), dim=0, index=at([0]), value=normal(2)),
)

ROWS = at([2, 0, 2, 2])
MASK = values([[True, False, True], [False, False, True]], "bool")

index_put_cases = moving_cases(
    index_put,
    elements=Case(normal(3, 4), [at([2, 0, 2]), at([1, 3, 0])], normal(3)),
    accumulate_repeated=Case(normal(3, 4), [ROWS], normal(4, 4), accumulate=True),
    broadcast_values=Case(normal(4, 2, 3), [at([3, -4])], normal(2, 1)),
    broadcast_indices=Case(normal(4, 5), [at([[3], [0]]), at([4, 1, 2])], normal(2, 3)),
    accumulate_broadcast=Case(normal(3, 4), [ROWS, at([1, 1, -3, 0])], normal(), accumulate=True),
    mask=Case(normal(2, 3, 2), [MASK], normal(3, 2)),
    accumulate_mask=Case(normal(2, 3), [MASK], normal(1), accumulate=True),
    partial_block=Case(normal(1033), [distinct_indices(1031, high=1033)], normal(1031)),
    one_place_many_times=Case(normal(3, 2), [same_place(MANY)], like_terms(MANY, 2), accumulate=True),
    overwrites_nan=Case(not_finite(5), [at([1, 0])], normal(2)),
    empty_index=Case(normal(3, 4), [at([])], normal(4)),
    index_out_of_range=Invalid(normal(3, 2), [at([3])], normal(2)),
    values_mismatch=Invalid(normal(3, 2), [at([0, 1])], normal(3, 2)),
    too_many_indices=Invalid(normal(3), [at([0]), at([0])], normal(1)),
)


def refusals(**options):
    return {
        "index_out_of_range": Invalid(normal(4), dim=0, index=at([4]), src=normal(1), **options),
        "src_too_small": Invalid(normal(4), dim=0, index=at([0, 1]), src=normal(1), **options),
        "rank_mismatch": Invalid(normal(3, 4), dim=0, index=at([0]), src=normal(1), **options),
        "axis_out_of_range": Invalid(normal(4), dim=1, index=at([0]), src=normal(1), **options),
    }


def elements():
    """Cases for an op that puts single elements of `src`, none of them in the same place."""
    return {
        "middle_axis": Case(
            normal(2, 5, 3), dim=1, index=distinct_indices(2, 3, 3, high=5, axis=1), src=normal(2, 3, 3)
        ),
        "partial_block": Case(normal(1033), dim=0, index=distinct_indices(1031, high=1033), src=normal(1031)),
        "square": Case(normal(3, 3), dim=-2, index=distinct_indices(3, 3, high=3, axis=0), src=normal(3, 3)),
        "smaller_index": Case(normal(4, 5), dim=-1, index=distinct_indices(2, 3, high=5), src=normal(2, 3)),
        "larger_src": Case(normal(2, 5), dim=1, index=distinct_indices(2, 3, high=5), src=normal(3, 4)),
        "zero_dim": Case(normal(), dim=0, index=at(0), src=normal()),
        "empty_index": Case(normal(3, 4), dim=1, index=indices(3, 0, high=4), src=normal(3, 0)),
        **refusals(),
    }


scatter_cases = moving_cases(
    scatter,
    scalar_repeated=Case(normal(3, 4), dim=1, index=indices(3, 3, high=4), value=3),
    **elements(),
    overwrites_nan=Case(not_finite(5), dim=0, index=at([1, 0]), src=normal(2)),
)

scatter_add_cases = moving_cases(
    scatter_add,
    repeated=Case(normal(3, 4), dim=1, index=indices(3, 6, high=4), src=normal(3, 6)),
    **elements(),
    one_place_many_times=Case(normal(2, 3), dim=1, index=same_place(2, MANY), src=like_terms(2, MANY)),
)

# In each row one place is hit three times, one or two others less often, and the rest never.
GROUPS = at([[3, 0, 3, 3, 1], [1, 1, 4, 1, 4]])
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")


def grouped(reduce, include_self, x=None, src=None):
    x, src = x or nonzero(2, 5), src or nonzero(2, 5)
    return Case(x, dim=-1, index=GROUPS, src=src, reduce=reduce, include_self=include_self)


def reducing(reduce):
    def along_first_axis(x, index, src):
        return Case(x, dim=0, index=index, src=src, reduce=reduce).only(*FLOATS)

    named = {
        "with_self": grouped(reduce, True),
        "without_self": grouped(reduce, False),
        "first_axis": along_first_axis(nonzero(3, 3), indices(4, 2, high=3), nonzero(4, 2)),
        "partial_block": along_first_axis(nonzero(1033), distinct_indices(1031, high=1033), nonzero(1031)),
        "zero_dim": along_first_axis(nonzero(), at(0), nonzero()),
        "empty_index": along_first_axis(nonzero(3), at([]), nonzero(0)),
    }
    return {f"{reduce}_{name}": case for name, case in named.items()}


def with_zeros(*places):
    return with_value(nonzero(2, 5), 0, np.s_[0, list(places)])


def one_place(x, src, reduce, hits, include_self=False):
    index = same_place(hits, place=0)
    return Case(x, dim=0, index=index, src=src, reduce=reduce, include_self=include_self).only(*FLOATS)


scatter_reduce_cases = cases(
    scatter_reduce,
    mean=grouped("mean", False, normal(2, 5), normal(2, 5)),
    amax=grouped("amax", True, normal(2, 5), normal(2, 5)),
    prod_one_zero=grouped("prod", True, src=with_zeros(2)),
    **{name: case for reduce in REDUCTIONS for name, case in reducing(reduce).items()},
    prod_two_zeros=grouped("prod", False, src=with_zeros(0, 2)),
    prod_zero_in_self=grouped("prod", True, x=with_zeros(2, 3)),
    prod_zero_in_excluded_self=grouped("prod", False, x=with_zeros(2, 3)),
    amax_ties=grouped("amax", True, tied(2, 5), tied(2, 5)),
    amin_ties=grouped("amin", True, tied(2, 5), tied(2, 5)),
    amax_all_negative=grouped("amax", False, src=normal(2, 5, mean=-9)),
    # Neither an element of src beyond the index nor an excluded element of x may share in a tie.
    amax_tie_beyond_index=one_place(values([0]), values([4, 4, 1]), "amax", hits=1),
    amax_tie_with_excluded_self=one_place(values([4]), values([4, 1]), "amax", hits=2),
    amin_tie_with_excluded_self=one_place(values([1]), values([4, 1]), "amin", hits=2),
    sum_larger_src=one_place(normal(2), normal(5), "sum", hits=3),
    mean_many_times=one_place(normal(2), like_terms(MANY), "mean", hits=MANY),
    unknown_reduce=Invalid(normal(4), dim=0, index=at([0]), src=normal(1), reduce="median"),
    **refusals(reduce="sum"),
)
