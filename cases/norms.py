import numpy as np

from harness import Case, Invalid, constant, normal, positive, uniform, with_value
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.norms import (
    add_rms_norm,
    batch_norm,
    batch_norm_update,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)

from ._aligned import FAST_DTYPES, fast
from ._catalogue import cases
from ._rows import late_peak, scaled_rows, zero_row


def affine(*shape):
    return {"weight": normal(*shape), "bias": normal(*shape)}


def tiny(*shape):
    """A variance of about 1e-5, so that the size and the place of eps both matter."""
    return normal(*shape, std=3e-3)


def huge(*shape):
    """Values whose squares overflow float16."""
    return normal(*shape, std=300)


def shifted(*shape):
    """Far from zero, where a variance taken as E[x^2] - E[x]^2 cancels. Half precision cannot hold these."""
    return normal(*shape, mean=2000)


def row_norm_cases(parameters, **usual):
    """What layer_norm and rms_norm share. `usual` holds arguments that every case passes."""

    def over(x, *shape, **changed):
        return Case(x, normalized_shape=shape, **parameters(*shape), **(usual | changed))

    return {
        "affine": over(normal(2, 3, 8, mean=0.5), 8),
        "partial_block": over(normal(3, 1031, mean=1), 1031),
        "tiny_variance": over(tiny(4, 8), 8),
        "plain": Case(normal(4, 7), normalized_shape=(7,), **usual),
        "two_axes": over(normal(2, 3, 5), 3, 5),
        "whole_input": over(normal(9), 9),
        "large_eps": over(normal(4, 8), 8, eps=0.5),
        "large_values": over(huge(4, 8), 8),
        "mixed_scales": over(scaled_rows(normal(4, 8), 1, 1e-2, 30, 0.2), 8),
        "zero_row": over(zero_row(normal(3, 8)), 8),
        "zero_weight": Case(normal(4, 6), normalized_shape=(6,), weight=zero_row(normal(6)), **usual),
        "late_peak": over(late_peak(2, 263, peak=30), 263),
        "long_row": Case(uniform(1, 4099, low=0.5, high=2.5), normalized_shape=(4099,), **usual),
        "many_rows": over(normal(1031, 4), 4),
        "single_feature": over(normal(4, 1), 1, eps=0.5),
        "empty_batch": over(normal(0, 8), 8),
        "aligned": over(normal(16, 128, mean=0.5), 128).only(*FAST_DTYPES),
        "head_64": over(normal(2, 8, 2, 64), 64).only(*FAST_DTYPES),
        "model_like": over(normal(2, 2, 1024, mean=0.5), 1024).only(*FAST_DTYPES),
        "shape_mismatch": Invalid(normal(4, 8), normalized_shape=(7,), **usual),
        "weight_mismatch": Invalid(normal(4, 8), normalized_shape=(8,), weight=normal(7), **usual),
    }


layer_norm_cases = cases(
    layer_norm,
    **row_norm_cases(affine),
    bias_only=Case(normal(4, 6), normalized_shape=(6,), bias=normal(6)),
    shifted=Case(shifted(4, 33), normalized_shape=(33,), **affine(33)).only(*WIDE_FLOATS),
    constant_row=Case(with_value(normal(3, 7), 30.1, np.s_[0]), normalized_shape=(7,)).only(*WIDE_FLOATS),
)

rms_norm_cases = cases(
    rms_norm,
    **row_norm_cases(lambda *shape: {"weight": normal(*shape)}, eps=1e-5),
    # So large that no dtype's machine epsilon matters, in the variants too.
    default_eps=Case(normal(4, 8, std=30), normalized_shape=(8,)).assuming(
        lambda x, **_: ((x * x).mean(-1) > 1).all()
    ),
)

add_rms_norm_cases = cases(
    add_rms_norm,
    plain=Case(normal(2, 3, 8), normal(2, 3, 8), normal(8)),
    partial_block=Case(normal(3, 1031), normal(3, 1031, mean=1), normal(1031)),
    tiny_variance=Case(tiny(4, 8), tiny(4, 8), normal(8), eps=1e-5),
    large_eps=Case(normal(4, 8), normal(4, 8), normal(8), eps=1.0),
    large_residual=Case(normal(4, 8), huge(4, 8), normal(8)),
    aligned=fast(normal(16, 128), normal(16, 128), normal(128)),
    model_like=fast(normal(2, 2, 1024), normal(2, 2, 1024), normal(1024)),
    empty_batch=Case(normal(0, 8), normal(0, 8), normal(8)),
    weight_mismatch=Invalid(normal(4, 8), normal(4, 8), normal(7)),
)


def channel_norm_cases(make):
    """What the norms over [batch, 4 channels, ...] share; `make(x, **arguments)` gives a Case."""
    return {
        "affine": make(normal(2, 4, 3, 5, mean=0.5), **affine(4)),
        "partial_block": make(normal(1, 4, 1031, mean=1), **affine(4)),
        "tiny_variance": make(tiny(2, 4, 6), **affine(4)),
        "plain": make(normal(3, 4, 5)),
        "weight_only": make(normal(2, 4, 5), weight=zero_row(normal(4))),
        "bias_only": make(normal(2, 4, 5), bias=normal(4)),
        "three_spatial_axes": make(normal(2, 4, 2, 3, 2), **affine(4)),
        "large_eps": make(normal(2, 4, 5), **affine(4), eps=0.5),
        "large_values": make(huge(2, 4, 5), **affine(4)),
        "shifted": make(shifted(2, 4, 17), **affine(4)).only(*WIDE_FLOATS),
        "zero_channels": make(with_value(normal(2, 4, 5), 0.0, np.s_[:, :2]), **affine(4)),
        "many_samples": make(normal(263, 4, 4), **affine(4)),
    }


def running(channels, variance=positive):
    return constant(normal(channels)), constant(variance(channels))


group_norm_cases = cases(
    group_norm,
    **channel_norm_cases(lambda x, **arguments: Case(x, num_groups=2, **arguments)),
    three_groups=Case(normal(2, 6, 5), num_groups=3, **affine(6)),
    one_group=Case(normal(2, 3, 5), num_groups=1, **affine(3)),
    group_per_channel=Case(normal(2, 3, 5), num_groups=3, **affine(3)),
    no_spatial_axes=Case(normal(3, 10), num_groups=2, **affine(10)),
    empty_batch=Case(normal(0, 4, 3), num_groups=2, **affine(4)),
    aligned=fast(normal(2, 16, 64, mean=0.5), num_groups=4, **affine(16)),
    model_like=fast(normal(1, 64, 4, 16, mean=0.5), num_groups=32, **affine(64)),
    indivisible=Invalid(normal(2, 5, 3), num_groups=2),
    weight_mismatch=Invalid(normal(2, 4, 3), num_groups=2, weight=normal(2)),
)

instance_norm_cases = cases(
    instance_norm,
    **channel_norm_cases(Case),
    tracking=Case(normal(2, 3, 5), *running(3), **affine(3), momentum=0.3),
    running_statistics=Case(normal(2, 3, 5), *running(3), **affine(3), use_input_stats=False),
    running_large_eps=Case(normal(2, 3, 2, 2), *running(3), use_input_stats=False, eps=0.5),
    aligned=fast(normal(2, 16, 64, mean=0.5), **affine(16)),
    model_like=fast(normal(1, 16, 16, 16, mean=0.5), **affine(16)),
    single_position=Invalid(normal(2, 3, 1)),
    no_statistics=Invalid(normal(2, 3, 5), use_input_stats=False),
)

batch_norm_cases = cases(
    batch_norm,
    evaluation=Case(normal(2, 3, 4, 2), *running(3), **affine(3)),
    **channel_norm_cases(lambda x, **arguments: Case(x, None, None, training=True, **arguments)),
    tracking=Case(normal(4, 3, 5), *running(3), **affine(3), training=True, momentum=0.3),
    no_spatial_axes=Case(normal(6, 37), None, None, **affine(37), training=True),
    single_channel=Case(normal(4, 1, 3), None, None, **affine(1), training=True),
    evaluation_plain=Case(normal(1, 5), *running(5), eps=0.5),
    evaluation_tiny_variance=Case(normal(4, 3), *running(3, lambda n: uniform(n, high=2e-5)), **affine(3)),
    empty_batch=Case(normal(0, 3, 2), *running(3), **affine(3)),
    aligned=fast(normal(32, 64, mean=0.5), *running(64), **affine(64), training=True),
    model_like=fast(normal(2, 32, 4, 16, mean=0.5), *running(32), **affine(32), training=True),
    aligned_evaluation=fast(normal(2, 16, 4, 16), *running(16), **affine(16)),
    single_value=Invalid(normal(1, 3), None, None, training=True),
    no_statistics=Invalid(normal(4, 3), None, None),
    statistics_mismatch=Invalid(normal(4, 3), *running(2)),
)

batch_norm_update_cases = cases(
    batch_norm_update,
    # So few values that the unbiased variance, which is the one tracked, is far from the biased one.
    tracking=Case(normal(2, 3, 2, mean=1), *running(3), **affine(3), training=True, momentum=0.7),
    evaluation=Case(normal(2, 3, 4, 2), *running(3), **affine(3)),
    untracked=Case(normal(3, 4, 5), None, None, training=True, eps=0.5),
    partial_block=Case(normal(1, 2, 1031, mean=1), *running(2), training=True),
    shifted=Case(shifted(2, 4, 17), *running(4), training=True, momentum=1.0).only(*WIDE_FLOATS),
    aligned=fast(normal(2, 32, 4, 16, mean=0.5), *running(32), **affine(32), training=True),
)

local_response_norm_cases = cases(
    local_response_norm,
    odd_window=Case(normal(2, 7, 3, 2), size=3, alpha=1.5),
    even_window=Case(normal(2, 7, 3), size=4, alpha=2.0, beta=0.5, k=2.0),
    defaults=Case(normal(2, 7, 3, std=50), size=5),
    window_above_channels=Case(normal(2, 3, 2, 2, 2), size=8, alpha=3.0, beta=1.25),
    single_channel_window=Case(normal(2, 3, 4), size=1, alpha=1.0, k=0.5),
    many_channels=Case(normal(1, 263, 2), size=2, alpha=1.0),
    zeros=Case(zero_row(normal(2, 4, 3)), size=3, alpha=1.0),
    empty_batch=Case(normal(0, 4, 3), size=3),
    aligned=fast(normal(1, 16, 4, 16), size=5, alpha=1.0),
    too_few_axes=Invalid(normal(4, 3), size=2),
)
