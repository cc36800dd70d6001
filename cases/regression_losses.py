from harness import Case, Invalid, constant, normal, positive, tied, values
from harness.reference.regression_losses import huber_loss, l1_loss, mse_loss, smooth_l1_loss

from ._catalogue import cases
from ._losses import reduction_cases

SHARED = {
    **reduction_cases(normal, normal),
    "target_gradient": Case(normal(4, 5), normal(4, 5)),
    "broadcast": Case(normal(3, 1, 4), normal(2, 4)),
    "ties": Case(tied(8), tied(8), reduction="none"),
    # The sum of these losses overflows float16, and their mean does not.
    "large_values": Case(normal(1031, std=80), constant(normal(1031))),
    "tiny_values": Case(normal(4, 5, std=1e-2), normal(4, 5, std=1e-2), reduction="none"),
    "shape_mismatch": Invalid(normal(4, 5), normal(4, 3)),
}
WEIGHTED = {
    "weighted": Case(normal(4, 5), normal(4, 5), weight=positive(4, 5)),
    "weighted_unreduced": Case(normal(6), normal(6), weight=positive(6), reduction="none"),
    "weight_mismatch": Invalid(normal(4, 5), normal(4, 5), weight=positive(5)),
}
AROUND_HALF = values([-2, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 2]), values([0] * 9)

mse_loss_cases = cases(mse_loss, **SHARED, **WEIGHTED)
l1_loss_cases = cases(l1_loss, **SHARED, **WEIGHTED)

smooth_l1_loss_cases = cases(
    smooth_l1_loss,
    wide_beta=Case(normal(4, 5, std=2), normal(4, 5), beta=2.5),
    **SHARED,
    at_threshold=Case(*AROUND_HALF, beta=0.5, reduction="none"),
    zero_beta=Case(normal(4, 5), normal(4, 5), beta=0.0, reduction="sum"),
    negative_beta=Invalid(normal(4), normal(4), beta=-1.0),
)

huber_loss_cases = cases(
    huber_loss,
    wide_delta=Case(normal(4, 5, std=2), normal(4, 5), delta=2.5),
    **SHARED,
    **WEIGHTED,
    at_threshold=Case(*AROUND_HALF, delta=0.5, reduction="none"),
    zero_delta=Invalid(normal(4), normal(4), delta=0.0),
)
