"""A compiled region is judged as a unit against its eager code, and that code call by call."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from tests.auditing.planting import (
    Activation,
    FusedSilu,
    entry,
    failing,
    layers,
    passing,
    through,
    train,
    unproved,
    wrong,
)

pytestmark = pytest.mark.slow
LABEL = "torch.compile(Sequential)"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def miscompiling(phase):
    """A compiler that makes the floating results of one phase 1% too large."""

    def compiler(factor):
        def scaled(graph, *args):
            return [
                each * factor if each is not None and each.is_floating_point() else each
                for each in graph(*args)
            ]

        return lambda graph, _: make_boxed_func(partial(scaled, graph) if factor != 1 else graph)

    forward, backward = (compiler(1.01 if each == phase else 1) for each in ("forward", "backward"))
    return aot_autograd(fw_compiler=forward, bw_compiler=backward)


def state_after(model, run):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run(lambda: [train(model, optimizer) for _ in range(2)])
    return [*model.state_dict().values(), torch.get_rng_state()]


def test_a_sound_model_passes_stays_compiled_and_is_undisturbed():
    plain, audited = (layers(nn.BatchNorm1d(8), Activation(), nn.Dropout(0.2)) for _ in range(2))
    audits = []
    for model in (plain, audited):
        model.compile(backend=miscompiling(None))
        model.forward = partial(nn.Sequential.forward, model)
    expected = state_after(plain, lambda step: step())
    found = state_after(audited, lambda step: audits.append(passing(step, audited)))
    assert all(map(torch.equal, expected, found))
    assert entry(audits[0], LABEL, "backward").references == {"its eager code"}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_miscompiled_model_fails_though_it_was_compiled_before_the_audit(phase):
    model = torch.compile(layers(nn.Tanh()), backend=miscompiling(phase))
    step = partial(lambda x: model(x).sum().backward(), torch.randn(4, 8))
    step()
    audit = failing(step, model)
    assert wrong(audit)[0] == (LABEL, "", phase)
    assert phase == "forward" or "the gradient to 0.weight is wrong" in audit.result.message


def test_a_wrong_backward_inside_is_named_though_the_eager_code_has_it_too():
    model = layers(Activation(), Activation(1.0))
    step = partial(lambda f: f(torch.randn(4, 8)).sum().backward(), torch.compile(model, backend="aot_eager"))
    assert wrong(failing(step, model)) == [("FusedSilu", "3", "backward")]
    passing(step, model, skip=[FusedSilu])


def test_graph_breaks_and_a_loss_that_is_left_in_an_attribute():
    class Router(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            self.balance = x.square().mean()
            return x.tanh()

    def step(backend):
        model = Router(8, 8)
        (torch.compile(model, backend=backend)(torch.randn(4, 8)).sum() + model.balance).backward()

    passing(partial(step, "aot_eager"))
    assert "is balance" in failing(partial(step, miscompiling("forward"))).result.message


@pytest.mark.parametrize("phase", [None, "forward"])
def test_a_compiled_optimizer_step(phase):
    def after(run):
        model = layers(nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        train(model)
        run(torch.compile(lambda: optimizer.step(), backend=miscompiling(phase)))
        return [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]

    assert all(map(torch.equal, after(failing if phase else passing), after(lambda step: step())))


def test_a_region_that_takes_its_own_batch_is_unproved_and_not_run_again():
    batches = iter(torch.randn(2, 4))
    unproved(torch.compile(lambda: next(batches).sin(), backend="eager"), "advance batches")
    assert len(list(batches)) == 1


def test_a_script_stops_after_a_compiled_step(project):
    project.write(
        "train.py",
        "import torch\n"
        "from tests.auditing.planting import layers, train\n"
        "model = layers(torch.nn.Tanh())\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "step = torch.compile(lambda: train(model, optimizer), backend='aot_eager')\n"
        "for count in range(3):\n"
        "    print('begins step', count)\n"
        "    step()\n",
    )
    code, text = project.harness("audit", "train.py", "--steps", 2)
    assert code == 0 and text.count("begins step") == 2, text


def test_inductor_with_dropout():
    compiled, audited = torch.compile(lambda x: nn.functional.dropout(x.sin(), 0.3).exp()), []
    audit = passing(lambda: audited.append(through(compiled)))
    assert entry(audit, "torch.compile(<lambda>)").references == {"its eager code"}
    assert torch.equal(through(compiled), *audited)
