import numpy as np

from harness import Case, Invalid, masked, normal, tied
from harness.reference.softmaxes import log_softmax, softmax, softmin, sparsemax

from ._aligned import fast
from ._catalogue import cases
from ._rows import extreme_rows, late_peak, scaled_rows


def softmax_family(op, sign=1):
    """`sign` is -1 for an op that favours the smallest value."""

    def signed(base):
        return base.map(lambda array: sign * array)

    return cases(
        op,
        middle_axis=Case(normal(2, 5, 3), dim=1),
        partial_block=Case(normal(3, 1031), dim=-1),
        masked_row=Case(masked(normal(4, 8), -sign * np.inf), dim=-1),
        first_axis=Case(normal(37, 4), dim=0),
        negative_axis=Case(normal(2, 3, 4, 5), dim=-3),
        # An online kernel meets whole blocks of -inf before its first finite value.
        masked_blocks=Case(masked(normal(2, 2063), -sign * np.inf), dim=-1),
        finite_mask=Case(masked(normal(4, 8), -sign * 3e4), dim=-1),
        extreme_rows=Case(extreme_rows(4, 9), dim=-1),
        wide_range=Case(scaled_rows(normal(4, 9), 1, 60, 1e-3, 5), dim=-1),
        late_peak=Case(signed(late_peak(2, 1031)), dim=1),
        # A block padded with 0 in place of -inf outweighs these rows.
        far_below_zero=Case(signed(normal(3, 37, mean=-6)), dim=-1),
        # A half-precision sum of equal terms stops growing at 256 or 2048.
        flat_long_row=Case(normal(4099, std=0.05), dim=0),
        ties=Case(tied(3, 6), dim=1),
        single_class=Case(normal(4, 1), dim=1),
        zero_dim=Case(normal(), dim=0),
        empty_batch=Case(normal(0, 5), dim=1),
        empty_axis=Case(normal(3, 0), dim=1),
        aligned=fast(normal(16, 128), dim=-1),
        attention_scores=fast(masked(normal(1, 2, 32, 64, std=2), -sign * np.inf), dim=-1),
        wide_aligned=fast(signed(late_peak(2, 4096)), dim=1),
        axis_out_of_range=Invalid(normal(4), dim=2),
    )


softmax_cases = softmax_family(softmax)
log_softmax_cases = softmax_family(log_softmax)
softmin_cases = softmax_family(softmin, sign=-1)

sparsemax_cases = cases(
    sparsemax,
    middle_axis=Case(normal(2, 5, 3, std=0.5), dim=1),
    partial_block=Case(late_peak(3, 1031, peak=3.5), dim=-1),
    masked_row=Case(masked(normal(4, 8, std=0.3)), dim=-1),
    full_support=Case(normal(6, 4, std=0.05), dim=0),
    extreme_rows=Case(extreme_rows(4, 6), dim=-1),
    ties=Case(tied(5, 6), dim=1),
    one_class=Case(normal(3, 1), dim=1),
    empty_batch=Case(normal(0, 4), dim=1),
    no_such_axis=Invalid(normal(3, 4), dim=2),
)
