import numpy as np

from harness import Case, Invalid, booleans, normal, values
from harness.reference.masking import masked_fill, masked_scatter, masked_select, where

from ._catalogue import moving_cases
from ._moving import at, beyond_float, big_integers, not_finite


def alternating(*shape):
    """A mask that holds both values on every seed, and is no mirror image of itself."""
    return values(
        (np.arange(np.prod(shape)) % 5 % 2 == 0).reshape(shape) ^ (np.arange(shape[-1]) == 0), "bool"
    )


def everywhere(flag, *shape):
    return values(np.full(shape, flag), "bool")


FIRST_THREE = values([True, True, True, False, False], "bool")
LAST_TWO = FIRST_THREE.map(np.logical_not)

where_cases = moving_cases(
    where,
    same_shape=Case(alternating(4, 4), normal(4, 4), normal(4, 4)),
    all_broadcast=Case(alternating(3, 1, 4), normal(2, 1), normal(4)),
    partial_block=Case(booleans(1031), normal(1031), normal(1031)),
    condition_broadcast=Case(alternating(4), normal(2, 3, 4), normal(2, 1, 4)),
    scalar_other=Case(alternating(3, 4), normal(3, 4), -np.inf),
    scalar_x=Case(alternating(3, 4), 0.5, normal(4)),
    long_broadcast=Case(booleans(1031, 2), normal(2), normal()),
    nan_in_other=Case(FIRST_THREE, normal(2, 5), not_finite(2, 5)),
    nan_in_x=Case(LAST_TWO, not_finite(2, 5), normal(5)),
    big_integers=big_integers(FIRST_THREE, beyond_float(5), beyond_float(5)),
    all_false=Case(everywhere(False, 2, 3), normal(2, 3), normal(2, 3)),
    zero_dim=Case(everywhere(True), normal(), normal()),
    empty=Case(booleans(0, 3), normal(3), normal(0, 1)),
    shape_mismatch=Invalid(booleans(3), normal(4), normal(4)),
    floating_condition=Invalid(normal(4), normal(4), normal(4)),
)

masked_fill_cases = moving_cases(
    masked_fill,
    same_shape=Case(normal(4, 4), alternating(4, 4), value=3),
    tensor_value=Case(normal(2, 3, 4), alternating(3, 1), value=normal()),
    partial_block=Case(normal(2, 1031), booleans(1031), value=1),
    causal=Case(normal(2, 4, 4), values(~np.tri(4, dtype=bool), "bool"), value=-np.inf),
    x_broadcast=Case(normal(4), alternating(3, 4), value=0.5),
    nan_behind_mask=Case(not_finite(2, 5), FIRST_THREE, value=0),
    all_masked=Case(normal(2, 3), everywhere(True, 2, 3), value=-2),
    none_masked=Case(normal(2, 3), everywhere(False, 3), value=normal()),
    zero_dim=Case(normal(), everywhere(True), value=normal()),
    empty=Case(normal(0, 3), booleans(3), value=1),
    shape_mismatch=Invalid(normal(3, 4), booleans(3), value=1),
    integer_mask=Invalid(normal(3), at([0, 1, 0]), value=1),
    vector_value=Invalid(normal(3), booleans(3), value=normal(3)),
)

masked_select_cases = moving_cases(
    masked_select,
    same_shape=Case(normal(4, 4), alternating(4, 4)),
    both_broadcast=Case(normal(2, 1, 4), alternating(3, 4)),
    partial_block=Case(normal(1031), booleans(1031)),
    nan_left_out=Case(not_finite(2, 5), LAST_TWO),
    everything=Case(normal(2, 3), everywhere(True, 1, 3)),
    nothing=Case(normal(2, 3), everywhere(False, 2, 3)),
    zero_dim=Case(normal(), everywhere(True)),
    empty=Case(normal(0, 3), booleans(3)),
    shape_mismatch=Invalid(normal(3, 4), booleans(3)),
    integer_mask=Invalid(normal(3), at([0, 1, 0])),
)

masked_scatter_cases = moving_cases(
    masked_scatter,
    spare_source=Case(normal(4, 4), alternating(4, 4), normal(3, 5)),
    mask_broadcast=Case(normal(2, 5), FIRST_THREE, normal(3, 2)),
    partial_block=Case(normal(1031), booleans(1031), normal(1031)),
    x_broadcast=Case(normal(4), alternating(3, 4), normal(12)),
    overwrites_nan=Case(not_finite(2, 5), FIRST_THREE, normal(6)),
    nothing=Case(normal(2, 3), everywhere(False, 2, 3), normal(2)),
    zero_dim=Case(normal(), everywhere(True), normal(2)),
    empty=Case(normal(0, 3), booleans(3), normal(2)),
    source_too_small=Invalid(normal(5), FIRST_THREE, normal(2)),
    shape_mismatch=Invalid(normal(3, 4), booleans(3), normal(12)),
)
