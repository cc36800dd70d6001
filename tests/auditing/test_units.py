"""An `autograd.Function` or a custom op is judged as a unit."""

import random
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
    function,
    headline,
    layers,
    passing,
    plain_silu,
    silu_backward,
    through,
    train,
    unproved,
    wrong,
)

REFERENCES = pytest.mark.parametrize(
    "references", [None, {FusedSilu: plain_silu}], ids=["alone", "reference"]
)
alias = FusedSilu.apply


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
    message = passing(partial(through, rough.apply)).result.message
    assert "the forward of Custom had no reference" in message and 'references={"Custom"' in message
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


@pytest.mark.parametrize("error", [0, 1])
def test_a_backward_under_a_head_of_zeros_is_judged(error):
    model = layers(Activation(error), nn.Identity())
    nn.init.zeros_(model[2].weight)
    audit = (failing if error else passing)(partial(train, model), model)
    assert not error or "the cotangent is the audit's own" in audit.result.message


@pytest.mark.parametrize("ignores", [False, True])
def test_a_loss_must_heed_its_cotangent_of_one(ignores):
    loss = function(lambda x: x.square().sum(), lambda g, x: 2 * x * (1 if ignores else g))
    (failing if ignores else passing)(lambda: loss.apply(torch.randn(5, requires_grad=True)).backward())


@pytest.mark.parametrize("error", [0, 1])
def test_a_factor_of_zeros_hides_no_gradient(error):
    class LowRank(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g @ b.T * (1 + error), a.T @ g

    (failing if error else passing)(partial(through, LowRank.apply, torch.zeros(8, 8, requires_grad=True)))


@pytest.mark.parametrize("factor", [1, 2])
def test_an_input_of_zeros_hides_no_factor(factor):
    square = function(lambda x: factor * x.square(), lambda g, x: 2 * g * x)
    zeros, audited = torch.zeros(4, requires_grad=True), passing if factor == 1 else failing
    audited(lambda: square.apply(zeros).sum().backward())
    audited(lambda: square.apply(zeros.detach()), references={square: torch.square})


@pytest.mark.parametrize("error", [0.0, 1.0])
def test_code_is_no_reference_for_itself(error):
    for code, call in ((FusedSilu, FusedSilu.apply), (custom_silu, custom_silu)):
        step, references = partial(through, call, error, shape=(3,)), {code: partial(call)}
        if error:
            failing(step, references=references)
        else:
            unproved(step, "its reference is the code itself", references=references)


def test_a_call_with_an_infinite_input_is_not_made_up_for_by_another_signature():
    bounded = function(torch.tanh, lambda g, x: g / x.cosh().square())

    def step():
        through(bounded.apply)
        bounded.apply(torch.tensor([1.0, torch.inf], requires_grad=True)).sum().backward()

    unproved(step, r"Custom \(backward\).*NaN or infinity")


def test_a_batched_backward_is_unproved_and_undisturbed():
    jacobian = partial(torch.autograd.functional.jacobian, lambda x: alias(x, 0.0), torch.ones(3))
    found = []
    unproved(lambda: found.append(jacobian(vectorize=True)), r"FusedSilu \(backward\)")
    assert torch.equal(jacobian(), *found)


def test_an_output_that_the_step_does_not_use_gets_no_cotangent():
    class WithStatistic(FusedSilu):
        @staticmethod
        def forward(ctx, x, error):
            return FusedSilu.forward(ctx, x, error), x.mean()

        @staticmethod
        def backward(ctx, cotangent, _):
            return FusedSilu.backward(ctx, cotangent)

    passing(partial(through, lambda x: WithStatistic.apply(x, 0.0)[0]))
    failing(partial(through, lambda x: sum(WithStatistic.apply(x, 0.0))))


def test_every_call_is_judged_unless_the_user_says_how_many():
    def step():
        for error in (0.0, 0.0, 0.0, 0.01):
            through(FusedSilu.apply, error, shape=(3,))

    failing(step)
    passing(step, calls=1)


def test_an_empty_call_proves_nothing_and_spoils_nothing():
    empty = partial(through, FusedSilu.apply, 0.0, shape=(0, 8))
    unproved(empty, r"FusedSilu \(backward\), as its tensors are empty")
    passing(lambda: (empty(), through(FusedSilu.apply, 0.0)))


@pytest.mark.parametrize(
    ("backward", "right"),
    [
        (lambda g, x: g * x.cos(), True),
        (lambda g, x: g * x.detach().cos(), False),
        (lambda g, x: (g * x.cos()).detach(), False),
        (lambda g, x: g * function(torch.cos, lambda g, x: -2 * g * x.sin(), "Cosine").apply(x), False),
    ],
    ids=["sound", "detached input", "no graph", "wrong inner function"],
)
def test_the_double_backward_of_a_gradient_penalty(backward, right):
    sine = function(torch.sin, backward)

    def step():
        x, weight = torch.randn(2, 5, requires_grad=True)
        (slope,) = torch.autograd.grad(sine.apply(x * weight).sum(), x, create_graph=True)
        slope.square().sum().backward()

    torch.manual_seed(0)
    passing(partial(through, sine.apply))
    audit = (passing if right else failing)(step)
    assert right or "second derivative" in audit.result.message


def test_a_backward_that_refuses_to_be_differentiated_is_unproved_in_a_gradient_penalty():
    class Once(FusedSilu):
        backward = staticmethod(torch.autograd.function.once_differentiable(FusedSilu.backward))

    x = torch.randn(5, requires_grad=True)
    unproved(lambda: torch.autograd.grad(Once.apply(x, 0.0).sum(), x, create_graph=True), "second derivative")


def test_a_function_with_no_reference_and_no_backward_is_unproved():
    step = partial(FusedSilu.apply, torch.randn(5), 0.0)
    unproved(step, r'references=\{"FusedSilu"')
    passing(step, references={"FusedSilu": plain_silu})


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
    unproved(step, r"audit_tests.descend \(optimizer\), as it has no reference", model)
    audit = (failing if error else passing)(step, model, references={descend: plain})
    assert not error or headline(audit) == "audit_tests.descend in 0 (Linear), optimizer"


def test_a_reference_that_raises_is_the_users_error():
    with pytest.raises(harness.UsageError, match=r"FusedSilu.*argument"):
        passing(partial(through, alias, 0.0), references={FusedSilu: lambda: None})
