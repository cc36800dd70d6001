from harness import Case, Invalid, cases, nonzero
from harness.reference.dropouts import dropout

# No input is zero, so that the output shows the whole mask.
dropout_cases = cases(
    dropout,
    partial_block=Case(nonzero(4, 1031), p=0.2),
    default=Case(nonzero(2, 3, 67)),
    evaluation=Case(nonzero(4, 5), p=0.3, training=False),
    mostly_dropped=Case(nonzero(1031), p=0.9),
    nothing_dropped=Case(nonzero(4, 5), p=0.0),
    all_dropped=Case(nonzero(4, 5), p=1.0),
    zero_dim=Case(nonzero(), p=0.25),
    empty=Case(nonzero(0, 3)),
    p_above_one=Invalid(nonzero(4), p=1.5),
    negative_p=Invalid(nonzero(4), p=-0.1),
)
