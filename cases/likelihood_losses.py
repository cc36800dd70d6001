import numpy as np

from harness import Case, Invalid, constant, indices, masked, normal, positive, uniform, values, with_value
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.likelihood_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    gaussian_nll_loss,
    kl_div,
    multilabel_soft_margin_loss,
    poisson_nll_loss,
    soft_margin_loss,
)

from ._catalogue import cases
from ._losses import bits, reduction_cases, signs
from ._rows import log_probabilities, probabilities


def chances(*shape):
    return uniform(*shape, low=0.05, high=0.95)


def counts(*shape):
    return indices(*shape, high=6, dtype=None)


def weights(*shape):
    return constant(positive(*shape))


# Both signs against both labels, past where exp overflows in each dtype.
LARGE_LOGITS = values([[-800, -100, -15, -1, 0, 2, 15, 100, 800]] * 2)
OPPOSITE_BITS = constant(values([[0] * 9, [1] * 9]))

kl_div_cases = cases(
    kl_div,
    batchmean=Case(log_probabilities(3, 2, 5), constant(probabilities(3, 2, 5)), reduction="batchmean"),
    log_target=Case(log_probabilities(4, 5), log_probabilities(4, 5), reduction="batchmean", log_target=True),
    zero_targets=Case(log_probabilities(4, 6), constant(masked(probabilities(4, 6), 0.0)), reduction="none"),
    **reduction_cases(lambda *shape: normal(*shape, mean=-3), chances),
    target_gradient=Case(log_probabilities(4, 5), probabilities(4, 5), reduction="sum"),
    log_target_unreduced=Case(normal(4, 5), constant(normal(4, 5, std=3)), reduction="none", log_target=True),
    broadcast=Case(log_probabilities(3, 5), probabilities(5), reduction="batchmean"),
    shape_mismatch=Invalid(log_probabilities(4, 5), probabilities(4, 3), reduction="sum"),
)

binary_cross_entropy_cases = cases(
    binary_cross_entropy,
    **reduction_cases(chances, bits),
    soft_targets=Case(chances(4, 5), chances(4, 5)),
    weighted=Case(chances(4, 5), chances(4, 5), weights(5)),
    weighted_unreduced=Case(chances(4, 5), constant(bits(4, 5)), weights(4, 1), reduction="none"),
    near_the_ends=Case(values([1e-4, 1e-7, 0.9999] * 2), constant(values([0, 1] * 3)), reduction="none").only(
        *WIDE_FLOATS
    ),
    saturated=Case(
        values([0, 0, 1, 0.3, 0.6]), constant(values([0, 1, 1, 1, 0])), reduction="none"
    ).not_derivative("there is no derivative at the ends of the domain"),
    shape_mismatch=Invalid(chances(4, 5), chances(5)),
)

binary_cross_entropy_with_logits_cases = cases(
    binary_cross_entropy_with_logits,
    both_weights=Case(normal(4, 5), chances(4, 5), weights(4, 1), pos_weight=weights(5)),
    large_logits=Case(LARGE_LOGITS, OPPOSITE_BITS, reduction="none"),
    **reduction_cases(normal, bits),
    soft_targets=Case(normal(4, 5), chances(4, 5), reduction="sum"),
    weighted=Case(normal(4, 5), constant(bits(4, 5)), weights(5), reduction="none"),
    large_pos_weight=Case(LARGE_LOGITS, OPPOSITE_BITS, reduction="none", pos_weight=weights(9)),
    # A composite of clamp and abs has the wrong slope at exactly zero, where the loss is smooth.
    zero_logits=Case(values([0, 0, 0, 1]), constant(values([0, 1, 0.25, 1])), reduction="sum"),
    shape_mismatch=Invalid(normal(4, 5), chances(5)),
)

multilabel_soft_margin_loss_cases = cases(
    multilabel_soft_margin_loss,
    weighted=Case(normal(4, 5), constant(bits(4, 5)), weights(5)),
    **{name: case for name, case in reduction_cases(normal, bits).items() if name != "zero_dim"},
    soft_targets=Case(normal(4, 5), chances(4, 5), positive(5), reduction="none"),
    weight_gradient=Case(normal(4, 5), constant(bits(4, 5)), positive(5), reduction="sum"),
    large_logits=Case(LARGE_LOGITS, OPPOSITE_BITS, reduction="sum"),
    shape_mismatch=Invalid(normal(4, 5), bits(4, 3)),
)

soft_margin_loss_cases = cases(
    soft_margin_loss,
    **reduction_cases(normal, signs),
    real_targets=Case(normal(4, 5), constant(normal(4, 5)), reduction="none"),
    large_logits=Case(LARGE_LOGITS, OPPOSITE_BITS.map(lambda array: 2 * array - 1), reduction="none"),
    shape_mismatch=Invalid(normal(4, 5), signs(4, 3)),
)

poisson_nll_loss_cases = cases(
    poisson_nll_loss,
    rates=Case(positive(4, 5), positive(4, 5), log_input=False),
    # Stirling's term sets in above a target of 1.
    full=Case(normal(2, 5), values([0.25, 0.75, 1.5, 3, 20]), full=True, reduction="none"),
    **reduction_cases(normal, counts),
    exact_zeros=Case(values([0, 0.5, -1]), values([2, 0, 1])),
    full_counts=Case(positive(5), constant(values([0, 2, 0, 3, 7])), log_input=False, full=True),
    large_eps=Case(
        with_value(positive(6), 0.0, np.s_[0]), positive(6), log_input=False, eps=0.5, reduction="sum"
    ),
    tiny_rates=Case(uniform(6, high=1e-7), constant(counts(6)), log_input=False, reduction="none").only(
        *WIDE_FLOATS
    ),
    broadcast=Case(normal(3, 1, 4), positive(2, 4)),
    shape_mismatch=Invalid(normal(4, 5), counts(4, 3)),
)

gaussian_nll_loss_cases = cases(
    gaussian_nll_loss,
    all_gradients=Case(normal(4, 5), normal(4, 5), positive(4, 5)),
    variance_per_row=Case(normal(4, 4), normal(4, 4), positive(4), full=True, reduction="none"),
    **reduction_cases(normal, normal, positive),
    shared_axis=Case(normal(2, 3, 4), normal(3, 4), positive(2, 1, 4), full=True),
    below_eps=Case(
        normal(6), normal(6), values([0, 0.1, 0.3, 0.75, 1, 2]), eps=0.5, reduction="sum"
    ).not_derivative("the gradient passes straight through the clamp on var"),
    negative_variance=Invalid(normal(3), normal(3), values([1, -1, 1])),
    variance_mismatch=Invalid(normal(4, 5), normal(4, 5), positive(5)),
)
