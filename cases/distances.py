import math

from harness import Case, Invalid, normal, tied, values
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.distances import cosine_similarity, normalize, pairwise_distance

from ._aligned import fast
from ._catalogue import cases
from ._rows import late_peak, scaled_rows, zero_row

# The default eps underflows in float16, and its reciprocal overflows.
WIDE_RANGE = (*WIDE_FLOATS, "bfloat16")

normalize_cases = cases(
    normalize,
    middle_axis=Case(normal(2, 5, 3)),
    partial_block=Case(late_peak(3, 1031, peak=30), dim=-1),
    below_eps=Case(scaled_rows(normal(4, 6), 1, 0.01, 0, 2), eps=0.25),
    one_norm=Case(normal(5, 3), p=1.0, dim=0),
    three_norm=Case(normal(2, 3, 4), p=3.0, dim=-1),
    max_norm=Case(normal(3, 5), p=math.inf),
    two_axes=Case(normal(2, 3, 4), dim=(0, 2)),
    zero_row=Case(zero_row(normal(3, 5))).only(*WIDE_RANGE),
    mixed_scales=Case(scaled_rows(normal(3, 5), 1e-3, 1, 300)),
    ties_and_zeros=Case(values([[2, -2, 0, 1], [0, 0, -1, 0]]), p=1.0),
    empty_batch=Case(normal(0, 4)),
    axis_out_of_range=Invalid(normal(4)),
    aligned=fast(normal(16, 128)),
    head_64=fast(normal(2, 8, 2, 64), dim=-1),
)

cosine_similarity_cases = cases(
    cosine_similarity,
    middle_axis=Case(normal(2, 5, 3), normal(2, 5, 3)),
    partial_block=Case(late_peak(2, 1031, peak=30), late_peak(2, 1031, peak=30), dim=-1),
    all_pairs=Case(normal(3, 1, 5), normal(4, 5), dim=2),
    first_axis=Case(normal(5, 3), normal(5, 3), dim=0),
    broadcast_along_axis=Case(normal(3, 5), normal(3, 1)),
    mixed_scales=Case(scaled_rows(normal(3, 5), 1e-3, 1, 300), scaled_rows(normal(3, 5), 1e-3, 300)),
    zero_row=Case(zero_row(normal(3, 5)), normal(3, 5), eps=0.1),
    below_eps=Case(scaled_rows(normal(4, 6), 1, 0.03), scaled_rows(normal(4, 6), 1, 1, 0.03, 0.03), eps=0.25),
    empty_batch=Case(normal(0, 4), normal(0, 4)),
    shape_mismatch=Invalid(normal(3, 4), normal(3, 5)),
    axis_out_of_range=Invalid(normal(4), normal(4)),
)

pairwise_distance_cases = cases(
    pairwise_distance,
    rows=Case(normal(4, 5), normal(4, 5)),
    partial_block=Case(late_peak(2, 1031, peak=40), normal(2, 1031)),
    all_pairs=Case(normal(3, 1, 5), normal(4, 5), keepdim=True),
    one_norm=Case(normal(4, 5), normal(5), p=1.0),
    three_norm=Case(normal(4, 5), normal(4, 5), p=3.0, eps=0.5, keepdim=True),
    max_norm=Case(normal(3, 5), normal(3, 5), p=math.inf),
    # Only eps gives a direction to the first row.
    coincident=Case(zero_row(normal(3, 4)), zero_row(normal(3, 4))).only(*WIDE_RANGE),
    ties=Case(tied(3, 4), tied(3, 4), p=1.0, eps=0.0),
    large_values=Case(normal(3, 5, std=300), normal(3, 5, std=300)),
    unbatched=Case(normal(5), normal(5)),
    empty_batch=Case(normal(0, 4), normal(0, 4)),
    shape_mismatch=Invalid(normal(3, 4), normal(3, 5)),
)
