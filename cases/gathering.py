from harness import Case, Invalid, booleans, indices, normal
from harness.reference.gathering import gather, index, index_select, one_hot, take_along_dim

from ._catalogue import cases, moving_cases
from ._moving import MANY, at, beyond_float, big_integers, distinct_indices, not_finite, same_place

gather_cases = moving_cases(
    gather,
    repeated=Case(normal(2, 4, 3), dim=1, index=indices(2, 5, 3, high=4)),
    smaller_index=Case(normal(4, 5), dim=-1, index=indices(3, 2, high=5)),
    partial_block=Case(normal(2, 1031), dim=1, index=distinct_indices(2, 1031, high=1031)),
    square=Case(normal(4, 4), dim=0, index=indices(4, 4, high=4)),
    one_place_many_times=Case(normal(8, 3), dim=1, index=same_place(8, MANY)),
    not_finite=Case(not_finite(2, 5), dim=1, index=at([[3, 4], [0, 2]])),
    big_integers=big_integers(beyond_float(5), dim=0, index=at([4, 0, 4])),
    size_one_axis=Case(normal(3, 1), dim=1, index=same_place(3, 2, place=0)),
    zero_dim=Case(normal(), dim=0, index=at(0)),
    empty_index=Case(normal(3, 4), dim=1, index=indices(3, 0, high=4)),
    index_out_of_range=Invalid(normal(4), dim=0, index=at([4])),
    negative_index=Invalid(normal(4), dim=0, index=at([-1])),
    rank_mismatch=Invalid(normal(3, 4), dim=0, index=at([0, 1])),
    index_too_large=Invalid(normal(2, 4), dim=1, index=indices(3, 2, high=4)),
    axis_out_of_range=Invalid(normal(4), dim=1, index=at([0])),
)

take_along_dim_cases = moving_cases(
    take_along_dim,
    repeated=Case(normal(2, 4, 3), indices(2, 5, 3, high=4), dim=1),
    both_broadcast=Case(normal(1, 3, 5), indices(2, 1, 4, high=5), dim=-1),
    flattened=Case(normal(3, 4), indices(2, 3, high=12)),
    square=Case(normal(4, 4), indices(4, 4, high=4), dim=0),
    partial_block=Case(normal(2, 1031), distinct_indices(1, 1031, high=1031), dim=1),
    empty_index=Case(normal(3, 4), indices(3, 0, high=4), dim=1),
    rank_mismatch=Invalid(normal(3, 4), at([0, 1]), dim=0),
    shape_mismatch=Invalid(normal(3, 4), indices(2, 2, high=4), dim=1),
)

index_select_cases = moving_cases(
    index_select,
    repeated=Case(normal(2, 5, 3), dim=1, index=at([4, 0, 4, 2, 4, 1])),
    last_axis=Case(normal(4, 4), dim=-1, index=at([1, 2, 3, 1], "int32")),
    partial_block=Case(normal(3, 1031), dim=0, index=at([2, 0])),
    long_index=Case(normal(1031), dim=0, index=distinct_indices(1031, high=1031)),
    one_place_many_times=Case(normal(3, 8), dim=0, index=same_place(MANY)),
    not_finite=Case(not_finite(2, 5), dim=1, index=at([4, 1])),
    zero_dim_index=Case(normal(3, 4), dim=1, index=at(2)),
    zero_dim=Case(normal(), dim=0, index=at([0])),
    empty_index=Case(normal(3, 4), dim=1, index=at([])),
    empty_batch=Case(normal(0, 4), dim=1, index=at([3, 1])),
    index_out_of_range=Invalid(normal(4, 2), dim=0, index=at([4])),
    matrix_index=Invalid(normal(4), dim=0, index=at([[0, 1], [1, 2]])),
    axis_out_of_range=Invalid(normal(4), dim=1, index=at([0])),
)

one_hot_cases = cases(
    one_hot,
    spare_classes=Case(indices(2, 3, high=4), num_classes=6),
    inferred_classes=Case(at([0, 4, 2, 4])),
    partial_block=Case(at([1030, 0]), num_classes=1031),
    zero_dim=Case(at(2), num_classes=3),
    empty=Case(at([]), num_classes=3),
    class_out_of_range=Invalid(at([0, 3]), num_classes=3),
    negative_class=Invalid(at([0, -1]), num_classes=3),
)

index_cases = moving_cases(
    index,
    rows=Case(normal(5, 4), [indices(2, 6, low=-5, high=5)]),
    broadcast=Case(normal(4, 5, 3), [indices(3, 1, high=4), indices(6, high=5)]),
    mask=Case(normal(4, 5, 2), [booleans(4, 5)]),
    inner_axis=Case(normal(3, 5, 2), [None, at([4, 0, 4])]),
    axes_apart=Case(normal(3, 4, 5), [at([2, 0]), None, at([1, 4])]),
    partial_block=Case(normal(3, 1031), [at([2, 0], "int32")]),
    not_finite=Case(not_finite(3, 5), [at([1, 2, 1])]),
    no_indices=Case(normal(3, 4), [indices(0, high=3)]),
    out_of_range=Invalid(normal(3, 4), [at([3])]),
    shapes_differ=Invalid(normal(3, 4), [at([0, 1]), at([0, 1, 2])]),
)
