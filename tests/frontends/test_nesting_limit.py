"""A value that contains itself, or is nested too deeply, is a usage error at every entry point."""

from functools import reduce
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.model.objects import MAX_DEPTH
from harness.task_files.options import Options
from harness.task_files.problem import Problem
from tests.frontends.checking import doubled_gradient, fails, passes
from tests.tasks.files import task

LIMIT = f"contains itself, or is nested beyond the limit of {MAX_DEPTH} levels"
WRAPPERS = {
    "list": lambda inner: [inner],
    "tuple": lambda inner: (inner,),
    "dict": lambda inner: {"inner": inner},
    "object": lambda inner: SimpleNamespace(inner=inner),
}


def nested(kind, levels, leaf=1):
    return reduce(lambda inner, _: WRAPPERS[kind](inner), range(levels), leaf)


def endless():
    loop = [1]
    loop.append({"loop": loop})
    return loop


@pytest.fixture(params=["endless", "deep"])
def value(request):
    return endless() if request.param == "endless" else nested("list", 1000)


def test_check_names_the_argument(value):
    for arguments, kwargs in [((value,), {}), ((), {"extra": value})]:
        with pytest.raises(harness.UsageError, match=f"^extra {LIMIT}"):
            passes(lambda x, extra: x * 2, torch.ones(2), *arguments, kwargs=kwargs)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_limit_itself_is_checked_and_far_beyond_it_is_refused(kind):
    x, deep = torch.ones(2), nested(kind, MAX_DEPTH)
    passes(lambda x, _: nested(kind, MAX_DEPTH, x * 2), x, deep, checks=["gradcheck"])
    with pytest.raises(harness.UsageError, match=LIMIT):
        passes(lambda x, _: x * 2, x, nested(kind, 1000))


def test_an_object_may_hold_a_list_that_contains_itself():
    holder = SimpleNamespace(loop=endless())
    fails("gradient to x", lambda x, _: doubled_gradient(x), torch.ones(2), holder)


def test_such_a_result_is_not_blamed_on_the_kernel(value):
    def with_extra(x):
        return x.sin(), value

    for fn, reference in [(with_extra, torch.sin), (torch.sin, with_extra)]:
        with pytest.raises(harness.UsageError, match=f"^the result {LIMIT}"):
            passes(fn, torch.ones(2), reference=reference)


def test_a_case(value):
    @harness.op(dtypes=["float32"])
    def padded(x, *, extra):
        return x

    with pytest.raises(harness.UsageError, match=f"^extra {LIMIT}"):
        harness.cases(padded, plain=harness.Case(harness.normal(2), extra=value)).build("plain", "float32")


@pytest.mark.slow
def test_an_audit(value):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, extra):
            return x * 2

    with pytest.raises(harness.UsageError, match=LIMIT), harness.audit():
        Double.apply(torch.ones(2), value)


@pytest.mark.slow
def test_a_comparison_of_two_runs(value):
    class Layer(torch.nn.Linear):
        def forward(self, x, extra):
            return super().forward(x)

    def train():
        layer = Layer(2, 2)
        layer(torch.ones(2), value).sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()

    with pytest.raises(harness.UsageError, match=f"an argument of Layer {LIMIT}"):
        harness.compare(train, lambda: train(), steps=1)


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        (task("x.relu()", inputs="torch.rand(shape), loop"), "get_inputs"),
        (task("x.relu()").replace("[width]", "[loop]"), "get_init_inputs"),
        (task("x.relu(), loop"), "the Model"),
    ],
    ids=["inputs", "init inputs", "result"],
)
def test_a_task_file(tmp_path, text, culprit):
    (path := tmp_path / "task.py").write_text(f"{text}\nloop = []\nloop.append(loop)\n")
    with pytest.raises(harness.UsageError, match=f"{culprit}.*{LIMIT}"):
        Problem(path, Options(), "cpu")
