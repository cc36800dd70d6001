"""The `with` block: its options, its result, and NaNs."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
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
    unproved,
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


def test_a_reference_that_nothing_used_is_unproved_and_an_idle_skip_is_warned_of():
    unproved(torch.ones(3).exp, "FusedSilu, which the step never called", references={FusedSilu: plain_silu})
    with pytest.warns(UserWarning, match="sliu"):
        passing(torch.ones(3).exp, skip="sliu")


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


def test_an_empty_block_is_unproved_or_only_warns():
    unproved(lambda: None, "no op was called")
    with pytest.warns(UserWarning, match="no op was called"), harness.audit(strict=False) as audit:
        pass
    assert audit.result.status == "inconclusive"


@pytest.mark.parametrize("activation", [nn.Tanh, Activation])
def test_a_forward_that_ran_before_the_block_is_unproved(activation):
    model = layers(activation())
    first, second, third = (model(torch.randn(2, 8)).square().mean() for _ in range(3))
    unproved(first.backward, r'before the block.*skip=\["forward"\]', model)
    passing(second.backward, model, skip=["forward"])
    with pytest.warns(UserWarning, match="before the block"), harness.audit(strict=False) as audit:
        third.backward()
    assert audit.result.status == "passed"


def test_an_older_graph_that_no_backward_enters_is_no_part_of_the_step():
    weight = torch.randn(4, 4, requires_grad=True)
    transposed, older = weight.T, weight.exp()
    passing(lambda: transposed.sin().sum().backward())
    passing(lambda: torch.autograd.grad(older.sin().sum(), older))


@pytest.mark.parametrize("started", ["before", "inside"])
@pytest.mark.parametrize("part", ["all", "forward", "backward", "optimizer"])
def test_a_part_of_the_step_in_another_thread_is_unproved(part, started):
    model, x = layers(nn.Tanh()), torch.randn(2, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with ThreadPoolExecutor(1) as pool:
        if started == "before":
            pool.submit(int).result()

        def step():
            def run(name, fn):
                return pool.submit(fn).result() if part in (name, "all") else fn()

            x.exp()
            run("backward", run("forward", lambda: model(x).sum()).backward)
            run("optimizer", optimizer.step)

        unproved(step, "thread")


def test_a_thread_that_prepares_data_is_no_part_of_the_step():
    def step():
        loader = threading.Thread(target=nn.Tanh(), args=[torch.ones(3)])
        loader.start(), loader.join()
        train(layers(nn.Tanh()))

    passing(step)


def test_a_kernel_outside_any_function_is_unproved():
    def raw(x):
        result = torch.empty_like(x)
        result.numpy()[...] = x.detach().numpy()
        return x * result

    step = partial(train, layers(Applying(raw)))
    unproved(step, rf"raw kernels.*{__file__}")
    passing(step, skip=["raw kernels"])


@pytest.mark.parametrize("raw", [False, True])
def test_an_optimizer_whose_kernel_takes_pointers_is_unproved(raw):
    class Descent(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"]:
                values, slope = (x.numpy() if raw else x for x in (each.data, each.grad))
                values -= slope

    model = layers(nn.Tanh())
    step = partial(train, model, Descent(model.parameters(), {}))
    if raw:
        unproved(step, r'the step of Descent.*skip=\["Descent"\]')
    passing(step, skip=["Descent"] * raw)


def test_a_buffer_that_a_product_ignores_is_no_raw_kernel():
    passing(partial(train, layers(Applying(lambda x: torch.addmm(torch.empty(6, 6), x, x.T, beta=0)))))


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
    with harness.audit(model, references={FusedSilu: plain_silu}) as audit:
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
    # The kernels are right, as the model has no value there. But the ops that follow prove nothing.
    audit = unproved(partial(train, model, torch.optim.AdamW(model.parameters())), re.escape(origin), model)
    assert origin in audit.result.message and __file__ in audit.result.message


def test_an_overflow_that_the_loss_scaler_catches_does_no_harm():
    model, scaler = layers(nn.Tanh()), torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-16)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(torch.randn(6, 8)).float().square().mean()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    assert "the loss scaler caught it" in passing(lambda: (step(), step()), model).result.notes[-1]


def test_an_infinity_in_an_optimizer_does_harm_only_in_a_parameter_or_its_state():
    model = layers(nn.Tanh())
    # Its first steps divide by zero, and throw the result away.
    passing(partial(train, model, torch.optim.RAdam(model.parameters(), foreach=True)), model)
    model[0].bias.register_hook(torch.zeros_like)
    step = partial(train, model, torch.optim.Adagrad(model.parameters(), eps=0))
    unproved(step, "a NaN first arose.*optimizer.*reached the loss or a parameter", model)


def test_a_nan_that_marks_a_missing_value_does_no_harm():
    def step():
        targets = torch.ones(3)
        targets[0] = torch.nan
        targets.nanmean()

    passing(step)


def test_an_infinite_limit_is_no_infinite_input():
    passing(lambda: torch.linalg.vector_norm(torch.randn(9).clamp(0, torch.inf), torch.inf))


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
