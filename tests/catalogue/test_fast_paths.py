"""A kernel that is wrong only on its fast path, for sizes that fill its tiles, fails a case."""

import pytest

from harness.model.dtypes import HALVES
from harness.model.ragged import Ragged
from tests.catalogue.faults import status
from tests.catalogue.inventory import CASES, evaluate, valid_cases, wide_call

TILED = """add_rms_norm addmm baddbmm batch_norm bilinear bmm causal_conv1d cross_entropy dot einsum geglu
group_norm grouped_mm instance_norm kron layer_norm linear linear_cross_entropy local_response_norm
log_softmax matmul mm nll_loss normalize outer rms_norm selective_scan softmax softmin swiglu
tensordot vector_norm clamped_swiglu gated_rms_norm global_response_norm linear_recurrence
modulated_layer_norm moe_route""".split()
WITH_HEADS = """gated_delta_rule gated_linear_attention paged_attention rotary_embedding
scaled_dot_product_attention sliding_window_attention softcap_attention varlen_attention
merge_attention_states sink_attention ssd_scan""".split()


def _too_large(op, call):
    result = evaluate(op, call)
    if isinstance(result, Ragged):
        return result.with_data(1.25 * result.data)
    return tuple(1.25 * each for each in result) if isinstance(result, tuple) else 1.25 * result


def _caught(name, dtype, on_fast_path):
    for case in valid_cases(name):
        if dtype in CASES[name].dtypes(case) and on_fast_path(wide_call(name, case, dtype)):
            return (
                status(name, case, dtype, forward=_too_large) == "failed"
                and status(name, case, dtype) == "passed"
            )
    return False


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("name", TILED)
def test_a_fault_at_multiples_of_16_is_caught(name, dtype):
    def aligned(call):
        floating = [each for each in call.arrays[:2] if each.dtype.kind == "f"]
        widths = [
            each.shape[-1] if each.ndim else 1 for each in floating[: 1 if name == "causal_conv1d" else 2]
        ]
        return all(width and width % 16 == 0 for width in widths)

    assert _caught(name, dtype, aligned)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("name", WITH_HEADS)
def test_a_fault_at_a_usual_head_size_is_caught(name, width, dtype):
    assert _caught(name, dtype, lambda call: call.arrays[0].shape[-1] == width)
