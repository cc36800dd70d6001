"""The same call at other sizes."""

from functools import partial

import pytest
import torch

import harness
from harness import Case, cases, normal, reference
from harness.variants.resizing import equal_axes, with_sizes
from tests.verdicts import raises_failure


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
    with raises_failure(match="size-65"):
        harness.check(without_a_tail, *inputs, **options)


@pytest.mark.parametrize("tile", [32, 128, 256])
def test_a_kernel_that_loops_over_tiles_is_run_at_a_very_long_size(verdicts_only, tile):
    def tiled(x, most_elements=None):
        parts = [part.neg().sin().neg() * 2 / 2 for part in x[:most_elements].split(tile)]
        return torch.cat([*parts, 0 * x[sum(map(len, parts)) :]])

    x, options = torch.randn(48), {"reference": torch.sin, "checks": ["output", "gradient", "shapes"]}
    assert harness.check(tiled, x, **options).checks["shapes"].not_checked == {}
    with raises_failure(match="very-long"):
        harness.check(partial(tiled, most_elements=32_768), x, **options)


def test_tiles_that_are_added_up_in_half_precision_fail(verdicts_only):
    def mean_in_tiles(x, accumulator):
        total = x.new_zeros((), dtype=accumulator)
        for tile in x.split(64):
            total = total + tile.float().sum().to(accumulator)
        return (total.float() / max(len(x), 1)).to(x.dtype)

    x = torch.randn(16, generator=torch.Generator().manual_seed(0)).bfloat16()
    options = {"reference": torch.mean, "checks": ["output", "shapes"], "skip": ["size-0"]}
    assert harness.check(partial(mean_in_tiles, accumulator=torch.float32), x, **options).status == "passed"
    with raises_failure(match="of one sign"):
        harness.check(partial(mean_in_tiles, accumulator=torch.bfloat16), x, **options)
