"""The blind sets as a regression test. docs/measurements.md has the score that each got first."""

import pytest

from tests.zoo.blind import SETS
from tests.zoo.snapshot import as_recorded

pytestmark = pytest.mark.slow
# Where the verdict and the label disagree, and why.
DISAGREEMENTS = {
    "fp8_emulated": "its example asks for no gradient, and its gradient does differ from the reference's",
    "block_cast_positions": "missed: in a whole bfloat16 block, the rounded positions stay within the bound",
    "sqrtm_differences": "missed: no variant has repeated eigenvalues that the gradient depends on",
    "key_queue_drops_wrapped_keys": "missed: the queue wraps only from the state of a later step",
    "streaming_conv_short_chunk_forgets": "missed: it needs a short chunk and a later state at once",
    "pruned_linear_dense_weight_grad": "missed: a boolean buffer keeps its values",
    "weight_norm_stale_inference_cache": "missed: it needs eval mode, no_grad and an update at once",
    "checkpoint_redraws_dropout": "missed: its example is in eval mode, and is not put in training mode",
    "paged_prefetch": "missed: its example's pages are consecutive, and variants keep them so",
    "embedding_bag_mean": "missed: offsets that only say where each bag starts get no empty bag",
    "int8_gemm_zero_point": "labelled sound, but with an inner size of 0 its output does lose an axis",
}


ENTRIES = {f"{name}/{entry.name}": entry for name in SETS for entry in SETS[name]}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_verdict_is_the_label_unless_it_is_listed(name):
    entry, status = ENTRIES[name], as_recorded(name).status
    assert (status != ("failed" if entry.faulty else "passed")) == (entry.name in DISAGREEMENTS)
