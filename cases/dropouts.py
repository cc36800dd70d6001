from harness import Case, Invalid, nonzero, tied
from harness.reference.dropouts import dropout, native_dropout

from ._catalogue import cases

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

native_dropout_cases = cases(
    native_dropout,
    partial_block=Case(nonzero(4, 1031), p=0.2, train=True),
    # Only the mask tells whether a zero was kept.
    zeros=Case(tied(2, 3, 67), p=0.5, train=None),
    evaluation=Case(nonzero(4, 5), p=0.3, train=False),
    aligned=Case(nonzero(16, 128), p=0.1, train=True),
    nothing_dropped=Case(nonzero(4, 5), p=0.0, train=True),
    all_dropped=Case(nonzero(4, 5), p=1.0, train=True),
    empty=Case(nonzero(0, 3), p=0.5, train=True),
    p_above_one=Invalid(nonzero(4), p=1.5, train=True),
)
