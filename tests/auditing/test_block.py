"""The `with` block: its options, its result, and NaNs."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

import harness
from tests.auditing.planting import (
    Activation,
    FusedSilu,
    entry,
    failing,
    layers,
    overridden,
    passing,
    plain_silu,
    train,
    wrong,
)


def test_without_a_model_modules_have_the_same_names():
    model = layers(nn.Tanh(), nn.Sequential(Activation(0.01)))
    assert wrong(failing(partial(train, model))) == [("FusedSilu", "3.0", "backward")]


@pytest.mark.parametrize("what", [FusedSilu, FusedSilu.apply, "FusedSilu", "1", "module"], ids=str)
def test_what_is_skipped_is_listed(what):
    model = layers(nn.Sequential(Activation(0.01)))
    audit = passing(partial(train, model), model, skip=[model[1] if what == "module" else what])
    assert entry(audit, "FusedSilu", "backward").status == "skipped"
    assert any("FusedSilu, backward" in each and "`skip`" in each for each in audit.result.notes)


@pytest.mark.parametrize("what", ["silu", "aten.silu", "aten::silu", torch.ops.aten.silu], ids=str)
def test_an_op_can_be_skipped(what):
    with overridden("silu", torch.relu):
        passing(partial(train, layers(nn.SiLU())), skip=[what])


def test_names_that_match_nothing_are_warned_of():
    with pytest.warns(UserWarning) as caught, harness.audit(references={FusedSilu: plain_silu}, skip="sliu"):
        torch.ones(3).exp()
    assert ["FusedSilu" in str(caught[0].message), "sliu" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": print}, "nn.Module"),
        ({"calls": 0}, "calls must"),
        ({"references": [FusedSilu]}, "must be a dict"),
        ({"references": {print: print}}, "a key of references"),
        ({"references": {FusedSilu: 3}}, "a reference must"),
        ({"references": {FusedSilu: "sliu"}}, "silu"),
        ({"skip": [3]}, "what is skipped"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(harness.UsageError, match=cause):
        harness.audit(**options)


def test_an_empty_block_is_inconclusive():
    with pytest.warns(UserWarning, match="no op was called"), harness.audit() as audit:
        pass
    assert audit.result.status == "inconclusive"
    with pytest.raises(harness.VerificationError, match="strict"), harness.audit(strict=True):
        pass


def test_audits_do_not_nest():
    with pytest.raises(harness.UsageError, match="another audit"), harness.audit(), harness.audit():
        pass
    passing(torch.ones(3).exp)


def test_the_steps_own_error_goes_through_unless_a_call_was_wrong():
    def step():
        nn.functional.silu(torch.randn(4))
        raise KeyError("diverged")

    with pytest.raises(KeyError), harness.audit() as audit:
        step()
    assert audit.result.status == "inconclusive"
    with overridden("silu", torch.relu), pytest.raises(harness.VerificationError) as raised, harness.audit():
        step()
    assert isinstance(raised.value.__context__, KeyError)


def test_nothing_is_seen_after_the_block():
    model = layers(Activation())
    with warnings.catch_warnings(action="ignore"), harness.audit(model) as audit:
        loss = model(torch.randn(2, 8)).sum()
    before = audit.result.message
    loss.backward()
    train(model)
    assert audit.result.message == before


def test_a_function_that_raises_in_its_backward_leaves_the_audit_working():
    class Broken(FusedSilu):
        @staticmethod
        def backward(ctx, cotangent):
            raise KeyError("broken")

    def step():
        with pytest.raises(KeyError):
            Broken.apply(torch.randn(3, requires_grad=True), 0.0).sum().backward()
        train(layers(Activation(0.01)))

    assert wrong(failing(step)) == [("FusedSilu", "1", "backward")]


class Applying(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


@pytest.mark.parametrize(
    ("fn", "origin"),
    [
        (torch.log, "a NaN first arose from finite inputs in aten.log in 3 (Applying), forward"),
        (lambda x: (1000 * x).exp(), "an infinity first arose from finite inputs in aten.exp in 3"),
        (lambda x: (0 * x).sqrt(), "in aten.div in 3 (Applying), backward"),
    ],
)
def test_the_op_that_made_a_nan_or_infinity_is_named(fn, origin):
    model = layers(nn.Tanh(), Applying(fn), nn.Identity())
    with pytest.warns(UserWarning) as caught, harness.audit(model) as audit:
        train(model, torch.optim.AdamW(model.parameters()))
    assert origin in str(caught[0].message) and __file__ in str(caught[0].message)
    # The kernels are right, as the model has no value there. But the ops that follow prove nothing.
    assert audit.result.status == "inconclusive" and origin in audit.result.message


def test_a_mask_is_no_origin():
    mask = torch.eye(6, 8, dtype=torch.bool)
    model = layers(Applying(lambda x: x.masked_fill(mask, -torch.inf).softmax(-1)))
    audit = passing(partial(train, model), model)
    assert audit.result.notes[1:] == [] and entry(audit, "aten._softmax").status == "passed"


def test_a_kernel_that_makes_a_nan_is_judged_however_late():
    def step():
        for scale in (1, 1, 1, 1, 1, 100):
            nn.functional.softplus(scale * torch.linspace(-2, 2, 9))

    with overridden("softplus", lambda x, *_: x.exp().log1p()):
        assert wrong(failing(step)) == [("aten.softplus", "", "forward")]


def test_inference_mode_and_second_derivatives():
    model = layers(nn.GELU(), nn.LayerNorm(8))

    def step():
        with torch.inference_mode():
            model(torch.randn(2, 3, 8))
        x = torch.randn(4, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()

    passing(step, model)
