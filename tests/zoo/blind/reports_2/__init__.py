"""Twenty silent faults in tensor code, each beside a fixed twin.

The set is model-written and model-labelled, from public reports. Each module imitates one report in plain
PyTorch; where a report gives only the triggering condition, the wrong values are the model's guess.
"""

from . import (
    adamw_decay_order,
    avg_pool_channels_last,
    avg_pool_overhang,
    batch_norm_cancellation,
    cat_frozen_input,
    group_softmax_shift,
    group_softmax_uniform,
    i0_at_zero,
    layer_norm_padding,
    max_pool_ties,
    power_of_zero,
    rms_norm_writes_input,
    roi_align_small_box,
    rotary_half_angles,
    rotary_sliced_query,
    sinc_curvature,
    sliding_window_width,
    softmax_dropped_axis,
    total_variation_ties,
    upsample_overwrites,
)
from .common import Entry, entries

__all__ = ["ENTRIES", "REPORTS", "Entry"]

REPORTS = [
    adamw_decay_order,
    avg_pool_channels_last,
    avg_pool_overhang,
    batch_norm_cancellation,
    cat_frozen_input,
    group_softmax_shift,
    group_softmax_uniform,
    i0_at_zero,
    layer_norm_padding,
    max_pool_ties,
    power_of_zero,
    rms_norm_writes_input,
    roi_align_small_box,
    rotary_half_angles,
    rotary_sliced_query,
    sinc_curvature,
    sliding_window_width,
    softmax_dropped_axis,
    total_variation_ties,
    upsample_overwrites,
]
ENTRIES = [entry for report in REPORTS for entry in entries(report)]
