from harness import Case, Invalid, cases, masked, normal
from harness.reference.softmaxes import softmax

softmax_cases = cases(
    softmax,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(3, 1031), dim=-1),
    masked_row=Case(masked(normal(4, 8)), dim=-1),
    axis_out_of_range=Invalid(normal(4), dim=2),
)
