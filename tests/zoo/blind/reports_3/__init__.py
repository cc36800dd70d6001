"""Silently wrong tensor ops, each beside its fixed twin.

The set is model-written and model-labelled, from public reports. Each module rebuilds one report in plain
PyTorch. Where a report gives only the triggering condition, the mechanism is the model's guess at it.
"""

from . import (
    adam_complex,
    attention_causal_flag,
    attention_logit_cap,
    attention_window_backward,
    attention_window_sentinel,
    avg_pool_one_element,
    batch_norm_running_var,
    conv_weight_strides,
    cross_entropy_denominator,
    graph_attention_index,
    group_norm_axes,
    lncc_window,
    log_sigmoid_origin,
    max_pool_grad_strides,
    prod_conjugate,
    prod_division,
    rms_norm_weight_grad,
    rope_partial,
    segment_softmax_overflow,
    trace_tall,
)
from .entry import Entry

REPORTS = (
    adam_complex,
    attention_causal_flag,
    attention_logit_cap,
    attention_window_backward,
    attention_window_sentinel,
    avg_pool_one_element,
    batch_norm_running_var,
    conv_weight_strides,
    cross_entropy_denominator,
    graph_attention_index,
    group_norm_axes,
    lncc_window,
    log_sigmoid_origin,
    max_pool_grad_strides,
    prod_conjugate,
    prod_division,
    rms_norm_weight_grad,
    rope_partial,
    segment_softmax_overflow,
    trace_tall,
)
ENTRIES = [Entry.from_report(report, faulty) for report in REPORTS for faulty in (True, False)]
