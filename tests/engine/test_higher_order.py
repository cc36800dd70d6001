"""Second derivatives in each pair of modes, and derivatives of higher order."""

import pytest
import torch
from torch.nn import functional

import harness
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

EXAMPLE = ["output", "gradient"]


def exp_to_order(order):
    """Its derivatives are right up to that order, and twice too large above it."""

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.save_for_backward(x)
            ctx.depth = depth
            return x.exp()

        @staticmethod
        def backward(ctx, g):
            factor = 2 if ctx.depth == order else 1
            return factor * g * Exp.apply(*ctx.saved_tensors, ctx.depth + 1), None

    return lambda x: Exp.apply(x, 0)


def sine(in_jvp):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos()

        @staticmethod
        def jvp(ctx, t):
            return t * in_jvp(ctx.saved_tensors[0])

    return Sine.apply


class Cosine(torch.autograd.Function):
    """Its backward is right, and its tangent has the wrong sign."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.cos()

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.saved_tensors[0].sin()

    @staticmethod
    def jvp(ctx, t):
        return t * ctx.saved_tensors[0].sin()


class SineByCosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * Cosine.apply(*ctx.saved_tensors)

    @staticmethod
    def jvp(ctx, t):
        return t * ctx.saved_tensors[0].cos()


@pytest.fixture(autouse=True)
def _verdicts_only(request):
    if "tmp_path" not in request.fixturenames:
        request.getfixturevalue("verdicts_only")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 4)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [torch.exp, None])
@pytest.mark.parametrize("order", [3, 4])
def test_a_derivative_is_judged_up_to_the_order_that_is_asked_for(order, reference, x):
    options = {"reference": reference, "checks": EXAMPLE, "order": order}
    assert harness.check(exp_to_order(order), x, **options).checks["higher-order"].status == "passed"
    with raises_failure(match=f"the derivative of order {order} in x is wrong"):
        harness.check(exp_to_order(order - 1), x, **options)


def test_a_third_derivative_that_is_wrong_only_through_the_cotangent_fails(x):
    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, g, x):
            ctx.save_for_backward(g, x)
            return g * x.exp()

        @staticmethod
        def backward(ctx, gg):
            g, x = ctx.saved_tensors
            return gg * x.exp(), gg * g.detach() * x.exp()

    fn = custom(torch.exp, Backward.apply)
    harness.check(fn, x, checks=EXAMPLE, order=2)
    with raises_failure(match="derivative of order 3"):
        harness.check(fn, x, checks=EXAMPLE, order=3)
    with pytest.raises(harness.Unproved, match="the budget is spent"):
        harness.check(fn, x, checks=EXAMPLE, order=3, budget=0)


def test_an_order_that_the_function_does_not_have_is_unproved(x):
    class Once(torch.autograd.Function):
        forward = staticmethod(Cosine.forward)
        backward = staticmethod(torch.autograd.function.once_differentiable(Cosine.backward))

    class Twice(torch.autograd.Function):
        forward = staticmethod(SineByCosine.forward)
        backward = staticmethod(lambda ctx, g: g * Once.apply(*ctx.saved_tensors))

    harness.check(Twice.apply, x, checks=EXAMPLE, order=2)
    with pytest.raises(harness.Unproved, match=r"the derivative of order 3.*ask for order=2"):
        harness.check(Twice.apply, x, checks=EXAMPLE, order=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "mode"),
    [
        (SineByCosine.apply, "forward-over-reverse"),
        (sine(lambda x: x.detach().cos()), "reverse-over-forward"),
    ],
)
def test_a_fault_in_one_pair_of_modes_is_named_saved_and_waivable(fn, mode, x, tmp_path):
    options = {"reference": torch.sin, "checks": [*EXAMPLE, "forward-mode"], "order": 2}
    with raises_failure(match=rf'in {mode.replace("-", " ")} mode(.|\n)*skip=\["{mode}"\]') as raised:
        harness.check(fn, x, error_dir=tmp_path, **options)
    with raises_failure(match="the second derivative in"):
        harness.replay(raised.value.result.saved, fn, reference=torch.sin)
    harness.replay(raised.value.result.saved, sine(torch.cos), reference=torch.sin)
    harness.check(fn, x, skip=[mode], **options)
    harness.check(fn, x, reference=torch.sin, checks=["second-order"])


def plain_norm(x):
    return (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        plain_norm,
        lambda x: 3 * x,
        lambda x: (x * x).max(-1),
        torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()),
    ],
)
def test_plain_code_passes_in_every_mode(fn, x):
    outcome = harness.check(fn, x, checks=EXAMPLE, order=3).checks["higher-order"]
    assert (outcome.status, outcome.refused, outcome.not_checked) == ("passed", {}, {})


def test_forward_over_forward_mode_of_layer_norm_fails_as_long_as_it_is_wrong(x):
    def norm(x):
        return functional.layer_norm(x, (4,))

    def twice(fn):
        return torch.func.jvp(lambda x: torch.func.jvp(fn, (x,), (x.cos(),))[1], (x,), (x.sin(),))[1]

    options = {"reference": plain_norm, "checks": EXAMPLE, "order": 2, "skip": ["reverse-over-forward"]}
    if torch.allclose(twice(norm), twice(plain_norm), atol=1e-4):
        harness.check(norm, x, **options)
    else:
        with raises_failure(match="second tangent of the output is wrong in forward over forward mode"):
            harness.check(norm, x, **options)


@pytest.mark.parametrize("order", [0, 7, 2.5, "2"])
def test_an_order_out_of_range_is_refused(order, x):
    with pytest.raises(harness.UsageError, match="order must be a whole number from 1 to 6"):
        harness.check(torch.sin, x, order=order)
