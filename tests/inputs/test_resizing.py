"""The same call at other sizes."""

from functools import partial

import pytest
import torch

import harness
from harness import Case, cases, normal, reference
from harness.inputs.resizing import equal_axes, with_sizes


def test_axes_that_grow_together_do_not_exhaust_memory():
    call = cases(reference.exp, ones=Case(normal(1, 1, 1, 1))).build("ones", "float16")
    (group,) = equal_axes(call)
    assert with_sizes(call, {group: 7}).arrays[0].shape == (7, 7, 7, 7)
    assert with_sizes(call, {group: 60}) is None


def test_an_empty_batch_is_no_licence_for_huge_matrices():
    call = cases(reference.cholesky, empty=Case(normal(0, 3, 3))).build("empty", "float32")
    (group,) = equal_axes(call)
    assert with_sizes(call, {group: 65}).arrays[0].shape == (0, 65, 65)
    assert with_sizes(call, {group: 65_539}) is None


def masked_attention(q, k, v, mask):
    scores = q @ k.mT
    return (scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask).softmax(
        -1
    ) @ v


@pytest.mark.parametrize("additive", [False, True])
def test_a_causal_mask_is_resized_with_its_sequence(additive):
    def without_a_tail(q, k, v, mask):
        rows = torch.arange(q.shape[-2])[:, None]
        return masked_attention(q, k, v, mask) * ((rows < q.shape[-2] // 16 * 16) | (rows < 16))

    torch.manual_seed(0)
    mask = torch.full((32, 32), -torch.inf).triu(1)
    inputs = [*(torch.randn(2, 32, 8, requires_grad=True) for _ in range(3)), mask if additive else mask == 0]
    sound = partial(torch.nn.functional.scaled_dot_product_attention, scale=1.0)
    options = {"reference": masked_attention, "checks": ["output", "gradient", "shapes"]}
    assert harness.check(sound, *inputs, **options).status == "passed"
    with pytest.raises(harness.VerificationError, match="size-65"):
        harness.check(without_a_tail, *inputs, **options)
