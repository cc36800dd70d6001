import numpy as np

from harness import Case, Invalid, nonzero, normal, with_value
from harness.model.dtypes import WIDE_FLOATS
from harness.reference.norm_variants import (
    gated_rms_norm,
    global_response_norm,
    modulated_layer_norm,
    weight_norm,
)

from ._aligned import fast
from ._catalogue import cases
from ._rows import late_peak, scaled_rows, zero_row

WEIGHTS = {
    "first_axis": Case(normal(4, 3, 5), nonzero(4, 1, 1)),
    "last_axis": Case(normal(4, 3, 5), nonzero(1, 1, 5)),
    "partial_block": Case(late_peak(2, 1031, peak=30), nonzero(2, 1)),
    "middle_axis": Case(normal(4, 3, 5), nonzero(1, 3, 1)),
    "whole_tensor": Case(normal(4, 5), nonzero(1, 1)),
    "mixed_scales": Case(scaled_rows(normal(3, 6), 1e-6, 1, 1e4), nonzero(3, 1)).only(*WIDE_FLOATS),
    "aligned": fast(normal(16, 128), nonzero(16, 1)),
}
weight_norm_cases = cases(
    weight_norm,
    # Only `matrix` is also tried empty, since a crash there keeps an item's later checks from running.
    **{name: case.assuming(lambda v, g: v.size > 0) for name, case in WEIGHTS.items()},
    matrix=Case(normal(5, 3), nonzero(5, 1)).only("float32"),
)


def gated(*shape):
    return normal(*shape), normal(*shape, std=2), nonzero(shape[-1])


gated_rms_norm_cases = cases(
    gated_rms_norm,
    gate_first=Case(*gated(2, 3, 8)),
    norm_first=Case(*gated(4, 7), norm_before_gate=True, eps=0.5),
    partial_block=Case(late_peak(2, 1031, peak=30), *gated(2, 1031)[1:]),
    large_eps=Case(*gated(4, 7), eps=0.5),
    zero_row=Case(zero_row(normal(3, 6)), *gated(3, 6)[1:], eps=1e-2),
    empty_batch=Case(*gated(0, 4)),
    aligned=fast(*gated(16, 128)),
    short_weight=Invalid(*gated(3, 4)[:2], normal(3)),
)


def modulated(batch, tokens, width, **values):
    return normal(batch, tokens, width, **values), normal(batch, width, std=0.5), normal(batch, width)


modulated_layer_norm_cases = cases(
    modulated_layer_norm,
    batch=Case(*modulated(3, 4, 8)),
    large_eps=Case(*modulated(2, 3, 7), eps=0.5),
    partial_block=Case(*modulated(1, 2, 1031)),
    many_tokens=Case(*modulated(2, 521, 4)),
    far_from_zero=Case(*modulated(2, 3, 16, mean=30)).only(*WIDE_FLOATS),
    empty_batch=Case(*modulated(0, 3, 4)),
    aligned=fast(*modulated(2, 8, 128)),
    other_width=Invalid(normal(2, 3, 4), normal(2, 3), normal(2, 3)),
)


def responses(*shape):
    """Channels of different norms, so that each has another share."""
    return (
        normal(*shape).map(lambda x: x * np.linspace(0.3, 2, shape[-1])),
        nonzero(shape[-1]),
        normal(shape[-1]),
    )


global_response_norm_cases = cases(
    global_response_norm,
    batch=Case(*responses(2, 3, 4, 5)),
    large_eps=Case(*responses(2, 2, 2, 3), eps=1.5),
    partial_block=Case(*responses(1, 2, 2, 131)),
    many_pixels=Case(*responses(1, 23, 23, 2)),
    dead_channel=Case(with_value(normal(2, 2, 3, 4), 0, np.s_[..., 1]), nonzero(4), normal(4)),
    aligned=fast(*responses(1, 4, 4, 64)),
    channels_first=Invalid(normal(2, 5, 3, 4), normal(5), normal(5)),
)
