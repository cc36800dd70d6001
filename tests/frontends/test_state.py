"""Parameters, buffers, attributes and written arguments: what either side has is compared."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.frontends.checking import doubled_gradient, fails, passes, unproved, waiver
from tests.zoo.entries import custom


def amsgrad(stores):
    @torch.no_grad()
    def step(p, g, v, top):
        v.mul_(0.9).addcmul_(g, g, value=0.1)
        highest = torch.maximum(top, v, out=top if stores else None)
        p.addcdiv_(g, highest.sqrt() + 1e-3, value=-0.1)

    return step


def test_what_only_the_reference_writes_is_compared(x):
    inputs, options = (x, x.cos(), x.abs(), x.sin().abs()), {"reference": amsgrad(True)}
    passes(amsgrad(True), *inputs, **options)
    result = fails("is top, after the call", amsgrad(False), *inputs, **options)
    assert "value of top" in str(passes(amsgrad(False), *inputs, **options, skip=waiver(result)))


def test_a_write_that_changes_nothing_in_the_example_still_counts(x):
    inputs = x, x.cos(), x.abs(), x.abs() + 2
    fails("is top, after", amsgrad(False), *inputs, reference=amsgrad(True), skip=["shapes"])


def test_a_function_that_is_not_in_place_where_its_reference_is(x):
    options = {"reference": lambda x, y: x.add_(y)}
    result = unproved("the value of x.*`mutates`", lambda x, y: x + y, x, x.cos(), **options)
    passes(lambda x, y: x + y, x, x.cos(), **options, skip=waiver(result))
    fails("is x, after the call", lambda x, y: x + y, x, x.cos(), **options, mutates=["x"])


class Masked(nn.Module):
    def __init__(self, mask, holder="buffer", inner=torch.clone):
        super().__init__()
        self.mix, self.inner = nn.Linear(8, 8), inner
        if holder == "buffer":
            self.register_buffer("mask", mask)
        else:
            self.mask = nn.Parameter(mask, requires_grad=False)

    def forward(self, x):
        return self.inner(self.mix(x)) @ self.mask


@pytest.mark.parametrize("holder", ["buffer", "frozen parameter"])
def test_the_reference_keeps_its_own_constants(x, holder):
    right, wrong = (torch.ones(8, 8).tril(diagonal) for diagonal in (0, 1))
    options = {"reference": Masked(right, holder)}
    result = passes(Masked(right.clone(), holder), x, **options)
    assert "taken from the function: mix.weight" in result.notes[0]
    result = unproved("the value of mask", Masked(wrong, holder), x, **options)
    passes(Masked(wrong, holder), x, **options, skip=waiver(result))
    fails("the gradient to x is wrong", Masked(wrong, holder, doubled_gradient), x, **options)


def test_weights_statistics_and_rounding_may_differ_between_the_modules(x):
    frozen = [Masked(torch.randn(8, 8), "frozen parameter") for _ in range(2)]
    passes(frozen[0], x, reference=frozen[1])
    trained = nn.BatchNorm1d(8)
    trained(x + 1)
    passes(trained.eval(), x, reference=nn.BatchNorm1d(8).eval())
    table = torch.arange(64.0).view(8, 8).cos()
    passes(Masked(table * (1 + 2e-7)), x, reference=Masked(table), skip=["shapes"])


def test_a_hook_on_a_parameter_is_part_of_its_gradient(x):
    hooked, plain = nn.Linear(8, 3), nn.Linear(8, 3)
    hooked.weight.register_hook(lambda g: g * 2)
    fails("the gradient to weight is wrong", hooked, x, reference=plain)
    fails("the gradient to weight is wrong", hooked, x)
    plain.weight.register_hook(lambda g: g + g)
    passes(hooked, x, reference=plain, skip=["shapes", "values"])
    hooked.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", 2 * p.grad))
    passes(hooked, x, reference=plain, skip=waiver(unproved("the hook on bias", hooked, x, reference=plain)))


def test_a_parameter_or_a_buffer_of_the_reference_alone(x):
    without, options = nn.LayerNorm(8, bias=False), {"reference": nn.LayerNorm(8)}
    passes(without, x, **options, skip=waiver(unproved("the gradient to bias", without, x, **options)))
    stateless, words = nn.BatchNorm1d(8, track_running_stats=False), "running_mean, the value of running_var,"
    unproved(words, stateless, x, reference=nn.BatchNorm1d(8))


def test_a_parameter_that_trains_only_in_the_reference(x):
    class Detached(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight.detach(), self.bias)

    frozen, detached = nn.Linear(8, 3), Detached(8, 3)
    for each in (frozen, detached):
        each.weight.requires_grad_(False)
    options = {"reference": nn.Linear(8, 3), "skip": ["shapes", "values"]}
    passes(frozen, x, **options)
    unproved("the gradient to weight.*freeze it in the reference", detached, x, **options)


class Counts(nn.Module):
    def __init__(self, step=1.0, rebinds=False, recomputes=False):
        super().__init__()
        self.step, self.rebinds, self.recomputes = step, rebinds, recomputes
        self.register_buffer("seen", torch.zeros(8))

    def block(self, x):
        if self.rebinds:
            self.seen = self.seen + self.step
        else:
            self.seen += self.step
        return x.sin().sin()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)


@pytest.mark.parametrize("rebinds", [False, True])
@pytest.mark.parametrize("reference", [None, Counts()], ids=["alone", "reference"])
def test_a_buffer_that_the_backward_updates_again(x, rebinds, reference):
    passes(Counts(1.0, rebinds), x, reference=reference)
    fails("after the backward, seen is wrong", Counts(1.0, rebinds, recomputes=True), x, reference=reference)


def test_a_buffer_that_only_the_backward_updates(x):
    class Amax(Counts):
        def forward(self, x):
            def backward(g, x):
                self.seen.copy_(self.step * g.abs().amax(0))
                return g

            return custom(torch.clone, backward)(x)

    passes(Amax(), x, reference=Amax())
    fails("after the backward, seen is wrong", Amax(1.1), x, reference=Amax())


def test_a_buffer_with_no_reference_must_stay_finite(x):
    assert "buffers were not judged, beyond being finite: seen" in passes(Counts(7.0), x).message
    fails("leaves NaN or infinity in seen", Counts(float("nan")), x)


def test_a_reference_that_is_the_function_in_disguise(x):
    kernel = custom(lambda x: x.cos(), lambda g, x: -g * x.sin())

    def plain(x):
        return x.cos()

    words = "the reference is the function itself.*reference=None"
    unproved(words, kernel, x, reference=kernel, checks=["output"])
    unproved(words, plain, x, reference=lambda x: plain(x.double()).to(x.dtype))
    unproved(words, lambda x: kernel(x), x, reference=lambda x: kernel(x))
    module = Masked(torch.eye(8), inner=kernel)
    unproved(words, module, x, reference=copy.deepcopy(module))
    passes(plain, x, reference=lambda x: plain(-x))
    passes(lambda x: checkpoint(plain, x, use_reentrant=True), x, reference=plain)


class Router(nn.Linear):
    def __init__(self, balance=torch.clone):
        super().__init__(8, 3)
        self.balance = balance

    def forward(self, x):
        gates = super().forward(x).softmax(-1)
        self.aux_loss = self.balance(gates.mean(0).square().sum())
        if not hasattr(self, "table"):
            self.table = torch.tensor(float(id(self)))
        return gates


@pytest.mark.parametrize("used_before", [False, True])
def test_a_result_that_is_left_in_an_attribute(x, used_before):
    def made(*arguments):
        module = Router(*arguments)
        if used_before:
            module(x)
        return module

    passes(made(), x, reference=made(), skip=["shapes"])
    fails("(?s)output 1 is wrong.*stores in aux_loss", made(lambda loss: 3 * loss), x, reference=made())
    fails("the gradient to x is wrong", made(doubled_gradient), x, reference=made())
    fails("the gradient to x is wrong", made(torch.detach), x, reference=made())
    assert "aux_loss" in str(passes(nn.Sequential(nn.Linear(8, 3), nn.Softmax(-1)), x, reference=made()))


def test_an_optimizer_step_without_no_grad_owes_no_gradient(x):
    def step(p, g, v, decay=0.9):
        v.mul_(decay).addcmul_(g, g)
        p.addcdiv_(g, v.sqrt().add_(1e-3))

    def plain(p, g, v):
        v.copy_(0.9 * v + g * g)
        p += g / (v.sqrt() + 1e-3)

    passes(step, x, x.cos(), x.abs(), reference=plain)
    fails("is v, after the call", lambda p, g, v: step(p, g, v, 0.8), x, x.cos(), x.abs(), reference=plain)


def clip(stores=True):
    def fn(g):
        if (norm := g.norm()) > 3:
            clipped = g * (3 / norm)
            if stores:
                g.copy_(clipped)
        return norm

    return fn


@pytest.mark.parametrize("wrap", [torch.no_grad(), lambda fn: fn], ids=["no_grad", "plain"])
def test_an_argument_that_changes_only_on_a_variant(x, wrap):
    options = {"reference": wrap(clip()), "skip": ["shapes"]}
    passes(wrap(clip()), x / 4, **options)
    fails("is g, after the call", wrap(clip(stores=False)), x / 4, **options)


class Peak(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.register_buffer("top", torch.tensor(9.0))

    def forward(self, x):
        if self.factor and x.abs().max() > self.top:
            self.top.copy_(self.factor * x.detach().abs().max())
        return x.sin()


@pytest.mark.parametrize(("ours", "theirs"), [(0, 1), (2, 1), (1, 0)])
def test_a_buffer_that_changes_only_on_a_variant(x, ours, theirs):
    passes(Peak(theirs), x, reference=Peak(theirs), skip=["shapes"])
    fails("is top, after the call", Peak(ours), x, reference=Peak(theirs), skip=["shapes"])


@pytest.mark.parametrize("forgotten", ["mean", "step"])
def test_what_the_reference_puts_into_a_dict(x, forgotten):
    def step(p, state, forgets=None):
        new = {"mean": 0.9 * state["mean"] + p.detach(), "step": state["step"] + 1}
        state.update({key: value for key, value in new.items() if key != forgets})
        return p * new["mean"] / new["step"]

    inputs = x.clone().requires_grad_(), {"mean": x.cos(), "step": 3}
    options = {"reference": lambda p, state: step(p * 1.0, state), "skip": ["shapes", "gradcheck"]}
    passes(lambda p, state: step(p, state), *inputs, **options)
    fails(forgotten, lambda p, state: step(p, state, forgotten), *inputs, **options)


def test_a_frozen_gate_of_zero_is_opened(x):
    class Gated(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor, self.gate = factor, nn.Parameter(torch.zeros(()), requires_grad=False)

        def forward(self, x):
            return x + self.gate * self.factor * x.sin()

    passes(Gated(1.0), x, reference=Gated(1), skip=["shapes"])
    fails("other values for the parameters", Gated(2.0), x, reference=Gated(1), skip=["shapes"])
