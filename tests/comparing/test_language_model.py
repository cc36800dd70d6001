"""The usual mistakes in training a language model, each beside the sound change that it spoils."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.comparing.loops import agree, part, unproved
from tests.comparing.runs import (
    HandAdam,
    WithMasters,
    batches,
    in_two,
    packed,
    run,
    under_autocast,
    whole,
)
from tests.judge.kernels import with_backward_times

FUSED, DROPOUT = {"fused": True}, {"dropout": 0.1}
SLOWLY = partial(torch.optim.AdamW, lr=1e-4)
slow = partial(pytest.param, marks=pytest.mark.slow)


class WrongGelu(nn.Module):
    def forward(self, x):
        return with_backward_times(1.01, functional.gelu)(x)


def with_a_changed_flag(model, tokens, labels):
    def change(*_):
        model.blocks[1].gain = 0.5

    with model.register_forward_hook(change):
        whole(model, tokens, labels)


@pytest.mark.parametrize(
    ("options", "reference", "words"),
    [
        ({"second": {"detached": True}, "blocks": FUSED}, {}, ["in blocks.1.norm2", "gradient to its input"]),
        ({"backward": in_two(lambda own, total: total / 2)}, {}, ["is 2 times"]),
        ({"optimizer": partial(HandAdam, corrected=False)}, {}, ["the update of tokens.weight", "optimizer"]),
        ({"prepare": nn.Module.bfloat16, "optimizer": SLOWLY}, {"optimizer": SLOWLY}, ["lost to rounding"]),
        ({"second": {"diagonal": 1}, "blocks": FUSED}, {}, ["part in blocks.1.attention "]),
        slow({"backward": in_two(lambda own, total: 2 * own)}, {}, ["as in the loss"]),
        slow({"tied": False}, {}, ["tokens.weight and head.weight are tied in the reference"]),
        slow({}, {"tied": False}, ["are tied in the run"]),
        slow({"backward": packed(apart=False)}, {}, ["part in blocks.0.attention "]),
        slow(
            {"blocks": DROPOUT, "second": {"recomputed": {"preserve_rng_state": False}}},
            {"blocks": DROPOUT},
            ["in blocks.1.attention.dropout", "recomputes"],
        ),
        slow(
            {"second": {"recomputed": {}}, "backward": with_a_changed_flag},
            {},
            ["in blocks.1.mlp.0", "recomputes"],
        ),
        slow(
            {"second": {"activation": WrongGelu}, "clip": 0.1},
            {"clip": 0.1},
            ["in blocks.1.mlp.1 (WrongGelu)"],
        ),
        slow({"second": {"diagonal": 1}, "backward": under_autocast}, {}, ["blocks.1.attention"]),
        slow({"blocks": {"dropout": 0.2}}, {"blocks": DROPOUT}, ["in blocks.0.attention.dropout"]),
        slow({"average": 0.99}, {"average": 0.9}, ["the value of tokens.weight"]),
        slow(
            {"prepare": nn.Module.bfloat16, "optimizer": partial(WithMasters, copies_back=False)},
            {"optimizer": SLOWLY},
            ["not copied from its master"],
        ),
    ],
)
def test_a_mistake_is_found_where_it_is(options, reference, words):
    part(run(**options), run(**reference), "step 1: ", *words, steps=2)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"blocks": FUSED, "backward": in_two(lambda own, total: total), "optimizer": HandAdam}, {}),
        slow({"blocks": FUSED, "clip": 0.1}, {"optimizer": HandAdam, "clip": 0.1}),
        slow({"backward": packed(apart=True)}, {}),
        slow({"blocks": DROPOUT | {"recomputed": {}}}, {"blocks": DROPOUT}),
        slow({"blocks": {"recomputed": {"use_reentrant": True}}}, {}),
        slow({"backward": under_autocast, "blocks": DROPOUT}, {"blocks": DROPOUT}),
        slow({"prepare": nn.Module.bfloat16, "optimizer": WithMasters}, {"optimizer": SLOWLY}),
        slow({"optimizer": SLOWLY}, {"prepare": nn.Module.bfloat16, "optimizer": WithMasters}),
        slow(
            {"optimizer": partial(torch.optim.AdamW, lr=1e-2, fused=True), "average": 0.9}, {"average": 0.9}
        ),
        slow({"prepare": partial(torch.compile, backend="aot_eager", fullgraph=True)}, {}),
    ],
)
def test_a_sound_change_passes(options, reference):
    result = agree(run(**options), run(**reference), steps=2)
    assert result.checks["gradients"].margin <= 1


@pytest.mark.slow
def test_a_missing_zero_grad_shows_in_the_second_step():
    part(run(zeroes=False, clip=0.1), run(clip=0.1), "step 2: ", "the last step's gradient added")


@pytest.mark.slow
def test_errors_do_not_compound_over_many_steps():
    result = agree(run(blocks=FUSED), run(), steps=12)
    assert result.checks["gradients"].sensitivity < 1e-4
    assert "blocks.0.attention.key.bias" in result.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("other batches", {"data": partial(batches, 2)}),
        ("other batches", {"data": partial(batches, 2), "backward": packed(apart=True)}),
        ("other dropout masks", {"backward": in_two(lambda own, total: total)}),
    ],
)
def test_other_data_or_masks_are_no_failure(words, options):
    unproved(words, run(blocks=DROPOUT, **options), run(blocks=DROPOUT))
