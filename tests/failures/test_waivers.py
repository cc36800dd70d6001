"""Waiving one gradient, or one submodule's backward, that is not the derivative on purpose."""

import json
import re

import pytest
import torch
from torch import nn

import harness
from harness.adapters.torch import torch_check
from harness.failures import diagnose, shrink
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.verdicts import raises_failure, unexplained
from tests.zoo.entries import custom


class Bound(nn.Module):
    """It passes the gradient through below its bound, where the derivative is zero."""

    def forward(self, x):
        return x + (x.clamp(min=-0.5) - x).detach()


class Clamp(nn.Module):
    def forward(self, x):
        return x.clamp(min=-0.5)


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def model(middle, before=torch.clone, after=torch.clone):
    return nn.Sequential(nn.Linear(4, 3), Apply(before), middle, Apply(after), nn.Linear(3, 2))


def function(x, w1, b1, w2, b2):
    return (x @ w1.T + b1).clamp(min=-0.5) @ w2.T + b2


REFERENCES = {"module": lambda: model(Clamp()), "function": lambda: function, "none": lambda: None}
WAIVED = [*NO_VARIANTS, "backward of 2"]


def offered(result):
    found = re.search(r"waive only that with skip=(\[.*\])", result.message)
    return found and [name for name in json.loads(found[1]) if name not in NO_VARIANTS]


@pytest.fixture(autouse=True)
def _no_search(monkeypatch):
    """A cause and a smaller example take most of a failure's time."""
    monkeypatch.setattr(diagnose, "diagnose", lambda *_: [])
    monkeypatch.setattr(shrink, "shrink", lambda reruns, _: reruns.finding)
    monkeypatch.setattr(torch_check, "advice", lambda *_: ())


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 4)


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_submodules_backward_is_offered_for_waiving_and_all_else_is_still_checked(kind, x):
    reference = REFERENCES[kind]()
    assert offered(fails("the gradient to", model(Bound()), x, reference=reference)) == ["backward of 2"]
    result = passes(model(Bound()), x, reference=reference, skip=WAIVED)
    assert "waived with skip: backward of 2" in result.notes
    for place in ("before", "after"):
        wrong = model(Bound(), **{place: doubled_gradient})
        with unexplained():
            fails("the gradient to", wrong, x, reference=reference, skip=WAIVED)


def test_the_forward_of_a_waived_submodule_is_compared(x):
    fails("the output is wrong", model(Apply(torch.relu)), x, reference=model(Clamp()), skip=WAIVED)


def test_a_gradient_that_only_the_reference_stops_is_still_compared(x, verdicts_only):
    reference = model(Clamp(), before=lambda x: (x + x.detach()) / 2)
    fails("the gradient to", model(Bound()), x, reference=reference, skip=WAIVED)


@pytest.mark.slow
def test_an_innocent_submodule_is_not_offered(x):
    def reference(x, *weights):
        return function((x + x.detach()) / 2, *weights)

    assert offered(fails("the gradient to", model(Clamp()), x, reference=reference)) == ["gradient to input"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["module", "none"])
def test_every_variant_runs_past_a_waived_backward(kind, x):
    options = {"reference": REFERENCES[kind](), "skip": ["backward of Bound"]}
    assert harness.check(model(Bound()), x, **options).checks["values"].status == "passed"
    saturating = custom(torch.clone, lambda g, x: g * (x.abs() < 20))
    with unexplained(), raises_failure(match="found by the values check"):
        harness.check(model(Bound(), before=saturating), x, checks=["gradient", "values"], **options)


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.37))

    def forward(self, x, y):
        steps = (x + y.sum()) / self.step
        rounded = steps + (steps.round() - steps).detach()
        return {"value": rounded * self.step, "code": rounded.long(), "size": rounded.abs().mean()}


def test_a_straight_through_estimator_in_a_closure_needs_no_reference(x):
    quantiser = Quantiser()

    def fn(x, y):
        found = quantiser(x.sin(), y=y.cos())
        return found["value"].tanh() * found["size"]

    assert offered(fails("the gradient to", fn, x, x[0])) == ["backward of quantiser"]
    passes(fn, x, x[0], skip=[*NO_VARIANTS, "backward of quantiser"])


@pytest.mark.slow
def test_several_submodules_are_waived_by_their_class(x):
    def twice(kind):
        return nn.Sequential(nn.Linear(4, 4), kind(), nn.Linear(4, 4), kind())

    fn = twice(Bound)
    assert offered(fails("the gradient to", fn, x, reference=twice(Clamp))) == ["backward of Bound"]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in fn.modules())


def bounded(x, w):
    return Bound()(x) * w


def clamped(x, w):
    return x.clamp(min=-0.5) * w


def test_one_input_is_offered_in_place_of_the_whole_check(x):
    options = {"reference": clamped, "checks": ["output", "gradient", "values"]}
    x, w = x / 10, x.flip(0)
    result = fails("the gradient to x", bounded, x, w, skip=[], **options)
    assert offered(result) == ["gradient to x"] and '"values"]' not in result.message
    assert "waived with skip: gradient to x" in passes(bounded, x, w, skip=offered(result), **options).notes


def test_no_waiver_is_offered_that_would_not_clear_the_failure(x):
    assert not offered(fails("the output", lambda x, w: bounded(x, w) + 1, x, x, reference=clamped))
    assert not offered(fails("the gradient", doubled_gradient, x))
    assert not offered(
        fails(
            "got nan",
            custom(torch.clone, lambda g, x: g * x.log()),
            x[:1, :2].abs().neg(),
            reference=torch.clone,
        )
    )


@pytest.mark.parametrize(
    ("fn", "name", "words"),
    [
        (model(Bound()), "backward of Bond", "did you mean 'Bound'"),
        (torch.sin, "backward of sin", "must name a submodule"),
        (lambda x: doubled_gradient(x), "gradient to X", "did you mean 'gradient to x'"),
    ],
)
def test_a_misspelt_waiver_is_an_error_even_if_the_check_fails(fn, name, words, x):
    with pytest.raises(harness.UsageError, match=words):
        passes(fn, x, skip=[*NO_VARIANTS, name])


@pytest.mark.slow
def test_a_waiver_is_saved_with_a_failure_and_replayed(x, tmp_path):
    reference, wrong = model(Clamp()), model(Bound(), before=doubled_gradient)
    saved = fails("the gradient", wrong, x, reference=reference, skip=WAIVED, error_dir=tmp_path).saved
    with raises_failure():
        harness.replay(saved, wrong, reference=reference)
    assert harness.replay(saved, model(Bound()), reference=reference).status == "passed"


@pytest.mark.parametrize(
    "skip", [["output", "gradient"], ["output", "gradient to x"], ["output 0", "output 1", "gradient"]]
)
def test_skipping_everything_is_no_pass(skip, x):
    options = {"reference": lambda x: (x.cos(), x.exp()), "skip": [*skip, "values", "shapes", "modes"]}
    unproved("no output and no gradient", lambda x: (x.sin(), x.tanh()), x, **options)
