from harness import Case, Invalid, normal
from harness.reference.slicing import (
    as_strided,
    diagonal_scatter,
    select,
    select_scatter,
    slice_copy,
    slice_scatter,
)

from ._catalogue import moving_cases
from ._moving import not_finite

select_cases = moving_cases(
    select,
    middle_axis=Case(normal(3, 3, 3), dim=1, index=2),
    from_the_end=Case(normal(4, 4), dim=0, index=-3),
    partial_block=Case(normal(1031, 2), dim=-1, index=1),
    vector=Case(not_finite(5), dim=0, index=4),
    empty_batch=Case(normal(0, 3), dim=1, index=0),
    index_out_of_range=Invalid(normal(3, 4), dim=0, index=3),
    zero_dim=Invalid(normal(), dim=0, index=0),
)

select_scatter_cases = moving_cases(
    select_scatter,
    middle_axis=Case(normal(3, 3, 3), normal(3, 3), dim=1, index=2),
    from_the_end=Case(normal(4, 4), normal(4), dim=0, index=-3),
    partial_block=Case(normal(1031, 2), normal(1031), dim=-1, index=1),
    over_nan=Case(not_finite(5), normal(), dim=0, index=0),
    empty_batch=Case(normal(0, 3), normal(0), dim=1, index=0),
    index_out_of_range=Invalid(normal(3, 4), normal(4), dim=0, index=3),
    shape_mismatch=Invalid(normal(3, 4), normal(3), dim=0, index=1),
)

slice_scatter_cases = moving_cases(
    slice_scatter,
    middle_axis=Case(normal(2, 6, 3), normal(2, 3, 3), dim=1, start=1, end=4),
    stepped=Case(normal(8, 3), normal(3, 3), start=1, step=3),
    partial_block=Case(normal(2, 1040), normal(2, 1031), dim=-1, start=-1034, end=-3),
    whole_axis=Case(normal(3, 4), normal(3, 4)),
    end_beyond_length=Case(normal(5, 5), normal(5, 2), dim=1, start=3, end=99),
    over_nan=Case(not_finite(2, 5), normal(2, 3), dim=1, end=3),
    empty_slice=Case(normal(4, 3), normal(0, 3), start=3, end=1),
    shape_mismatch=Invalid(normal(6), normal(2), start=1, end=4),
    step_zero=Invalid(normal(4), normal(4), step=0),
)

diagonal_scatter_cases = moving_cases(
    diagonal_scatter,
    square=Case(normal(4, 4), normal(4)),
    above=Case(normal(3, 5), normal(3), offset=1),
    below_in_a_batch=Case(normal(4, 4, 4), normal(4, 2), offset=-2, dim1=2, dim2=0),
    past_one_vector=Case(normal(35, 35), normal(35)),
    beyond_the_corner=Case(normal(3, 3), normal(0), offset=3),
    shape_mismatch=Invalid(normal(3, 4), normal(4)),
    repeated_axis=Invalid(normal(3, 3), normal(3), dim1=1, dim2=-1),
)

slice_copy_cases = moving_cases(
    slice_copy,
    stepped=Case(normal(3, 9, 2), dim=1, start=1, end=8, step=3),
    from_the_end=Case(normal(7, 3), start=-5, end=-1),
    partial_block=Case(normal(2, 1031), dim=-1, step=2),
    past_both_ends=Case(normal(4, 3), start=-9, end=9),
    nothing=Case(normal(4, 3), start=3, end=1),
    not_finite=Case(not_finite(2, 6), dim=1, start=1),
    backwards=Invalid(normal(4), step=-1),
)

as_strided_cases = moving_cases(
    as_strided,
    overlapping=Case(normal(12), size=(4, 5), stride=(2, 1), storage_offset=1),
    transposed=Case(normal(3, 4), size=(4, 3), stride=(1, 4)),
    with_gaps=Case(normal(4, 6), size=(2, 3), stride=(12, 2), storage_offset=7),
    repeated=Case(normal(5), size=(3, 4), stride=(0, 1)),
    partial_block=Case(normal(1031), size=(2, 516), stride=(515, 1)),
    not_finite=Case(not_finite(2, 4), size=(3,), stride=(2,)),
    past_the_end=Invalid(normal(6), size=(2, 3), stride=(4, 1)),
    negative_stride=Invalid(normal(6), size=(2,), stride=(-1,), storage_offset=3),
)
