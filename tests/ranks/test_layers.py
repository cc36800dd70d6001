"""Sound parallel layers pass, and faulty ones fail with the rank and the cause."""

import pytest
import torch

import harness
from tests.ranks.layers import LAYERS

slow = pytest.mark.slow
SIZES = [2, pytest.param(3, marks=slow), pytest.param(4, marks=slow)]
CAUSES = (
    "only its own share",
    "too large by the world size",
    "too small by the world size",
    "another rank's slice",
)
OWN, LARGE, SMALL, SLICE = CAUSES
FAULTS = [
    ("mlp", "input never reduced", "x", OWN),
    ("mlp", "reduced twice", "x", LARGE),
    ("cross-entropy", "reduced twice", "logits", None),
    ("contrastive", "slices without summing", "b", OWN),
    ("contrastive", "wrong slice", "b", SLICE),
    ("contrastive", "unseen", "b", None),
    ("norm", "never reduced", "weight", OWN),
    ("norm", "averaged", "weight", SMALL),
    ("ring-attention", "stays", "k", OWN),
    ("experts", "not sent back", "x", None),
]
# Without variants, and so without shrinking.
EXAMPLE_ONLY = {"skip": ["layout", "values", "shapes", "state"], "checks": ["output", "gradient"]}


@pytest.mark.parametrize("name", LAYERS)
def test_the_example_of_a_sound_layer_passes(name):
    assert LAYERS[name].check(2, strict=True, **EXAMPLE_ONLY).status == "passed"


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_sound_layer_passes_every_variant_at_every_world_size(name):
    result = LAYERS[name].check([2, 3, 4], strict=True)
    assert "2,3,4-ranks" in result.id
    assert all(result.checks[each].status == "passed" for each in ("layout", "values", "shapes", "state"))
    assert not result.checks["shapes"].refused


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("name", "fault", "wrong", "cause"), FAULTS)
def test_a_fault_fails_with_its_ranks_and_only_its_own_cause(name, fault, wrong, cause, size):
    with pytest.raises(harness.VerificationError, match=f"the gradient to {wrong} is wrong") as caught:
        LAYERS[name].check(size, fault, **EXAMPLE_ONLY)
    message = str(caught.value)
    assert f"and {size - 1} of {size}" in message
    assert [each for each in CAUSES if each in message] == [cause] * bool(cause)


@slow
def test_a_loss_must_ignore_the_label_that_its_reference_does():
    with pytest.raises(harness.VerificationError, match="target set to -100"):
        LAYERS["cross-entropy"].check(2, "no label is ignored", checks=["values"])


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_without_a_reference_and_in_half_precision(name):
    layer, fault = LAYERS[name], next(fault for each, fault, *_ in FAULTS if each == name)
    assert layer.check(reference=None, **EXAMPLE_ONLY).status == "passed"
    assert layer.check(4, dtypes=[torch.bfloat16, torch.float16], **EXAMPLE_ONLY).status == "passed"
    with pytest.raises(harness.VerificationError):
        layer.check(2, fault, reference=None, **EXAMPLE_ONLY)


@pytest.mark.parametrize("name", ["mlp", "contrastive", "ring-attention"])
def test_second_derivatives_cross_the_ranks(name):
    result = LAYERS[name].check(2, checks=["second-order"])
    assert result.checks["second-order"].status == "passed"


def test_a_failure_is_shrunk_to_even_shards_and_replayed_at_its_world_size(tmp_path):
    layer = LAYERS["norm"]
    with pytest.raises(harness.VerificationError, match=r"still fails with x of shape \(3,") as caught:
        layer.check([1, 3], "never reduced", error_dir=tmp_path)
    saved = caught.value.result.saved
    with pytest.raises(harness.VerificationError, match=r"(?s)3-ranks.*only its own share"):
        harness.replay(saved, layer.whole([1, 3], "never reduced"), reference=layer.reference)
    assert harness.replay(saved, layer.whole(), reference=layer.reference).status == "passed"
