"""The blind sets as a regression test. docs/measurements.md has the score that each got first."""

import pytest

from tests.zoo.blind import SETS
from tests.zoo.snapshot import as_recorded

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
# Where the verdict and the label disagree, and why.
DISAGREEMENTS = {
    "set_1/fp8_emulated": "its example asks for no gradient, which does differ from the reference's",
    "set_6/fft_conv": "labelled sound, but only its forward takes an input with no batch",
    "set_7/int8_gemm_zero_point": "labelled sound, but with an inner size of 0 its output does lose an axis",
    "reports_2/total_variation_ties": "labelled faulty, but its gradient at a tie is a subgradient",
    # Missed, as variants keep what the example shows.
    "set_10/segment_mean_b": "sorted segments",
    "set_10/solve_a": "a dominant diagonal",
    "set_11/varlen_encoder": "padding at the end",
    "reports_2/roi_align_small_box": "boxes of whole pixels",
    "set_22/linear_sample_7d72": "positions of one sign",
    "set_22/repetition_penalty_2112": "no token twice in a row",
    "set_22/binary_loss_405c": "labels of 0 and 1",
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
    "set_23/filtered_sgd": "None in a list of gradients",
    # Missed, as the reference jumps there, or has no value nearby.
    "set_10/azimuth_b": "a branch cut",
    "reports_2/power_of_zero": "a base of zero",
    # Missed, as a sound function may do the same.
    "set_13/attention_sdpa_dropout": "it ignores training mode, as a module for inference does",
    "set_13/mlp_reentrant": "as PyTorch documents, a reentrant checkpoint needs an input that requires grad",
    "set_23/recomputed_glu": "likewise",
    "set_22/huber_b2d0": "it gives no gradient to a target, for which the example asks none",
    # Missed for another reason.
    "set_23/host_count_loss": "no variant loads a checkpoint of later buffers into a module with no past",
    "set_13/rms_norm_saved_rstd": "only its second derivative is wrong, which takes order=2",
    "set_22/bias_gelu_e072": "likewise",
    "set_23/single_pass_lion": "a sign differs only in a narrow range of gradients, which no element meets",
}


ENTRIES = {f"{name}/{entry.name}": entry for name in SETS for entry in SETS[name]}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_verdict_is_the_label_unless_it_is_listed(name):
    entry, status = ENTRIES[name], as_recorded(name).status
    assert (status != ("failed" if entry.faulty else "passed")) == (name in DISAGREEMENTS)
