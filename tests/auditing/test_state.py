"""Custom code is run again from the state that it started in, and the step is left as it was."""

import ctypes
import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.auditing.planting import failing, function, passing, through, unproved, wrong


def bump(address):
    ctypes.c_float.from_address(address).value += 1


def hidden(tensor):
    """Where no search of variables finds it."""
    return {0: tensor}.__getitem__


# From a counter to a function that adds 1 to it.
HOLDERS = {
    "pointer": lambda counter: lambda: bump(counter.data_ptr()),
    "old pointer": lambda counter: partial(bump, counter.data_ptr()),
    "numpy": lambda counter: partial(np.add, view := counter.numpy(), 1, out=view),
    "attribute": lambda counter: partial(
        lambda it: bump(it.count.data_ptr()), SimpleNamespace(count=counter)
    ),
    "hidden pointer": lambda counter: partial(lambda get: bump(get(0).data_ptr()), hidden(counter)),
    "hidden op": lambda counter: partial(lambda get: get(0).add_(1), hidden(counter)),
}


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_counter_that_a_function_holds_counts_once(holder, phase):
    counter = torch.zeros(1)
    count = HOLDERS[holder](counter)
    counts = {phase: count}

    def forward(x):
        counts.get("forward", int)()
        return 2 * x

    def backward(g, x):
        counts.get("backward", int)()
        return 2 * g

    passing(partial(through, function(forward, backward).apply, shape=(3,)))
    assert counter == 1 and counter._version == (holder == "hidden op")


def test_arguments_and_python_variables_count_once():
    class Counting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x, counter, module):
            bump(counter.data_ptr()), bump(module.count.data_ptr()), module.log.append(1)
            Counting.calls += 1
            ctx.factor = Counting.calls + len(module.log)
            return x * ctx.factor

        @staticmethod
        def backward(ctx, g):
            return g * ctx.factor, None, None

    counter, module = torch.zeros(1), nn.Module()
    module.count, module.log = nn.Buffer(torch.zeros(1)), []
    passing(partial(through, Counting.apply, counter, module))
    assert (counter, module.count, module.log, Counting.calls) == (1, 1, [1], 1)


def test_a_custom_op_that_holds_a_counter():
    counter = torch.zeros(1)
    get = hidden(counter)

    def kernel(x):
        get(0).add_(1)
        return 2 * x

    with torch.library._scoped_library("audit_state", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", kernel, "CPU")
        passing(partial(torch.ops.audit_state.twice, torch.randn(3)), references={"twice": lambda x: x + x})
    assert counter == 1


@pytest.mark.parametrize("redraws", [False, True])
@pytest.mark.parametrize("kind", ["torch", "numpy"])
def test_a_function_with_a_generator_of_its_own(kind, redraws):
    def step():
        masks, own = [], torch.Generator().manual_seed(0) if kind == "torch" else np.random.default_rng(0)

        def mask(x):
            drawn = own.random(x.shape) if kind == "numpy" else torch.rand(x.shape, generator=own)
            masks.append(torch.as_tensor(drawn) > 0.5)
            return masks[-1]

        drop = function(lambda x: x * mask(x), lambda g, x: g * (mask(x) if redraws else masks[-1]))
        after.append((through(drop.apply), mask(torch.ones(99))))

    after = []
    step()
    (failing if redraws else passing)(step)
    assert all(map(torch.equal, *after))


def test_a_function_that_advances_an_iterator_is_unproved_and_not_run_again():
    counter = itertools.count(1)
    unproved(partial(through, function(lambda x: x + next(counter), lambda g, x: g).apply), "advance counter")
    assert next(counter) == 2


def recomputing(layer, factor):
    def backward(g, x):
        with torch.enable_grad():
            (factor * layer(x := x.detach().requires_grad_())).backward(g)
        return x.grad / factor

    return function(layer, backward)


@pytest.mark.parametrize("factor", [1, 2])
def test_the_gradient_to_a_parameter_that_a_function_holds(factor):
    layer = nn.Linear(8, 8)
    step = partial(through, recomputing(layer, factor).apply)
    step()
    plain, layer.weight.grad = layer.weight.grad, None
    audit = (passing if factor == 1 else failing)(step)
    assert torch.equal(plain, layer.weight.grad) and isinstance(layer.weight, nn.Parameter)
    assert factor == 1 or "the gradient to forward.weight" in audit.result.message


def test_a_parameter_that_gets_no_gradient_is_unproved():
    layer = nn.Linear(8, 8, bias=False)
    unproved(partial(through, function(layer, lambda g, x: g @ layer.weight).apply), "gives it no gradient")
    failing(partial(through, function(layer, lambda g, x: g @ layer.weight.T).apply))


def doubled_in_place(g, x):
    return g.mul_(2)


def doubled_raw(g, x):
    g.numpy()[...] *= 2
    return g.clone()


@pytest.mark.parametrize("backward", [doubled_in_place, doubled_raw])
@pytest.mark.parametrize(
    ("step", "shared"),
    [
        (lambda f, x: f(x) + x, True),
        (lambda f, x: x.sin() + f(x), True),
        (lambda f, x: f(x) + torch.zeros(48, requires_grad=True).view(6, 8), True),
        (lambda f, x: f(x) + x.sin(), False),
        (lambda f, x: torch.cat([x[:, :4].sin(), f(x[:, 4:])], 1), False),
    ],
    ids=["residual", "other branch", "parameter", "other branch is done", "other slice"],
)
def test_a_backward_may_overwrite_only_a_cotangent_that_nothing_else_needs(backward, step, shared):
    run, audited = partial(through, partial(step, function(lambda x: 2 * x, backward).apply)), []
    audit = (failing if shared else passing)(lambda: audited.append(run()))
    assert torch.equal(run(), *audited)
    if shared:
        assert (
            wrong(audit) == [("Custom", "", "backward")]
            and "overwrites its cotangent" in audit.result.message
        )


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_may_overwrite_only_an_input_that_nothing_else_needs(phase, shared):
    def spoiling(result, x, now):
        if now == phase:
            x.detach().numpy()[...] = 0
        return result

    twice = function(lambda x: spoiling(2 * x, x, "forward"), lambda g, x: spoiling(2 * g, x, "backward"))
    step = partial(through, lambda x: (x if shared else x + 0).sin() * twice.apply(x))
    audit = (failing if shared else passing)(step)
    assert not shared or f"{phase}: it overwrites its input x" in audit.result.message
