import numpy as np

from harness import Case, Invalid, normal
from harness.reference.repeating import broadcast_to, pad, repeat_interleave, tile, unfold_copy

from ._catalogue import moving_cases
from ._moving import MANY, at, not_finite

broadcast_to_cases = moving_cases(
    broadcast_to,
    new_and_stretched_axes=Case(normal(3, 1), size=(2, 3, 4)),
    kept_axes=Case(normal(1, 3, 1, 2), size=(3, -1, 3, -1)),
    many_copies=Case(normal(1, 8), size=(MANY, 8)),
    same_shape=Case(normal(2, 3), size=(2, 3)),
    zero_dim=Case(normal(), size=(2, 3)),
    to_empty=Case(normal(1, 3), size=(0, 3)),
    shape_mismatch=Invalid(normal(2, 3), size=(4, 3)),
    fewer_axes=Invalid(normal(1, 3), size=(3,)),
)

tile_cases = moving_cases(
    tile,
    every_axis=Case(normal(2, 3), dims=(3, 2)),
    new_axis=Case(normal(2, 3), dims=(2, 1, 2)),
    fewer_counts=Case(normal(2, 3, 2), dims=(3,)),
    partial_block=Case(normal(1031), dims=(2,)),
    many_copies=Case(normal(8), dims=(MANY,)),
    zero_dim=Case(normal(), dims=(3,)),
    no_copies=Case(normal(2, 3), dims=(0, 2)),
    empty=Case(normal(0, 3), dims=(2, 2)),
    negative_count=Invalid(normal(3), dims=(-1,)),
)

repeat_interleave_cases = moving_cases(
    repeat_interleave,
    middle_axis=Case(normal(2, 3, 4), repeats=2, dim=1),
    counts=Case(normal(4, 4), repeats=at([2, 0, 3, 1]), dim=-1),
    flattened=Case(normal(2, 3), repeats=3),
    flattened_counts=Case(normal(2, 2), repeats=at([1, 3, 0, 2], "int32")),
    one_count_for_all=Case(normal(3, 2), repeats=at([2]), dim=0),
    partial_block=Case(normal(1031), repeats=2, dim=0),
    many_copies=Case(normal(8), repeats=MANY, dim=0),
    zero_dim=Case(normal(), repeats=3),
    no_copies=Case(normal(2, 3), repeats=0, dim=1),
    empty_batch=Case(normal(0, 3), repeats=2, dim=1),
    counts_mismatch=Invalid(normal(3), repeats=at([1, 2]), dim=0),
    negative_count=Invalid(normal(2), repeats=at([2, -1]), dim=0),
)


def from_the_edges(mode, widest):
    """Cases for a mode that reads the padding from the input, which it can for `widest` of 4 elements."""
    named = {
        "1d": Case(normal(2, 3, 5), pad=(3, 1), mode=mode),
        "3d": Case(normal(1, 2, 3, 3, 4), pad=(2, 1, 0, 1, 1, 0), mode=mode),
        "unbatched": Case(normal(2, 4, 4), pad=(0, 2, 1, 0), mode=mode),
        "widest": Case(normal(1, 2, 4), pad=(widest, widest), mode=mode),
        "cropped": Case(normal(1, 2, 5, 6), pad=(-1, 2, 1, -2), mode=mode),
        "partial_block": Case(normal(1, 1, 1031), pad=(2, 5), mode=mode),
        "empty_batch": Case(normal(0, 2, 4), pad=(1, 2), mode=mode),
        "with_value": Invalid(normal(1, 2, 4), pad=(1, 1), mode=mode, value=1.0),
    }
    return {f"{mode}_{name}": case for name, case in named.items()}


pad_cases = moving_cases(
    pad,
    constant=Case(normal(2, 3, 4), pad=(1, 2, 3, 0), value=1),
    reflect=Case(normal(2, 2, 4, 5), pad=(3, 1, 1, 2), mode="reflect"),
    circular=Case(normal(2, 2, 4, 5), pad=(3, 1, 1, 2), mode="circular"),
    replicate=Case(normal(2, 2, 4, 5), pad=(3, 1, 1, 2), mode="replicate"),
    zeros_on_every_axis=Case(normal(2, 3, 2), pad=(1, 0, 0, 2, 1, 1)),
    constant_infinity=Case(not_finite(2, 4), pad=(2, 1), value=-np.inf),
    constant_cropped=Case(normal(4, 5), pad=(-2, 1, 1, -1), value=0.5),
    constant_cropped_away=Case(normal(2, 3), pad=(-1, -2)),
    constant_partial_block=Case(normal(1031), pad=(2, 5)),
    constant_empty_axis=Case(normal(2, 0), pad=(1, 2), value=2),
    no_widths=Case(normal(2, 3), pad=(0, 0)),
    **from_the_edges("reflect", 3) | from_the_edges("replicate", 6) | from_the_edges("circular", 4),
    replicate_one_element=Case(normal(1, 2, 1), pad=(2, 1), mode="replicate"),
    replicate_many_times=Case(normal(1, 8, 2), pad=(0, MANY), mode="replicate"),
    reflect_too_wide=Invalid(normal(1, 2, 4), pad=(4, 0), mode="reflect"),
    circular_too_wide=Invalid(normal(1, 2, 4), pad=(5, 0), mode="circular"),
    odd_widths=Invalid(normal(2, 3), pad=(1, 1, 1)),
    too_many_widths=Invalid(normal(3), pad=(1, 1, 1, 1)),
    unknown_mode=Invalid(normal(1, 2, 4), pad=(1, 1), mode="mirror"),
)

unfold_copy_cases = moving_cases(
    unfold_copy,
    overlapping=Case(normal(2, 8, 3), dimension=1, size=3, step=2),
    with_gaps=Case(normal(2, 9), dimension=-1, size=2, step=3),
    partial_block=Case(normal(1031), dimension=0, size=2, step=1),
    side_by_side=Case(normal(4, 4), dimension=0, size=2, step=2),
    whole_axis=Case(normal(2, 4), dimension=1, size=4, step=3),
    size_one=Case(normal(5, 2), dimension=-2, size=1, step=2),
    empty_batch=Case(normal(0, 4), dimension=1, size=2, step=1),
    size_above_length=Invalid(normal(4), dimension=0, size=5, step=1),
    zero_step=Invalid(normal(4), dimension=0, size=2, step=0),
    axis_out_of_range=Invalid(normal(4), dimension=1, size=2, step=1),
)
