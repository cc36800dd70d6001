"""Functions under `torch.compile`."""

import pytest
import torch

from tests.frontends.checking import fails, passes
from tests.zoo.entries import custom

pytestmark = pytest.mark.slow


def compiler(runs, wrong_above=None):
    def backend(graph, _):
        def compiled(x):
            runs.append(x.shape)
            [y] = graph(x)
            return [y * 1.01 if wrong_above and x.shape[-1] > wrong_above else y]

        return compiled

    return backend


def test_compiled_code_runs_on_every_variant_and_is_left_compiling(x):
    runs = []
    fn = torch.compile(lambda x: x.sin(), backend=compiler(runs, wrong_above=64), dynamic=False)
    fn(x)
    fails("size-65", fn, x, reference=torch.sin, skip=["values"])
    runs.clear()
    fn(x), fn(torch.ones(3, 3))
    assert runs == [x.shape, (3, 3)]


def test_a_compiled_backward_runs_compiled_on_every_variant_too(x):
    cosine = torch.compile(lambda x: x.cos(), backend=compiler([], wrong_above=300), dynamic=False)
    fn = custom(torch.sin, lambda g, x: g * cosine(x.detach()))
    fails("gradient to .* is wrong", fn, x, reference=torch.sin, skip=["values", "layout"])


def test_a_function_that_passed_every_variant_is_left_compiling(x):
    runs = []
    fn = torch.compile(lambda x: x.tanh(), backend=compiler(runs), dynamic=False)
    passes(fn, x, reference=torch.tanh, skip=[])
    assert (3, 4099) in runs
    fn(torch.ones(3, 11))
    assert runs[-1] == (3, 11)


def test_without_a_reference_compiled_code_is_held_to_the_uncompiled(x):
    fails("the output is wrong", torch.compile(lambda x: x.cos(), backend=compiler([], wrong_above=1)), x)


def test_a_compiled_module_that_has_already_trained(x):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.2))
    compiled = torch.compile(module, backend="aot_eager")
    compiled(x.requires_grad_()).sum().backward()
    passes(compiled, x, reference=module, skip=["shapes", "values", "layout"])


def test_a_compiled_module_that_updates_a_buffer_is_still_run_compiled(x):
    class Counting(torch.nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.activation = activation
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += x.detach().mean()
            return self.activation(x)

    wrong = torch.compile(lambda x: x.sin(), backend=compiler([], wrong_above=1))
    fails("output", Counting(wrong), x, reference=Counting(torch.sin))
