from harness import Case, Invalid, normal
from harness.reference.reshaping import (
    flatten,
    flip,
    permute,
    pixel_shuffle,
    pixel_unshuffle,
    reshape,
    roll,
    squeeze,
    transpose,
    unsqueeze,
)

from ._catalogue import moving_cases

reshape_cases = moving_cases(
    reshape,
    regrouped=Case(normal(2, 3, 4), shape=(4, 6)),
    inferred_size=Case(normal(4, 6), shape=(2, -1, 3)),
    partial_block=Case(normal(2, 1031), shape=(1031, 2)),
    to_zero_dim=Case(normal(1, 1), shape=()),
    zero_dim=Case(normal(), shape=(1, -1)),
    empty=Case(normal(0, 6), shape=(0, 2, 3)),
    size_mismatch=Invalid(normal(2, 3), shape=(4, 2)),
    two_inferred_sizes=Invalid(normal(2, 3), shape=(-1, -1)),
)

flatten_cases = moving_cases(
    flatten,
    middle_axes=Case(normal(2, 3, 4, 2), start_dim=1, end_dim=2),
    everything=Case(normal(2, 3, 4)),
    negative_axes=Case(normal(2, 3, 4), start_dim=-3, end_dim=-2),
    one_axis=Case(normal(2, 3), start_dim=1, end_dim=1),
    zero_dim=Case(normal()),
    empty=Case(normal(0, 3, 2), start_dim=1),
    axes_out_of_order=Invalid(normal(2, 3, 4), start_dim=2, end_dim=1),
    axis_out_of_range=Invalid(normal(2, 3), start_dim=2),
)

squeeze_cases = moving_cases(
    squeeze,
    one_axis=Case(normal(1, 3, 1, 4), dim=-2),
    every_axis=Case(normal(1, 3, 1, 4)),
    several_axes=Case(normal(1, 3, 1, 4, 1), dim=(-1, 1, 0)),
    longer_axis_stays=Case(normal(1, 3), dim=1),
    to_zero_dim=Case(normal(1, 1)),
    zero_dim=Case(normal(), dim=0),
    empty=Case(normal(0, 1, 3), dim=1),
    axis_out_of_range=Invalid(normal(1, 3), dim=2),
)

unsqueeze_cases = moving_cases(
    unsqueeze,
    middle_axis=Case(normal(3, 4), dim=1),
    last_axis=Case(normal(3, 4), dim=-1),
    first_axis=Case(normal(3, 1, 4), dim=-4),
    zero_dim=Case(normal(), dim=0),
    empty=Case(normal(0, 3), dim=2),
    axis_out_of_range=Invalid(normal(3), dim=2),
)

permute_cases = moving_cases(
    permute,
    # A cycle is not its own inverse, and equal sizes let the wrong one through with the right shape.
    cycle_of_equal_axes=Case(normal(3, 3, 3), dims=(1, 2, 0)),
    negative_axes=Case(normal(2, 3, 4, 5), dims=(0, -1, 1, -2)),
    past_a_block=Case(normal(35, 37), dims=(1, 0)),
    identity=Case(normal(2, 1, 3), dims=(0, 1, 2)),
    zero_dim=Case(normal(), dims=()),
    empty=Case(normal(2, 0, 3), dims=(2, 0, 1)),
    repeated_axis=Invalid(normal(3, 3), dims=(1, -1)),
    axis_missing=Invalid(normal(2, 3, 4), dims=(1, 0)),
)

transpose_cases = moving_cases(
    transpose,
    equal_axes=Case(normal(3, 3, 3), dim0=0, dim1=2),
    negative_axes=Case(normal(2, 3, 4, 5), dim0=-1, dim1=-3),
    past_a_block=Case(normal(35, 37), dim0=1, dim1=0),
    same_axis=Case(normal(2, 3), dim0=1, dim1=-1),
    zero_dim=Case(normal(), dim0=0, dim1=-1),
    empty=Case(normal(0, 3), dim0=0, dim1=1),
    axis_out_of_range=Invalid(normal(2, 3), dim0=0, dim1=2),
)

flip_cases = moving_cases(
    flip,
    middle_axis=Case(normal(2, 5, 3), dims=(1,)),
    several_axes=Case(normal(3, 3, 4), dims=(-1, 0)),
    partial_block=Case(normal(2, 1031), dims=(-1,)),
    size_one_axis=Case(normal(3, 1), dims=(1,)),
    no_axes=Case(normal(2, 3), dims=()),
    zero_dim=Case(normal(), dims=(0,)),
    empty=Case(normal(0, 3), dims=(0, 1)),
    repeated_axis=Invalid(normal(2, 3), dims=(1, -1)),
    axis_out_of_range=Invalid(normal(3), dims=(1,)),
)

roll_cases = moving_cases(
    roll,
    middle_axis=Case(normal(2, 5, 3), shifts=2, dims=1),
    several_axes=Case(normal(4, 5), shifts=(-1, 1), dims=(-1, 0)),
    flattened=Case(normal(3, 4), shifts=5),
    partial_block=Case(normal(2, 1031), shifts=-7, dims=-1),
    more_than_a_turn=Case(normal(5, 2), shifts=-13, dims=0),
    same_axis_twice=Case(normal(2, 7), shifts=(1, 2), dims=(1, 1)),
    no_shift=Case(normal(2, 3), shifts=0, dims=1),
    zero_dim=Case(normal(), shifts=1),
    empty=Case(normal(0, 3), shifts=1, dims=0),
    unpaired=Invalid(normal(2, 3), shifts=(1, 1), dims=(0,)),
    axis_out_of_range=Invalid(normal(3), shifts=1, dims=1),
)

pixel_shuffle_cases = moving_cases(
    pixel_shuffle,
    batch=Case(normal(2, 8, 3, 2), upscale_factor=2),
    by_three=Case(normal(1, 9, 2, 3), upscale_factor=3),
    unbatched=Case(normal(4, 2, 5), upscale_factor=2),
    two_batch_axes=Case(normal(2, 3, 4, 1, 2), upscale_factor=2),
    by_one=Case(normal(1, 3, 2, 2), upscale_factor=1),
    empty_batch=Case(normal(0, 4, 2, 2), upscale_factor=2),
    channels_do_not_divide=Invalid(normal(1, 6, 2, 2), upscale_factor=2),
    matrix=Invalid(normal(4, 4), upscale_factor=2),
)

pixel_unshuffle_cases = moving_cases(
    pixel_unshuffle,
    batch=Case(normal(2, 2, 6, 4), downscale_factor=2),
    by_three=Case(normal(1, 2, 3, 6), downscale_factor=3),
    unbatched=Case(normal(2, 4, 6), downscale_factor=2),
    two_batch_axes=Case(normal(2, 3, 1, 2, 4), downscale_factor=2),
    by_one=Case(normal(1, 3, 2, 2), downscale_factor=1),
    empty_batch=Case(normal(0, 1, 4, 4), downscale_factor=2),
    size_does_not_divide=Invalid(normal(1, 1, 4, 5), downscale_factor=2),
    matrix=Invalid(normal(4, 4), downscale_factor=2),
)
