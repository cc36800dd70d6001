from functools import partial

import numpy as np

from harness import Case, Invalid, normal, tied, uniform
from harness.reference import activations

from ._catalogue import cases
from ._pointwise import TINY, among, floats, sweep, unary_cases

wide_normal = partial(normal, std=3.0)

EVERY_BRANCH = sweep(-9, 9)
# exp overflows at 11.1 in float16, at 88.8 in float32 and bfloat16, and at 710 in float64.
OVERFLOWING = among(-800, -200, -95, -30, -12, 12, 30, 95, 200, 800)
ZEROS = among(0.0, -0.0)
SATURATING = {"large": floats(OVERFLOWING), "tails": floats(EVERY_BRANCH), "zeros": floats(ZEROS)}

sigmoid_cases = unary_cases(activations.sigmoid, **SATURATING)
tanh_cases = unary_cases(activations.tanh, **SATURATING, tiny=TINY)
logsigmoid_cases = unary_cases(activations.logsigmoid, **SATURATING, masked=floats(among(-1e4)))
silu_cases = unary_cases(activations.silu, **SATURATING, tiny=TINY)
mish_cases = unary_cases(activations.mish, **SATURATING, tiny=TINY)
softsign_cases = unary_cases(activations.softsign, **SATURATING, tiny=TINY)
tanhshrink_cases = unary_cases(activations.tanhshrink, wide_normal, **SATURATING)

gelu_cases = unary_cases(
    activations.gelu,
    tanh=floats(sweep(-5, 5, 131), approximate="tanh"),
    **SATURATING,
    tanh_large=floats(OVERFLOWING, approximate="tanh"),
    tiny=TINY,
    unknown_approximation=Invalid(normal(4), approximate="fast"),
)
softplus_cases = unary_cases(
    activations.softplus,
    beta_and_threshold=floats(sweep(-3, 3), beta=2.0, threshold=1.5),
    **SATURATING,
    small_beta=floats(sweep(-60, 120), beta=0.25),
    negative_beta=floats(EVERY_BRANCH, beta=-1.5),
    low_threshold=floats(sweep(-3, 4), threshold=1.0),
)

relu_cases = unary_cases(
    activations.relu, zeros=Case(tied(4, 6)), large=floats(among(-np.inf, -6e4, 6e4)), tiny=TINY
)
relu6_cases = unary_cases(
    activations.relu6,
    partial(normal, mean=2.0, std=4.0),
    kinks=floats(among(0, 6)),
    branches=floats(EVERY_BRANCH),
)
leaky_relu_cases = unary_cases(
    activations.leaky_relu,
    slope=floats(EVERY_BRANCH, negative_slope=0.2),
    steeper_than_one=floats(EVERY_BRANCH, negative_slope=2.5),
    negative_slope=floats(EVERY_BRANCH, negative_slope=-0.5),
    all_negative=floats(sweep(-9, -1)),
    zeros=floats(ZEROS, negative_slope=0.2),
)
prelu_cases = cases(
    activations.prelu,
    per_channel=Case(normal(2, 3, 4, 5), normal(3)),
    shared=Case(normal(3, 4, 5), normal(1)),
    partial_block=Case(normal(1031, 2), normal(2)),
    channels_equal_to_other_sizes=Case(normal(4, 4, 4), normal(4)),
    vector=Case(normal(17), uniform(1, low=0.1, high=0.4)),
    zero_dim_weight=Case(normal(3, 4), normal()),
    zero_dim=Case(uniform(low=-2, high=-1), normal(1)),
    zeros=Case(tied(4, 3), normal(3)),
    empty=Case(normal(0, 3), normal(3)),
    wrong_channel_count=Invalid(normal(2, 3, 4), normal(4)),
    matrix_weight=Invalid(normal(2, 3), normal(1, 3)),
)

elu_cases = unary_cases(
    activations.elu,
    alpha=floats(sweep(-5, 3), alpha=1.75),
    **SATURATING,
    negative_alpha=floats(sweep(-5, 3), alpha=-0.5),
    kink=floats(ZEROS, alpha=0.5),
)
selu_cases = unary_cases(activations.selu, **SATURATING)
celu_cases = unary_cases(
    activations.celu,
    alpha=floats(sweep(-5, 3), alpha=1.75),
    **SATURATING,
    small_alpha=floats(sweep(-2, 30), alpha=0.25),
    zero_alpha=Invalid(normal(4), alpha=0.0),
)
glu_cases = cases(
    activations.glu,
    last_axis=Case(normal(3, 4, 10)),
    middle_axis=Case(normal(4, 6, 4), dim=1),
    partial_block=Case(normal(2 * 1031)),
    first_axis=Case(normal(4, 6), dim=0),
    negative_axis=Case(normal(3, 2, 6), dim=-2),
    large_gates=Case(OVERFLOWING.map(lambda gate: np.stack([np.cos(gate), gate])), dim=0),
    empty=Case(normal(0, 4)),
    odd_size=Invalid(normal(4, 5)),
    axis_out_of_range=Invalid(normal(4, 6), dim=2),
    zero_dim=Invalid(normal()),
)

hardtanh_cases = unary_cases(
    activations.hardtanh,
    both_bounds=floats(sweep(-4, 4), min_val=-2.5, max_val=0.5),
    positive_bounds=floats(sweep(-1, 4), min_val=0.5, max_val=3.0),
    kinks=floats(among(-1, 1)),
    crossed_bounds=Invalid(normal(4), min_val=1.0, max_val=-1.0),
)
HARD = {"branches": floats(sweep(-5, 5)), "kinks": floats(among(-3, 0, 3)), "large": floats(OVERFLOWING)}
hardsigmoid_cases = unary_cases(activations.hardsigmoid, **HARD)
hardswish_cases = unary_cases(activations.hardswish, **HARD)

SHRINK = {"lambd": floats(sweep(-3, 3), lambd=1.25), "on_the_edges": floats(among(-0.5, 0, 0.5))}
hardshrink_cases = unary_cases(activations.hardshrink, **SHRINK)
softshrink_cases = unary_cases(
    activations.softshrink, **SHRINK, negative_lambd=Invalid(normal(4), lambd=-0.5)
)
threshold_cases = unary_cases(
    activations.threshold,
    required={"threshold": 0.25, "value": -2.0},
    value_above_threshold=floats(sweep(-3, 3), threshold=-1.0, value=4.0),
    on_the_threshold=floats(among(0.5), threshold=0.5, value=0.0),
)
