"""A module is more than its example: other weights, later steps, and other orders of calls."""

import pytest
import torch
from torch import nn

import harness
from harness import engine
from harness.model.allowances import withheld
from harness.model.settings import CHECKS
from tests.judge.kernels import judged, randn
from tests.modules import caches, steps, weights
from tests.modules.entries import entries_in
from tests.verdicts import raises_failure

ENTRIES = [entry for module in (caches, weights, steps) for entry in entries_in(module)]
FAULTY, SOUND = ([entry for entry in ENTRIES if bool(entry.variant) == faulty] for faulty in (True, False))
ONE_FOR_EACH_VARIANT = list({entry.variant: entry for entry in reversed(FAULTY)}.values())
OF_MODULES = {entry.variant for entry in FAULTY}
VARIANTS = {name for check in CHECKS for name in engine.variants_of(check)}


def all_but(*names):
    """`earlier-calls` and `later-state` try other sizes only if the check `shapes` is not waived."""
    return [*(VARIANTS - set(names)), "forward-mode"]


def cases(entries, quick):
    return [
        pytest.param(
            entry,
            alone,
            id=f"{entry}{'-alone' * alone}",
            marks=[pytest.mark.slow] * (alone or entry not in quick),
        )
        for entry in entries
        for alone in (False, True)[: 1 + entry.alone]
    ]


def all_that_is_in(fn):
    modules = fn.modules() if isinstance(fn, nn.Module) else ()
    tables = (table for module in modules for table in (vars(module), module._buffers, module._parameters))
    return [
        (
            key,
            id(value),
            value.to_dense().tolist()
            if torch.is_tensor(value)
            else len(value)
            if type(value) is dict
            else None,
        )
        for table in tables
        for key, value in table.items()
    ]


@pytest.mark.parametrize(
    ("entry", "alone"), cases(FAULTY, [entry for entry in ONE_FOR_EACH_VARIANT if entry.variant != "train"])
)
def test_the_variant_finds_the_fault(entry, alone, verdicts_only):
    with raises_failure() as raised:
        entry.check(alone, skip=all_but(entry.variant, "parameters"))
    assert raised.value.result.finding.sample.variant == entry.variant


@pytest.mark.parametrize(
    ("entry", "alone"),
    cases(SOUND, [caches.fold_is_dropped, weights.norm_in_eval_mode, steps.cumulative_mean]),
)
def test_a_sound_module_passes_and_is_left_as_it_was(entry, alone):
    fn, reference, *inputs = entry.build()
    before = all_that_is_in(fn), all_that_is_in(reference)
    result = harness.check(fn, *inputs, reference=None if alone else reference, skip=all_but(*OF_MODULES))
    assert result.status == "passed"
    assert (all_that_is_in(fn), all_that_is_in(reference)) == before


@pytest.mark.slow
@pytest.mark.parametrize("entry", ONE_FOR_EACH_VARIANT, ids=repr)
def test_the_failure_replays_on_a_new_module(entry, tmp_path):
    with raises_failure() as raised:
        entry.check(skip=all_but(entry.variant, "parameters"), error_dir=tmp_path)
    fn, reference, *_ = entry.build()
    with raises_failure(match=f'variant "{entry.variant}"'):
        harness.replay(raised.value.result.saved, fn, reference=reference)


def test_a_table_that_autograd_rejects_is_listed_as_a_refusal():
    result = caches.table_is_an_inference_tensor.check(skip=all_but("inference-first"))
    assert "Inference tensors" in str(result.checks["modes"].refused)


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.01, "failed")])
def test_a_batch_norm_sums_the_zeros_behind_a_dropout_one_by_one(factor, status):
    def norm(x):
        return nn.functional.batch_norm(x, None, None, training=True)

    x = (randn(1 << 15, 2) + 0.5) * (torch.arange(1 << 15)[:, None] % 3 > 0)
    assert judged(lambda x: factor * norm(x), x, reference=norm, checks=["output"]).status == status
    with withheld("long-sum", "other-algorithm"):
        assert judged(lambda x: factor * norm(x), x, reference=norm, checks=["output"]).status == "failed"
