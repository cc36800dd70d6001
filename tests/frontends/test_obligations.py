"""Everything that either side has is compared, or the check is unproved and says how to go on."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import harness
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.zoo.entries import custom


def test_unproved_is_an_error_by_default_and_a_warning_on_request(x):
    result = unproved("no elements", torch.sin, x[:0], reference=lambda x: x.cos())
    assert result.status == "inconclusive" and issubclass(harness.Unproved, harness.VerificationError)
    with pytest.warns(UserWarning, match="the reference is the function itself"):
        assert harness.check(torch.sin, x, reference=torch.sin, skip=NO_VARIANTS, strict=False).warnings


def test_a_pass_without_a_reference_says_what_it_shows(x):
    assert "only that the backward is the derivative" in str(passes(torch.sin, x))
    assert not passes(torch.sin, x, reference="sin").message


Pair, Swapped = namedtuple("Pair", "sin cos"), namedtuple("Swapped", "cos sin")


@pytest.mark.parametrize("kind", [Swapped, make_dataclass("Swapped", ["cos", "sin"]), dict])
def test_outputs_are_matched_by_name(x, kind):
    options = {"reference": lambda x: [Pair(x.sin(), x.cos()), x * 2]}
    passes(lambda x: [kind(cos=x.cos(), sin=x.sin()), x * 2], x, **options)
    fails("output 0 is wrong", lambda x: [kind(cos=x.sin(), sin=x.cos()), x * 2], x, **options)


def test_outputs_with_other_names(x):
    words = "are 'a', 'c', and the reference's are 'a', 'b'"
    fails(words, lambda x: {"a": x, "c": -x}, x, reference=lambda x: {"a": x, "b": -x})
    fails("are at 1, and the reference's are at 0", lambda x: (None, -x), x, reference=lambda x: (-x, None))
    passes(lambda x: (-x, None), x, reference=lambda x: -x)
    passes(lambda x: Pair(*x.max(0)), x, reference=lambda x: x.max(0))
    swapped = namedtuple("Max", "indices values")
    fails("output 0", lambda x: swapped(*x.max(0)), x, reference=lambda x: x.max(0))


def behind_a_head(inner):
    return lambda x, head: inner(x).sin() @ head


def test_a_gradient_that_is_zero_only_on_the_example_hides_no_factor(x):
    inputs, options = (x, torch.zeros(8, 3)), {"reference": behind_a_head(lambda x: x)}
    passes(behind_a_head(torch.clone), *inputs, **options)
    unproved("the gradient to x, as it is empty or zero", behind_a_head(doubled_gradient), *inputs, **options)
    fails("constant head", behind_a_head(doubled_gradient), *inputs, **options, skip=["shapes"])
    unproved("the gradient to x", behind_a_head(doubled_gradient), *inputs)


def test_a_dead_example_hides_no_factor_from_a_default_check(x):
    dead, options = -x.abs() - 1, {"reference": torch.relu, "skip": ["shapes"]}
    passes(lambda x: x.clamp(min=0), dead, **options)
    unproved("the output", lambda x: 2 * x.relu(), dead, **options | {"skip": ["shapes", "shifted"]})


def test_a_gradient_that_is_always_zero_is_compared_as_such(x):
    passes(lambda x, unused: x.floor(), x, x.cos(), reference=lambda x, unused: torch.floor(x))


def test_an_empty_tensor_beside_others_is_given_elements(x):
    options = {"reference": lambda past, x: torch.cat([past, x])}
    passes(lambda past, x: torch.cat([past, x]), x[:0], x, **options)
    unproved("the gradient to past", lambda past, x: x.clone(), x[:0], x, **options)


def test_an_output_that_overflows(x):
    large = (x.abs() + 70).half()
    unproved("the output, as it overflows", lambda x: x * 1000, large, reference=lambda x: 1000 * x)


def test_a_gradient_behind_an_overflow_is_still_judged(x):
    def kernel(beyond):
        return custom(lambda x: x * 1000, lambda g, x: g * torch.where(x > 66, beyond, 1000.0).to(g))

    x[0, 0], options = 70, {"reference": lambda x: x * 1000}
    for beyond in (1000.0, float("inf")):
        passes(kernel(beyond), x.half(), **options)
    fails("the gradient to x is wrong", kernel(2000.0), x.half(), **options)


def test_one_gradient_or_output_can_be_waived_and_no_other(x):
    def kernel(x, w):
        return x * doubled_gradient(w), x.cos().detach()

    options = {"reference": lambda x, w: (x * w, x.sin().detach())}
    passes(kernel, x, x[0], **options, skip=["gradient to w", "output 1", "shapes"])
    fails("gradient to w", kernel, x, x[0], **options, skip=["gradient to x", "output 1"])
    with pytest.raises(harness.UsageError, match="did you mean 'gradient to x'"):
        passes(torch.sin, x, reference=lambda x: x.sin(), skip=[*NO_VARIANTS, "gradients to x"])


def test_a_flag_in_a_tensor_is_turned(x):
    options = {"reference": lambda x, skips: x * 1.0 if skips else x.sin(), "skip": ["shapes"]}
    passes(lambda x, skips: x.where(skips, x.sin()), x, torch.tensor(False), **options)
    fails("skips set to True", lambda x, skips: x.sin(), x, torch.tensor(False), **options)


def test_an_output_that_underflows(x):
    options = {"reference": lambda x: (x - 21).exp()}
    unproved("the output.*as it underflows", lambda x: 2 * (x - 21).exp(), x.half(), **options)
    passes(lambda x: (x.float() - 8).exp().to(x), x.half(), reference=lambda x: (x - 8).exp())


def test_an_output_that_is_empty_on_every_variant(x):
    options = {"reference": lambda x: (x.sin(), x[x > 1e6])}
    unproved("output 1", lambda x: (x.sin(), 2 * x[x > 1e6]), x, **options)


def test_an_example_whose_labels_are_all_ignored(x):
    def loss(factor):
        return lambda x, labels: factor * functional.cross_entropy(x, labels, reduction="sum")

    labels = torch.full((len(x),), -100)
    passes(loss(1.0), x, labels, reference=loss(1))
    unproved("the output, the gradient to x", loss(2.0), x, labels, reference=loss(1))


@pytest.mark.parametrize("label", [0, 255])
def test_a_label_that_the_reference_is_told_to_ignore(x, label):
    def kernel(x, labels, ignores=True):
        return functional.cross_entropy(x, labels.where(labels != label, -100) if ignores else labels % 8)

    labels = torch.tensor([4, 2, 7, 4])
    options = {
        "reference": lambda x, y: functional.cross_entropy(x, y, ignore_index=label),
        "skip": ["shapes"],
    }
    passes(lambda x, labels: kernel(x, labels), x, labels, **options)
    fails(f"labels set to {label}", lambda x, labels: kernel(x, labels, False), x, labels, **options)


class Experts(nn.ModuleList):
    def __init__(self, last=torch.clone):
        super().__init__(nn.Linear(8, 8) for _ in range(3))
        self.last = last

    def forward(self, x, ids):
        results = [expert(x) for expert in self]
        results[-1] = self.last(results[-1])
        return sum((ids == at)[:, None] * result for at, result in enumerate(results))


def test_an_expert_that_the_example_leaves_idle(x):
    ids = torch.tensor([0, 1, 1, 0])
    passes(Experts(), x, ids, reference=Experts())
    unproved("the gradient to 2.weight", Experts(doubled_gradient), x, ids, reference=Experts())
