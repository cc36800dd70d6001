import math

import numpy as np

from harness import Case, Input, Invalid, normal, positive, tied, with_value
from harness.reference import pooling

from ._catalogue import cases
from ._images import Axes


def distinct(*shape: int) -> Input:
    """Shuffled values of either sign. Up to 256 of them stay apart in every dtype, so that none tie."""
    count = math.prod(shape)
    return Input(lambda rng, _: (rng.permutation(count).reshape(shape) - count // 2 + 0.5) / 32)


def negative(*shape: int) -> Input:
    return distinct(*shape).map(lambda x: x - x.max() - 1 / 32)


def zigzag(*shape: int) -> Input:
    """Any length, with no tie among three neighbours: each place in a cycle of three has its own range."""
    count = math.prod(shape)

    def draw(rng: np.random.Generator, _: object) -> np.ndarray:
        return (np.arange(count) % 3 / 8 + rng.integers(-4, 4, count) / 2).reshape(shape)

    return Input(draw)


def sliding_cases(rank: int, draw) -> dict[str, Case]:
    axes = Axes(rank)
    x = axes.tensor(2, 2, 3, 4, 5, draw=draw)
    return {
        "overlapping": Case(x, kernel_size=axes(2, 2, 3), stride=1),
        "partial_block": Case(
            axes.tensor(1, 1, 1, 1, 1031, draw=zigzag), kernel_size=axes(1, 1, 3), stride=1
        ),
        "default_stride": Case(x, kernel_size=2),
        "stride_beyond_kernel": Case(x, kernel_size=axes(1, 1, 2), stride=axes(2, 2, 3)),
        "stride_keeps_the_shape": Case(x, kernel_size=2, stride=axes(2, 2, 3)),
        "ceil_mode": Case(x, kernel_size=axes(2, 3, 2), ceil_mode=True),
        "ceil_mode_drops_window_in_padding": Case(x, kernel_size=2, padding=1, ceil_mode=True),
        "whole_input": Case(x, kernel_size=axes(3, 4, 5)),
        "unbatched": Case(axes.tensor(3, 3, 4, 5, draw=draw), kernel_size=3, stride=2, padding=1),
        "empty_batch": Case(axes.tensor(0, 2, 2, 4, 4), kernel_size=2),
        "kernel_beyond_input": Invalid(x, kernel_size=7),
        "padding_beyond_half_kernel": Invalid(x, kernel_size=2, padding=2),
    }


def max_pool_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    x, ties = axes.tensor(1, 2, 3, 5, 8, draw=distinct), axes.tensor(1, 1, 2, 2, 6, draw=tied)
    crossed = {
        "kernel_size": axes(2, 2, 3),
        "stride": axes(1, 3, 2),
        "padding": axes(0, 1, 1),
        "ceil_mode": True,
    }
    crossed["dilation"] = axes(2, 1, 2)
    return {
        "everything_crossed": Case(x, **crossed),
        **sliding_cases(rank, distinct),
        "padding_loses_to_negatives": Case(
            axes.tensor(1, 2, 2, 4, 6, draw=negative), kernel_size=3, stride=2, padding=1
        ),
        "dilated": Case(x, kernel_size=2, stride=1, dilation=2),
        "masked_elements": Case(with_value(x, -np.inf, np.s_[..., ::2]), kernel_size=2),
        "ties": Case(ties.map(np.sign), kernel_size=axes(2, 2, 3), stride=axes(1, 1, 2)),
        "indices": Case(x, **crossed, return_indices=True),
        "indices_of_ties": Case(ties.map(np.sign), kernel_size=2, stride=1, padding=1, return_indices=True),
    }


def avg_pool_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    x = axes.tensor(2, 2, 3, 4, 6)
    padded = {"kernel_size": axes(2, 3, 3), "stride": axes(1, 2, 2), "padding": axes(0, 1, 1)}
    overridden = {
        "divisor_override": Case(x, kernel_size=2, divisor_override=3),
        "divisor_override_crossed": Case(
            x, **padded, ceil_mode=True, count_include_pad=False, divisor_override=5
        ),
        "zero_divisor": Invalid(x, kernel_size=2, divisor_override=0),
    }
    return {
        "ceil_mode_padding_not_counted": Case(x, **padded, ceil_mode=True, count_include_pad=False),
        "ceil_mode_padding_counted": Case(x, **padded, ceil_mode=True),
        **sliding_cases(rank, normal),
        "padding_not_counted": Case(x, **padded, count_include_pad=False),
        "long_positive_window": Case(
            axes.tensor(1, 2, 1, 1, 1031, draw=positive), kernel_size=axes(1, 1, 1031)
        ),
        **(overridden if rank > 1 else {}),
    }


def adaptive_cases(rank: int, draw) -> dict[str, Case]:
    axes = Axes(rank)
    x = axes.tensor(2, 2, 3, 4, 5, draw=draw)
    kept = {"one_axis_kept": Case(x, output_size=axes(2, None, 3))}
    return {
        "uneven_windows": Case(axes.tensor(1, 2, 3, 5, 7, draw=draw), output_size=axes(2, 3, 4)),
        "global": Case(x, output_size=1),
        "partial_block": Case(axes.tensor(1, 1, 1, 1, 1031, draw=zigzag), output_size=axes(1, 1, 600)),
        "even_windows": Case(axes.tensor(2, 2, 2, 4, 6, draw=draw), output_size=2),
        "more_outputs_than_inputs": Case(axes.tensor(1, 2, 2, 2, 3, draw=draw), output_size=axes(3, 2, 7)),
        **(kept if rank > 1 else {}),
        "unbatched": Case(axes.tensor(3, 3, 4, 5, draw=draw), output_size=axes(1, 3, 2)),
        "empty_batch": Case(axes.tensor(0, 2, 3, 4, 5), output_size=2),
        "negative_size": Invalid(x, output_size=-1),
        "too_many_dimensions": Invalid(axes.tensor(1, 1, 2, 3, 4, 5), output_size=2),
    }


def adaptive_avg_pool_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    long_rows = axes.tensor(1, 2, 1, 1, 1031, draw=positive)
    return adaptive_cases(rank, normal) | {
        "long_positive_windows": Case(long_rows, output_size=axes(1, 1, 2))
    }


def adaptive_max_pool_cases(rank: int) -> dict[str, Case]:
    axes = Axes(rank)
    ties = axes.tensor(1, 1, 2, 2, 7, draw=tied).map(np.sign)
    return adaptive_cases(rank, distinct) | {
        "all_negative": Case(axes.tensor(1, 2, 3, 4, 5, draw=negative), output_size=2),
        "ties": Case(ties, output_size=axes(1, 1, 2)),
        "indices": Case(
            axes.tensor(2, 2, 3, 4, 5, draw=distinct), output_size=axes(2, 3, 3), return_indices=True
        ),
        "indices_of_ties": Case(ties, output_size=axes(1, 2, 3), return_indices=True),
    }


max_pool1d_cases = cases(pooling.max_pool1d, **max_pool_cases(1))
max_pool2d_cases = cases(pooling.max_pool2d, **max_pool_cases(2))
max_pool3d_cases = cases(pooling.max_pool3d, **max_pool_cases(3))
avg_pool1d_cases = cases(pooling.avg_pool1d, **avg_pool_cases(1))
avg_pool2d_cases = cases(pooling.avg_pool2d, **avg_pool_cases(2))
avg_pool3d_cases = cases(pooling.avg_pool3d, **avg_pool_cases(3))
adaptive_avg_pool1d_cases = cases(pooling.adaptive_avg_pool1d, **adaptive_avg_pool_cases(1))
adaptive_avg_pool2d_cases = cases(pooling.adaptive_avg_pool2d, **adaptive_avg_pool_cases(2))
adaptive_avg_pool3d_cases = cases(pooling.adaptive_avg_pool3d, **adaptive_avg_pool_cases(3))
adaptive_max_pool1d_cases = cases(pooling.adaptive_max_pool1d, **adaptive_max_pool_cases(1))
adaptive_max_pool2d_cases = cases(pooling.adaptive_max_pool2d, **adaptive_max_pool_cases(2))
adaptive_max_pool3d_cases = cases(pooling.adaptive_max_pool3d, **adaptive_max_pool_cases(3))

lp_pool2d_cases = cases(
    pooling.lp_pool2d,
    overlapping=Case(normal(2, 2, 4, 5), norm_type=2, kernel_size=(2, 3), stride=1),
    fractional_power=Case(positive(1, 2, 5, 6), norm_type=1.5, kernel_size=2),
    partial_block=Case(normal(1, 1, 2, 1031), norm_type=2, kernel_size=2, stride=1),
    sum_pooling=Case(normal(1, 2, 4, 6), norm_type=1, kernel_size=2, stride=(1, 2)),
    cubes=Case(positive(2, 5, 7), norm_type=3, kernel_size=2, stride=3),
    ceil_mode=Case(normal(1, 2, 5, 5), norm_type=2, kernel_size=2, ceil_mode=True),
    single_zeros=Case(with_value(normal(1, 2, 4, 4), 0, np.s_[..., ::2, ::2]), norm_type=2, kernel_size=2),
    window_of_zeros=Case(with_value(normal(1, 1, 2, 6), 0, np.s_[..., :2]), norm_type=2, kernel_size=2),
    empty_batch=Case(normal(0, 2, 4, 4), norm_type=2, kernel_size=2),
    kernel_beyond_input=Invalid(normal(1, 2, 3, 3), norm_type=2, kernel_size=4),
    zero_power=Invalid(normal(1, 2, 4, 4), norm_type=0, kernel_size=2),
)
