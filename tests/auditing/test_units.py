"""An `autograd.Function` or a custom op is judged as a unit."""

import itertools
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import harness
from tests.auditing.planting import (
    Activation,
    FusedSilu,
    entry,
    failing,
    headline,
    layers,
    passing,
    plain_silu,
    silu_backward,
    train,
    wrong,
)

REFERENCES = pytest.mark.parametrize(
    "references", [None, {FusedSilu: plain_silu}], ids=["alone", "reference"]
)
alias = FusedSilu.apply


def function(forward, backward, name="Custom"):
    """A Function of one tensor, whose backward is given the cotangent and that tensor."""

    def saving(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    def restoring(ctx, cotangent):
        return backward(cotangent, *ctx.saved_tensors)

    members = {"forward": staticmethod(saving), "backward": staticmethod(restoring)}
    return type(name, (torch.autograd.Function,), members)


def through(fn, *args, shape=(6, 8)):
    torch.manual_seed(0)
    x = torch.randn(shape, requires_grad=True)
    (fn(x * 1, *args) * torch.randn(shape)).sum().backward()
    return x.grad


def warned(step, match, *args, **options):
    with pytest.warns(UserWarning) as caught, harness.audit(*args, **options) as audit:
        step()
    assert any(re.search(match, str(each.message)) for each in caught), audit.result.warnings
    return audit


@REFERENCES
def test_a_sound_function_passes(references):
    model = layers(Activation())
    audit = passing(partial(train, model), model, references=references)
    against = "the given reference" if references else "its own forward"
    assert entry(audit, "FusedSilu", "backward").references == {against}
    assert entry(audit, "FusedSilu").status == ("passed" if references else "skipped")


@REFERENCES
def test_a_backward_that_is_slightly_off_in_one_layer_is_named_and_replays(references, tmp_path):
    model = layers(Activation(), Activation(0.001), Activation())
    audit = failing(partial(train, model), model, references=references, error_dir=tmp_path)
    assert audit.result.message.startswith(
        "FusedSilu in 3 (Activation), backward: the gradient to x is wrong"
    )
    assert len(wrong(audit)) == 1 and "FusedSilu.apply" in audit.result.replay
    reference = references and plain_silu
    with pytest.raises(harness.VerificationError, match="gradient to x"):
        harness.replay(audit.result.saved, FusedSilu.apply, reference=reference)
    assert harness.replay(audit.result.saved, plain_silu, reference=reference).status == "passed"


@pytest.mark.parametrize("error", [0, 0.1])
def test_autocast_does_not_blunt_finite_differences(error):
    model = layers(Activation(error))
    with torch.autocast("cpu", torch.bfloat16):
        (failing if error else passing)(partial(train, model), model)


@pytest.mark.parametrize("error", [0, 0.001])
def test_a_backward_on_recomputed_tensors_is_judged(error):
    thrifty = function(torch.sin, lambda g, x: g * x.cos_() * (1 + error))
    region = partial(checkpoint, lambda x: thrifty.apply(2 * x).exp(), use_reentrant=False)
    (failing if error else passing)(partial(through, region))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("error", [0, 1])
def test_a_raw_kernel_that_narrows_one_input_and_reuses_the_memory_of_both(dtype, error):
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.arrays = a, b = a.detach().numpy(), b.detach().numpy()
            result = torch.empty_like(torch.from_numpy(b))
            result.numpy()[...] = np.tanh(a.astype("f")) * b
            return result

        @staticmethod
        def backward(ctx, cotangent):
            (a, b), g = ctx.arrays, cotangent.numpy()
            y, off = np.tanh(a.astype("f")), error * (0.001 if dtype == torch.float32 else 0.02)
            a[...], b[...] = (1 - y * y) * g * b * (1 + off), g * y
            return torch.from_numpy(a), torch.from_numpy(b)

    step = partial(through, lambda x: Gated.apply(x.sin().to(dtype), x.cos().to(dtype)), shape=(16, 16))
    (failing if error else passing)(step)


def test_an_alias_of_apply_is_seen():
    assert headline(failing(partial(through, alias, 0.01))).startswith("FusedSilu ")


def test_a_wrong_forward_needs_a_reference():
    rough = function(lambda x: 1.01 * x.tanh(), lambda g, x: 1.01 * g / x.cosh() ** 2)
    notes = passing(partial(through, rough.apply)).result.notes
    assert any("Custom, forward" in each and "no reference" in each for each in notes)
    for reference in (torch.tanh, "tanh"):
        audit = failing(partial(through, rough.apply), references={rough: reference})
        assert headline(audit) == "Custom outside any module, forward"


def test_a_backward_that_is_wrong_only_for_the_steps_own_cotangent_is_caught():
    # The cotangent of a sum has strides of zero.
    contiguous_only = function(torch.sin, lambda g, x: g * x.cos() * (1 if all(g.stride()) else 2))
    passing(partial(through, contiguous_only.apply))
    failing(lambda: contiguous_only.apply(torch.randn(5, requires_grad=True)).sum().backward())


def test_a_backward_may_overwrite_its_cotangent_and_what_it_saved():
    thrifty = function(torch.sin, lambda g, x: g.mul_(x.cos_()))
    plain, audited = through(thrifty.apply), []
    passing(lambda: audited.append(through(thrifty.apply)))
    assert torch.equal(plain, *audited)


@pytest.mark.parametrize("error", [0, 0.01])
def test_a_function_that_works_in_place(error):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * ctx.saved_tensors[0] * (1 + error)

    (failing if error else passing)(partial(through, Exp.apply))
    (failing if error else passing)(partial(through, Exp.apply), references={Exp: torch.exp})


@pytest.mark.parametrize("redraws", [False, True])
def test_a_random_function_is_judged_on_its_own_draws(redraws):
    class Drop(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = torch.rand(x.shape, dtype=torch.float32) > 0.5
            return 2 * x * ctx.mask

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * cotangent * (torch.rand(cotangent.shape) > 0.5 if redraws else ctx.mask)

    def plain(x):
        return 2 * x * (torch.rand(x.shape, dtype=torch.float32) > 0.5)

    through(Drop.apply)
    state, after = torch.get_rng_state(), []
    for references in (None, {Drop: plain}):
        audit = (failing if redraws else passing)(
            lambda: (through(Drop.apply), after.append(torch.get_rng_state())), references=references
        )
        assert torch.equal(state, after[-1])
    assert entry(audit, "Drop").status == "passed"


def test_a_function_that_draws_in_python_is_undisturbed():
    def step():
        random.seed(0)
        scale = []
        forward = lambda x: scale.append(random.random() + 1) or x * scale[-1]  # noqa: E731
        through(function(forward, lambda g, x: g * scale[-1]).apply)

    step()
    state = random.getstate()
    passing(step)
    assert random.getstate() == state


def test_a_function_that_cannot_be_repeated_is_listed():
    own, counter = torch.Generator().manual_seed(0), itertools.count(1)
    drawing = function(lambda x: x + torch.rand(x.shape, generator=own), lambda g, x: g)
    counting = function(lambda x: x + next(counter), lambda g, x: g)
    warned(partial(through, drawing.apply), "a generator of its own")
    warned(partial(through, counting.apply), "another output on each call")


def test_a_function_with_side_effects_is_not_run_again():
    count = torch.zeros(())
    counting = function(lambda x: x + 0 * count.add_(1), lambda g, x: g)
    warned(partial(through, counting.apply), "writes to a tensor that it was not given")
    assert count == 1


def test_a_gradient_that_is_not_the_derivative_on_purpose_can_be_skipped_or_described():
    rounding = function(torch.round, lambda g, x: g, "Round")
    assert "skip=" in failing(partial(through, rounding.apply)).result.message
    passing(partial(through, rounding.apply), skip=[rounding])
    passing(partial(through, rounding.apply), references={rounding: lambda x: x + (x.round() - x).detach()})


@torch.library.custom_op("audit_tests::silu", mutates_args=())
def custom_silu(x: torch.Tensor, error: float) -> torch.Tensor:
    return x * x.sigmoid()


def _remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.error = inputs[1]


custom_silu.register_autograd(
    lambda ctx, g: ((silu_backward(g, *ctx.saved_tensors) * (1 + ctx.error)).to(g.dtype), None),
    setup_context=_remember,
)


@pytest.mark.parametrize("key", [None, custom_silu, "audit_tests::silu", torch.ops.audit_tests.silu], ids=str)
def test_a_custom_op(key):
    references = key and {key: plain_silu}
    passing(partial(through, custom_silu, 0.0), references=references)
    audit = failing(partial(through, custom_silu, 0.001), references=references)
    assert wrong(audit) == [("audit_tests.silu", "", "backward")]


@torch.library.custom_op("audit_tests::descend", mutates_args=["parameter"])
def descend(parameter: torch.Tensor, gradient: torch.Tensor, rate: float, error: float) -> None:
    parameter.sub_(gradient, alpha=rate * (1 + error))


@pytest.mark.parametrize("error", [0.0, 0.01])
def test_a_custom_optimizer_kernel(error):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                descend(each, each.grad, 0.1, error)

    def plain(parameter, gradient, rate, error):
        parameter -= rate * gradient

    model = layers(nn.Tanh())
    step = partial(train, model, Descent(model.parameters(), {}))
    warned(step, "audit_tests.descend, optimizer: 2 calls not judged", model)
    audit = (failing if error else passing)(step, model, references={descend: plain})
    assert not error or headline(audit) == "audit_tests.descend in 0 (Linear), optimizer"


def test_a_reference_that_raises_is_the_users_error():
    with pytest.raises(harness.UsageError, match=r"FusedSilu.*argument"):
        passing(partial(through, alias, 0.0), references={FusedSilu: lambda: None})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_region_stays_compiled_and_is_listed_as_not_judged(backend):
    compiled = torch.compile(lambda x: (x.sin() * 3).exp() + x, backend=backend)
    audited = []
    warned(lambda: audited.append(through(compiled)), r"torch.compile\(.*not judged")
    assert torch.equal(through(compiled), *audited)


@pytest.mark.slow
def test_a_compiled_model_with_parameters_runs():
    model = torch.compile(layers(nn.Tanh()), backend="aot_eager")
    warned(lambda: model(torch.randn(4, 8)).sum().backward(), r"torch.compile\(.*not judged", model)
