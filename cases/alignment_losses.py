import numpy as np

from harness import Case, Invalid, indices, normal, values
from harness.reference.alignment_losses import ctc_loss

from ._catalogue import cases
from ._rows import log_probabilities


def integers(*rows):
    return [values(row, "int64") for row in rows]


def folded(*args, **kwargs):
    return Case(*args, **kwargs).not_derivative("the backward of a log_softmax is folded into the gradient")


# Targets, input lengths and target lengths. A repeated label needs a blank in between.
PADDED = integers([[1, 2, 2], [3, 1, 0], [2, 0, 0]], [6, 4, 5], [3, 2, 1])

ctc_loss_cases = cases(
    ctc_loss,
    padded=folded(log_probabilities(6, 3, 4), *PADDED),
    single_step=folded(values(np.full((1, 1, 4), np.log(0.25))), *integers([[1]], [1], [1]), reduction="sum"),
    last_blank=folded(
        log_probabilities(5, 2, 4), *integers([[0, 1], [2, 2]], [5, 4], [2, 2]), blank=3, reduction="none"
    ),
    concatenated=folded(log_probabilities(5, 2, 4), *integers([1, 3, 1, 2], [5, 3], [3, 1]), reduction="sum"),
    empty_target=folded(log_probabilities(4, 2, 3), *integers([[1, 2], [0, 0]], [4, 3], [2, 0])),
    single_path=folded(log_probabilities(3, 1, 3), *integers([[1, 1]], [3], [2]), reduction="none"),
    impossible=folded(
        log_probabilities(3, 2, 3), *integers([[1, 1], [1, 2]], [2, 3], [2, 2]), zero_infinity=True
    ),
    unnormalized=folded(normal(6, 3, 4), *PADDED, reduction="none"),
    # The probability of every path underflows, so the recursion must stay in logarithms.
    # So does exp(log_probs), which leaves the derivative itself.
    improbable=Case(normal(6, 3, 4, mean=-150), *PADDED),
    long_target=folded(log_probabilities(37, 1, 5), indices(1, 17, low=1, high=5), *integers([37], [17])),
    unbatched=folded(log_probabilities(4, 3), *integers([2, 1], 4, 2), reduction="none"),
    input_too_long=Invalid(log_probabilities(5, 3, 4), *PADDED),
    blank_out_of_range=Invalid(log_probabilities(6, 3, 4), *PADDED, blank=4),
)
