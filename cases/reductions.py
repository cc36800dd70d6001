import numpy as np

from harness import Case, Input, Invalid, masked, nonzero, normal, positive, uniform, values, with_value
from harness.model.dtypes import COMPLEX, FLOATS, HALVES, WIDE_FLOATS
from harness.reference import reductions as ops

from ._catalogue import cases
from ._reducing import along_one_axis, along_several_axes, beyond_exp, distinct, near_one, picking_extremes


def with_nans(*shape: int) -> Input:
    """Every third element is NaN, but never the first."""
    return normal(*shape).map(lambda x: np.where(np.arange(x.size).reshape(shape) % 3 == 1, np.nan, x))


def long_with_nans() -> Input:
    return with_value(positive(4099), np.nan, np.s_[5::7])


sum_cases = cases(
    ops.sum_,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1),
    # A running total in half precision stops growing long before the end.
    long_positive=Case(positive(4099)),
    long_first_axis=Case(positive(1031, 2), dim=0).only(*FLOATS),
    all_axes=Case(normal(3, 4, 2)),
    **along_several_axes(),
    empty_axis=Case(normal(3, 0), dim=1),
    beyond_32_bits=Case(values([2**30, 2**30, 2**30, 1])).only("int64", "int32"),
    infinities=Case(values([[1, np.inf, 2], [-np.inf, 3, np.inf], [1, 2, 4]]), dim=1).only(*FLOATS),
)

mean_cases = cases(
    ops.mean,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1),
    long_positive=Case(positive(4099)),
    long_first_axis=Case(positive(1031, 2), dim=0).only(*FLOATS),
    # The sum and the count both overflow float16, and a gradient of 1e-5 fits under any fixed tolerance.
    tiny_gradient=Case(positive(70001)).only("float32", *HALVES),
    all_axes=Case(normal(3, 4, 2)),
    **along_several_axes(),
    empty_axis=Case(normal(3, 0), dim=1),
)


def skipping_nans() -> dict[str, Case]:
    return {
        "middle_axis": Case(with_nans(2, 5, 4), dim=1).only(*FLOATS),
        "long_positive": Case(long_with_nans()).only(*FLOATS),
        "nan_row": Case(with_value(with_nans(3, 4), np.nan, 1), dim=-1).only(*FLOATS),
        "nans_in_two_axes": Case(with_nans(2, 4, 5), dim=(0, -1), keepdim=True).only(*FLOATS),
        "infinity_is_kept": Case(values([[1, np.inf, np.nan], [2, np.nan, 3]]), dim=1).only(*FLOATS),
        **along_several_axes(),
    }


nansum_cases = cases(ops.nansum, **skipping_nans(), empty_axis=Case(normal(3, 0), dim=1))
nanmean_cases = cases(ops.nanmean, **skipping_nans())

prod_cases = cases(
    ops.prod,
    middle_axis=Case(nonzero(2, 4, 3), dim=1),
    one_zero=Case(values([2, 0, 3])),
    zeros_by_row=Case(values([[2, 0, 3, -1], [0, 5, 0, 2], [3, -2, 1, 2], [2, 3, -2, 0]]), dim=1),
    two_zeros=Case(values([2, 0, 3, 0])),
    zero_in_first_axis=Case(with_value(nonzero(3, 4), 0, np.s_[0, 1]), dim=0, keepdim=True),
    all_axes=Case(nonzero(2, 3)),
    partial_block=Case(near_one(2, 1031), dim=-1).only(*WIDE_FLOATS, *COMPLEX),
    past_one_vector=Case(near_one(2, 35), dim=-1).only(*HALVES),
    **along_one_axis(nonzero),
    empty_axis=Case(normal(3, 0), dim=1),
    wide_range=Case(values([1e12, -2e-12, 3, 5e-9])).only(*WIDE_FLOATS, "bfloat16"),
)


def extremes(sign: int) -> dict[str, Case]:
    return {
        **picking_extremes(sign),
        "all_axes": Case(distinct(3, 4, 2)),
        "tie_across_axes": Case(values(sign * np.array([[2, 1, 2], [0, 2, -1]]))),
        **along_several_axes(distinct),
        "empty_axis": Invalid(normal(3, 0), dim=1),
    }


amax_cases = cases(ops.amax, **extremes(1))
amin_cases = cases(ops.amin, **extremes(-1))


def far_from_zero(*shape: int) -> Input:
    """So far that mean(x**2) - mean(x)**2 cancels, yet near enough for the dtype to hold the spread."""
    return Input(lambda rng, dtype: rng.normal(6 if dtype.half else 1000, 1, shape))


def moments() -> dict[str, Case]:
    return {
        "middle_axis": Case(normal(2, 5, 3), dim=1),
        "shifted": Case(far_from_zero(3, 67), dim=-1),
        "uncorrected": Case(normal(4, 3, 2), dim=(0, 2), correction=0),
        "partial_block": Case(normal(2, 1031, mean=1), dim=-1),
        "long_positive": Case(positive(4099)).only(*FLOATS),
        "fractional_correction": Case(normal(3, 6), dim=1, correction=2.5, keepdim=True),
        "all_axes": Case(normal(3, 4, 2)),
        "constant_row": Case(with_value(normal(3, 4), 0.5, 1), dim=1),
        # The sum of squares overflows float16, though the variance does not.
        "large": Case(normal(2, 67, std=100), dim=-1),
        "tiny": Case(normal(2, 9, std=1e-9), dim=-1).only(*WIDE_FLOATS, "bfloat16"),
        **along_several_axes(),
        # One element has a variance only without the correction.
        "size_one_axis": Case(normal(3, 1, 2), dim=1, correction=0),
        "zero_dim": Case(normal(), dim=0, correction=0),
    }


var_cases = cases(ops.var, **moments())
std_cases = cases(ops.std, **moments())
var_mean_cases = cases(ops.var_mean, **moments())
std_mean_cases = cases(ops.std_mean, **moments())

logsumexp_cases = cases(
    ops.logsumexp,
    middle_axis=Case(normal(2, 5, 3), dim=1),
    partial_block=Case(normal(2, 1031), dim=-1),
    masked=Case(masked(normal(4, 8)), dim=-1).only(*FLOATS),
    fully_masked_row=Case(with_value(normal(3, 4), -np.inf, 1), dim=1).only(*FLOATS),
    large=Case(beyond_exp(1, 3, 6), dim=1).only(*WIDE_FLOATS, "float16"),
    very_negative=Case(beyond_exp(-1, 3, 6), dim=1).only(*WIDE_FLOATS, "float16"),
    long_flat=Case(uniform(4099, low=-0.5, high=0), dim=0).only(*FLOATS),
    **along_several_axes(),
    empty_axis=Case(normal(3, 0), dim=1),
)

trace_cases = cases(
    ops.trace,
    square=Case(normal(4, 4)),
    tall=Case(normal(5, 3)),
    wide=Case(normal(3, 5)),
    long_positive=Case(positive(67, 67)).only(*FLOATS),
    one_element=Case(normal(1, 1)),
    empty=Case(normal(0, 3)),
    batched=Invalid(normal(2, 3, 3)),
)
