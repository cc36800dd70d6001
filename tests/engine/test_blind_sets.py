"""The blind sets as a regression test. docs/measurements.md has the score that each got first."""

import pytest

from tests.zoo.blind import SETS
from tests.zoo.snapshot import as_recorded

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
# Where the verdict and the label disagree, and why.
DISAGREEMENTS = {
    "set_1/fp8_emulated": "its example asks for no gradient, which does differ from the reference's",
    "set_6/fft_conv": "labelled sound, but only its forward takes an input with no batch",
    "set_35/complex_rotary": "labelled sound, but view_as_real's backward raises at an odd offset",
    "set_37/ScatterCenterLoss": "labelled sound in float32, and flagged for a sum that stalls in bfloat16",
    "reports_2/total_variation_ties": "labelled faulty, but its gradient at a tie is a subgradient",
    # Missed, as variants keep what the example shows.
    "set_10/segment_mean_b": "sorted segments",
    "set_10/solve_a": "a dominant diagonal",
    "set_11/varlen_encoder": "padding at the end",
    "reports_2/roi_align_small_box": "boxes of whole pixels",
    "set_22/linear_sample_7d72": "positions of one sign",
    "set_22/repetition_penalty_2112": "no token twice in a row",
    "set_3/spmm_adjacency": "no edge twice",
    "set_35/varlen_cross_attention": "padding at the end",
    "set_36/log_determinant": "a positive definite matrix",
    "set_36/repetition_penalty": "no token twice in a row",
    "set_36/trapezoid_rule": "a rising grid",
    "set_22/chunked_prefill_349a": "as many queries as keys, whose surplus it never reads",
    "set_12/box_iou": "centres that lie closer than the sizes",
    "set_13/attention_trimmed_padding": "padding at the end",
    "set_13/row_adagrad_scattered": "distinct indices",
    # Missed, as they need another dtype than the example's.
    "set_13/rms_norm_compact": "float16",
    "set_10/poisson_log_prob_b": "float64",
    "set_22/prefix_sum_7bfa": "half precision",
    "set_22/spectral_gate_202e": "complex numbers",
    "reports_3/adam_complex": "complex numbers",
    "reports_3/prod_conjugate": "complex numbers",
    # Missed, as no variant has such an operand.
    "set_8/addmm_b": "a column for a bias",
    "reports_1/batch_norm_mask_count": "an optional mask that broadcasts",
    "reports_1/equal_scalars_merged": "two equal scalars",
    "set_22/gemm_7cce": "NaN in an operand whose factor is 0",
    "set_23/filtered_sgd": "None in a list of gradients, in a later step",
    "set_35/packed_box_loss": "boxes that a module decodes, apart on both axes",
    "set_36/rbf_kernel": "both inputs shifted alike",
    "set_36/shifted_window_mix": "a weight whose side is an odd square",
    "set_37/swa_total": "a large count beside large float16 weights",
    # Missed, as the reference jumps there, or has no value nearby.
    "set_10/azimuth_b": "a branch cut",
    "reports_2/power_of_zero": "a base of zero",
    # Missed, as a sound function may do the same.
    "set_13/attention_sdpa_dropout": "it ignores training mode, as a module for inference does",
    "set_13/mlp_reentrant": "as PyTorch documents, a reentrant checkpoint needs an input that requires grad",
    "set_23/recomputed_glu": "likewise",
    "set_22/huber_b2d0": "it gives no gradient to a target, for which the example asks none",
    # Missed for another reason.
    "set_37/MergingScaler": "its earlier calls never have a size that the later one does not divide",
    "set_37/VersionedLoRA": "no earlier call has other arguments under no_grad",
    "set_13/rms_norm_saved_rstd": "only its second derivative is wrong, which takes order=2",
    "set_22/bias_gelu_e072": "likewise",
    "set_23/single_pass_lion": "a sign differs only in a narrow range of gradients, which no element meets",
}


ENTRIES = {f"{name}/{entry.name}": entry for name in SETS for entry in SETS[name]}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_verdict_is_the_label_unless_it_is_listed(name):
    entry, status = ENTRIES[name], as_recorded(name).status
    assert (status != ("failed" if entry.faulty else "passed")) == (name in DISAGREEMENTS)
