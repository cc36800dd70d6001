"""Twenty silent faults in tensor code, each beside a fixed twin.

The set is model-written and model-labelled, from public reports. Each module imitates one report in plain
PyTorch; where a report gives only the triggering condition, the wrong values are the model's guess.
"""

from . import (
    adamw_stuck_counter,
    alibi_batch_slope,
    batch_norm_mask_count,
    conv_state_short_chunk,
    cross_entropy_ignored_rows,
    cumprod_zero,
    distance_of_equals,
    equal_scalars_merged,
    gram_transpose,
    layer_norm_block_sums,
    layer_norm_many_rows,
    linear_cross_entropy_unreduced,
    max_pool_overlap,
    normal_covariance_sign,
    prenorm_residual_gradient,
    rms_norm_column_stride,
    rotary_pairing,
    short_context_window,
    squared_difference_backward,
    where_tangent,
)
from .common import Entry, entries

__all__ = ["ENTRIES", "REPORTS", "Entry"]

REPORTS = [
    adamw_stuck_counter,
    alibi_batch_slope,
    batch_norm_mask_count,
    conv_state_short_chunk,
    cross_entropy_ignored_rows,
    cumprod_zero,
    distance_of_equals,
    equal_scalars_merged,
    gram_transpose,
    layer_norm_block_sums,
    layer_norm_many_rows,
    linear_cross_entropy_unreduced,
    max_pool_overlap,
    normal_covariance_sign,
    prenorm_residual_gradient,
    rms_norm_column_stride,
    rotary_pairing,
    short_context_window,
    squared_difference_backward,
    where_tangent,
]
ENTRIES = [entry for report in REPORTS for entry in entries(report)]
