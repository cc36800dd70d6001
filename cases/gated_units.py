from harness import Case, Invalid, normal, tied, values
from harness.reference.gated_units import clamped_swiglu, geglu, swiglu

from ._aligned import fast
from ._catalogue import cases

# Past where exp overflows in each dtype, on both sides.
WIDE_GATES = values([-800, -100, -20, -6, -3, -1, 0, 1e-3, 1, 3, 6, 20, 100, 800])

SHARED = {
    "plain": Case(normal(2, 3, 8, std=2), normal(2, 3, 8)),
    "partial_block": Case(normal(2, 1031), normal(2, 1031)),
    "wide_gates": Case(WIDE_GATES, normal(14)),
    "zeros": Case(tied(4, 5), tied(4, 5)),
    "tiny_values": Case(normal(4, 5, std=1e-2), normal(4, 5, std=1e-1)),
    "zero_dim": Case(normal(), normal()),
    "empty": Case(normal(0, 4), normal(0, 4)),
    "aligned": fast(normal(16, 128, std=2), normal(16, 128)),
    "model_like": fast(normal(1, 2, 2048, std=2), normal(1, 2, 2048)),
    "shape_mismatch": Invalid(normal(3, 4), normal(3, 5)),
}

swiglu_cases = cases(swiglu, **SHARED)

geglu_cases = cases(
    geglu,
    tanh=Case(normal(4, 37, std=2), normal(4, 37), approximate="tanh"),
    **SHARED,
    tanh_wide_gates=Case(WIDE_GATES, normal(14), approximate="tanh"),
    unknown_approximation=Invalid(normal(4), normal(4), approximate="sigmoid"),
)

clamped_swiglu_cases = cases(
    clamped_swiglu,
    clamped=Case(normal(4, 37, std=2), normal(4, 37, std=2), alpha=0.75, limit=1.5),
    **SHARED,
    wide_ups=Case(normal(14), WIDE_GATES),
    on_the_limit=Case(tied(4, 5), tied(4, 5), limit=1.0),
)
