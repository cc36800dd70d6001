"""What a user sees and controls: the order of failures, waivers, `assume`, `budget` and progress."""

import io
import itertools
import sys
import time

import pytest
import torch
from torch.nn import functional

from harness import check
from harness.engine import progress
from harness.failures import store
from tests.variants import sound
from tests.variants.checking import failure, waiver_in
from tests.variants.sound import trained
from tests.zoo.entries import custom, vjp_of

EXAMPLE = ["output", "gradient"]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 32)


def test_a_rare_input_does_not_hide_an_ordinary_one(x):
    def scaled(x, scale):
        return x.sin() * scale

    def kernel(x, scale):
        return x.sin() if len(x) else x.new_zeros(1)

    options = {"reference": scaled, "checks": [*EXAMPLE, "shapes", "values"], "skip": ["very-long"]}
    result = failure(check, kernel, x, 1.0, **options)
    assert result.finding.sample.variant == "arguments"
    assert "set to 0.75" in result.message.splitlines()[0] and "shapes fails too" in result.message
    # It holds what was already waived, and all that failed.
    assert waiver_in(result) == ["very-long", "size-0", "arguments"]
    assert check(kernel, x, 1.0, **options | {"skip": waiver_in(result)}).status == "passed"


def test_a_wrong_example_has_no_waiver(x):
    assert "skip=" not in failure(check, torch.cos, x, reference=torch.sin).message


def test_attention_over_no_keys_is_excused():
    torch.manual_seed(0)
    inputs = trained((5, 8), (9, 8), (9, 8))

    def kernel(q, k, v):
        weights = (q @ k.mT / q.shape[-1] ** 0.5).exp()
        return weights @ v / weights.sum(-1, keepdim=True)

    options = {"checks": [*EXAMPLE, "shapes"], "skip": ["long", "very-long"]}
    result = check(kernel, *inputs, reference=functional.scaled_dot_product_attention, **options)
    assert any(why.startswith("no-answer") for why in result.checks["shapes"].excused.values())


def in_blocks(x):
    """Wrong in a partial block, and in rows of more than three blocks."""
    return x.sin() * (torch.arange(x.shape[-1]) < min(x.shape[-1] // 16 * 16, 48))


def test_variants_and_shrunk_inputs_keep_to_assume(x, tmp_path):
    options = {"reference": torch.sin, "checks": [*EXAMPLE, "shapes"], "error_dir": tmp_path}
    result = failure(check, in_blocks, x, assume=lambda x: x.shape[-1] % 16 == 0, **options)
    assert store.load(result.saved).shrunk.call.arrays[0].shape[-1] == 64
    assert check(in_blocks, x, assume=lambda x: x.shape[-1] in (16, 32, 48), **options).status == "passed"


def shrunk(folder, fn, inputs):
    doubled = custom(fn, lambda *given: tuple(2 * each for each in vjp_of(fn)(*given)))
    result = failure(check, doubled, *inputs, reference=fn, checks=EXAMPLE, error_dir=folder)
    arrays = store.load(result.saved).shrunk.call.arrays
    assert arrays[0].size < inputs[0].numel()
    return [torch.from_numpy(each.copy()) for each in arrays]


@pytest.mark.slow
def test_shrunk_offsets_still_divide_the_rows(x, tmp_path):
    q, _, _, offsets = shrunk(tmp_path, sound.attention_by_sequence, sound.packed())
    assert len(offsets) > 1 and (offsets[0], offsets[-1]) == (0, len(q)) and (offsets.diff() > 0).all()


def test_shrunk_quaternions_keep_their_length(x, tmp_path):
    q, _ = shrunk(tmp_path, sound.rotated, [functional.normalize(x[:, :4], dim=-1), x[:, 4:7].clone()])
    torch.testing.assert_close(q.norm(dim=-1), torch.ones(q.shape[:-1]))


@pytest.mark.slow
def test_a_shrunk_covariance_is_still_one(x, tmp_path):
    covariance, _ = shrunk(tmp_path, sound.likelihood, [sound.definite(6), torch.randn(9, 6)])
    assert torch.equal(covariance, covariance.mT) and (torch.linalg.eigvalsh(covariance) > 0).all()


def test_with_no_budget_the_example_is_still_judged(x):
    result = check(in_blocks, x, reference=torch.sin, budget=0)
    assert result.checks["gradient"].status == "passed"
    for name in ("layout", "state", "modes", "shapes", "values"):
        assert (result.checks[name].status, result.checks[name].message) == ("skipped", "the budget is spent")
    assert result.checks["shapes"].not_checked["size-7"] == "the budget is spent"
    message = failure(check, torch.cos, x, reference=torch.sin, budget=0).message
    assert "the budget is spent" in message and "still fails" not in message


def test_a_budget_that_runs_out_lists_the_rest(x, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    outcome = check(lambda x: x.sin(), x, reference=torch.sin, checks=["shapes"], budget=6).checks["shapes"]
    assert outcome.status == "passed" and "size-64" not in outcome.not_checked
    assert outcome.not_checked["long"] == "the budget is spent"


@pytest.mark.parametrize(
    ("terminal", "quiet", "shown"), [(True, 0, True), (False, 0, False), (True, 1e9, False)]
)
def test_progress_shows_on_a_terminal_after_a_while(x, monkeypatch, terminal, quiet, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    check(lambda x: x.sin(), x, reference=torch.sin, checks=["layout"])
    text = stream.getvalue()
    assert ("layout, transposed" in text and text.endswith("\r\x1b[K")) if shown else not text


def test_a_norm_applied_twice_is_not_blamed_on_an_epsilon(x):
    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    message = failure(check, lambda x: norm(norm(x)), x, reference=norm, checks=["values"]).message
    assert "only at small values" in message and "epsilon" not in message


@pytest.mark.parametrize(
    ("start", "partial"), [(lambda size: 32, False), (lambda size: size // 32 * 32, True)]
)
def test_a_tail_is_a_partial_block_only_if_whole_blocks_pass(start, partial):
    def running_sum(x):
        at = start(x.shape[-1])
        return torch.cat([x[..., :at].cumsum(-1), x[..., at:].cumsum(-1)], -1)

    torch.manual_seed(0)
    options = {"reference": lambda x: x.cumsum(-1), "checks": ["output"]}
    message = failure(check, running_sum, torch.randn(3, 48), **options).message
    assert "all in the last 16 of axis 1" in message and ("partial block" in message) == partial


def test_an_output_that_a_later_forward_overwrites_is_not_blamed_on_the_backward(x):
    workspaces = {}

    def forward(x):
        return (
            workspaces.setdefault((x.shape, x.dtype), torch.empty(x.shape, dtype=x.dtype)).copy_(x.sin()).data
        )

    kernel = custom(forward, lambda g, x: g * x.cos())
    result = failure(check, kernel, x, reference=torch.sin, checks=[*EXAMPLE, "layout", "state"])
    assert "the output was overwritten after another forward" in result.message
    assert "backward overwrote" not in result.message


@pytest.mark.parametrize("factor", [1, 1.25])
@pytest.mark.parametrize("kink", [lambda y: y.clamp(0, 1), lambda y: y.min(2).values], ids=["clamp", "min"])
def test_rounding_may_cross_any_of_many_kinks(kink, factor):
    def layer(x, w):
        return kink(functional.conv2d(x, w))

    def kernel(x, w):
        return layer(x + (factor - 1) * (x - x.detach()), w)

    torch.manual_seed(0)
    inputs = torch.randn(3, 3, 40, 40).bfloat16(), (torch.randn(16, 3, 3, 3) / 5).bfloat16()
    options = {"reference": layer, "checks": EXAMPLE, "budget": 0}
    if factor == 1:
        assert "near-kink" in check(kernel, *inputs, **options).checks["gradient"].allowances
    else:
        assert "the gradient to x is wrong" in failure(check, kernel, *inputs, **options).message
