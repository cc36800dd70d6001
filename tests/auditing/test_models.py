"""Whole steps of well-known models: no false alarm, the planted fault named, and the step undisturbed."""

import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import harness
from tests.auditing import models
from tests.auditing.planting import (
    Activation,
    FusedSilu,
    failing,
    headline,
    overridden,
    passing,
    plain_silu,
    silu_backward,
    wrong,
)
from tests.extras import require

PRECISIONS = pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
# A backward that is off by this much must be named.
ERRORS = {False: 0.001, True: 0.1}


def stepping(model, loss, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return partial(models.step, loss, optimizer, autocast)


@PRECISIONS
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "lstm")) for each in models.NAMES]
)
def test_a_sound_step_passes_and_is_undisturbed(name, autocast, monkeypatch):
    if name == "lstm" and autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # Under autocast, torch hands a bfloat16 LSTM to oneDNN even on a CPU that oneDNN then refuses.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def after(auditing):
        model, loss = models.build(name)
        random.seed(0), np.random.seed(0)
        step = stepping(model, loss, autocast)
        # The optimizer works in float32 either way, so one precision has its first step and one its second.
        if autocast:
            step()
        with harness.audit(model) if auditing else nullcontext() as audit:
            step()
        state = [*model.state_dict().values(), torch.get_rng_state()]
        return audit, state, (random.random(), np.random.random())

    (_, plain, draws), (audit, audited, audited_draws) = after(False), after(True)
    assert {phase: each.status for phase, each in audit.result.checks.items()} == dict.fromkeys(
        ("forward", "backward", "optimizer"), "passed"
    )
    assert all(map(torch.equal, plain, audited)) and draws == audited_draws


@pytest.mark.slow
def test_distilgpt2_with_its_real_weights_passes():
    transformers = require("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = "The loss fell for three days. On the fourth it rose, and nobody could say which kernel to blame."
    tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt")
    torch.manual_seed(0)
    audit = passing(stepping(model, lambda: model(**tokens, labels=tokens.input_ids).loss), model)
    # Its cache starts as empty tensors, whose gradients hold no number.
    assert {(each.op, why) for each in audit.entries for why in each.not_judged} <= {
        (op, "its tensors are empty") for op in ("aten.zeros", "aten.lift_fresh_copy")
    }


@pytest.mark.slow
@PRECISIONS
@pytest.mark.parametrize("references", [None, {FusedSilu: plain_silu}], ids=["alone", "reference"])
def test_a_function_whose_backward_is_off_in_one_layer_is_named(autocast, references):
    model, loss = models.build("llama")
    for layer, error in zip(model.model.layers, (0.0, ERRORS[autocast])):
        layer.mlp.act_fn = Activation(error)
    audit = failing(stepping(model, loss, autocast), model, references=references)
    assert headline(audit) == "FusedSilu in model.layers.1.mlp.act_fn (Activation), backward"
    assert len(wrong(audit)) == 1


@pytest.mark.slow
@PRECISIONS
def test_a_kernel_whose_backward_is_off_in_one_layer_is_named(autocast):
    model, loss = models.build("llama")
    seen = []
    model.model.layers[0].mlp.act_fn.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))

    def kernel(cotangent, x):
        error = ERRORS[autocast] * torch.equal(x.float(), seen[0].float())
        return (silu_backward(cotangent, x) * (1 + error)).to(x.dtype)

    with overridden("silu_backward", kernel):
        audit = failing(stepping(model, loss, autocast), model)
    assert wrong(audit) == [("aten.silu_backward", "model.layers.0.mlp.act_fn", "backward")]


@pytest.mark.slow
@PRECISIONS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_modules_and_phases(autocast, reentrant):
    model, loss = models.build("llama")
    model.model.layers[1].mlp.act_fn = Activation(ERRORS[autocast])
    model.config.use_cache = False
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    audit = failing(partial(models.step, loss, torch.optim.SGD(model.parameters()), autocast), model)
    assert wrong(audit) == [("FusedSilu", "model.layers.1.mlp.act_fn", "backward")]
    products = {each.module for each in audit.entries if (each.op, each.phase) == ("aten.mm", "backward")}
    assert products == {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
