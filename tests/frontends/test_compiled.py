"""Functions under `torch.compile`."""

import pytest
import torch

from tests.frontends.checking import fails, passes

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


def test_without_a_reference_compiled_code_is_held_to_the_uncompiled(x):
    fails("the output is wrong", torch.compile(lambda x: x.cos(), backend=compiler([], wrong_above=1)), x)


def test_a_compiled_module_that_has_already_trained(x):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.2))
    compiled = torch.compile(module, backend="aot_eager")
    compiled(x.requires_grad_()).sum().backward()
    passes(compiled, x, reference=module, skip=["shapes", "values", "layout"])
