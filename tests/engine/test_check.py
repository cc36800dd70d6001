"""What `harness.check` takes, what it leaves alone, and what it says."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import harness
from harness import UsageError, check
from tests.verdicts import raises_failure
from tests.zoo import FAULTY
from tests.zoo.entries import custom, softmax

ENTRIES = {entry.name: entry for entry in FAULTY}
doubled_gradient = custom(torch.clone, lambda g, x: 2 * g)


@pytest.fixture
def x():
    return torch.randn(6, 32, generator=torch.Generator().manual_seed(0))


def test_a_pass_says_how_much_it_proves(x):
    result = check(softmax, x, reference=lambda x: x.exp() / x.exp().sum(-1, keepdim=True), skip=["values"])
    gradient = result.checks["gradient"]
    assert result.status == "passed" and "values" not in result.checks
    assert 0 < gradient.margin < 1 and 0 < gradient.sensitivity < 1e-4 and gradient.blind_share < 0.1
    assert "a relative error of" in str(result)


def test_the_callers_tensors_and_random_state_are_left_alone(x):
    x.requires_grad_()
    before = x.detach().clone(), torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with raises_failure(match="overwrote"):
        check(ENTRIES["forward_overwrites_input"].fn, x, reference=torch.sin)
    check(lambda x: x * torch.rand_like(x) * np.random.rand() * random.random(), x, checks=["gradient"])
    assert torch.equal(x, before[0]) and x.grad is None
    assert torch.equal(torch.get_rng_state(), before[1])
    assert (np.random.get_state()[1] == before[2]).all() and random.getstate() == before[3]


def test_only_the_inputs_that_require_grad_are_differentiated(x):
    def fn(a, b):
        return a * doubled_gradient(b)

    assert check(fn, x.clone().requires_grad_(), x + 1, reference=torch.mul).status == "passed"
    with raises_failure(match="the gradient to b is wrong"):
        check(fn, x, x + 1, reference=torch.mul)


def test_a_modules_parameters_are_checked_and_its_buffers_kept(x):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.linspace(1, 2, 32))

        def forward(self, x):
            return x * doubled_gradient(self.gain)

    with raises_failure(match="the gradient to gain is wrong"):
        check(Scale(), x)
    with raises_failure(match="the gradient to gain is wrong"):
        check(Scale(), x, reference=lambda x, gain: x * gain)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 4), nn.GELU(), nn.BatchNorm1d(4))
    assert check(model, x, skip=["layout"]).status == "passed"
    assert not model[2].running_mean.any() and model[0].weight.grad is None


def test_nested_inputs_and_outputs(x):
    def nested(inner):
        def fn(pair, *, extra):
            return {"sum": pair[0] + inner(extra["bias"]), "rest": (pair[1].argmax(), None)}

        return fn

    arguments = {"kwargs": {"extra": {"bias": x[0].clone()}}, "reference": nested(torch.clone)}
    assert check(nested(torch.clone), [x, x + 1], **arguments).status == "passed"
    with raises_failure(match=r"the gradient to extra\['bias'\] is wrong"):
        check(nested(doubled_gradient), [x, x + 1], **arguments)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex32_output(x):
    options = {"reference": lambda x: x.chalf(), "checks": ["output", "gradient"]}
    assert check(torch.Tensor.chalf, x, **options).status == "passed"
    with raises_failure(match="the gradient"):
        check(lambda x: (1.01 * x - 0.01 * x.detach()).chalf(), x, **options)


def test_complex_and_integer_tensors(x):
    assert check(torch.fft.fft, torch.complex(x, x.flip(0))).status == "passed"
    whole = (x * 10).long()
    result = check(lambda x: x + x, whole, reference=lambda x: 2 * x)
    assert result.status == "passed" and "nothing is differentiable" in result.notes[0]
    with raises_failure(match="the output is wrong"):
        check(lambda x: x // 2, whole, reference=lambda x: x.div(2, rounding_mode="trunc"))


@pytest.mark.parametrize("reference", ["softmax", harness.reference.softmax])
def test_a_catalogue_op_as_the_reference(x, reference):
    options = {"kwargs": {"dim": -1}, "reference": reference}
    assert check(torch.softmax, x, **options).status == "passed"
    with raises_failure(match="2 times what it should be"):
        check(lambda x, dim: doubled_gradient(x).softmax(dim), x, **options)


@pytest.mark.slow
def test_one_wrong_element_in_a_million_is_located_without_a_reference():
    with raises_failure(match=r"\[654, 321\]"):
        ENTRIES["one_element_in_a_million"].check(alone=True, budget=0)


def test_dtypes_repeat_the_example(x):
    def wrong_in_half(x):
        return (doubled_gradient(x) if x.dtype == torch.float16 else x).sin()

    assert check(wrong_in_half, x, dtypes=["float64", torch.bfloat16]).status == "passed"
    with raises_failure(match="float16"):
        check(wrong_in_half, x, dtypes=[torch.float32, torch.float16])


def test_mutates_allows_a_write_and_checks_what_was_written(x):
    def relu_(x):
        return x.relu_()

    x = x.requires_grad_() * 1
    assert check(relu_, x, reference=torch.relu, mutates=[0]).status == "passed"
    with raises_failure(match="is wrong"):
        check(lambda x: x.abs_(), x, reference=torch.relu, mutates=["x"])


def test_skip_takes_the_name_that_a_failure_prints(x):
    fn = ENTRIES["offset_ignored"].fn
    with raises_failure(match='in its variant "offset"'):
        check(fn, x, reference=torch.sin)
    result = check(fn, x, reference=torch.sin, skip=["offset"])
    assert result.status == "passed" and "offset" in result.checks["layout"].not_checked


def test_a_refused_variant_is_listed_and_fails_nothing(x):
    def dense_only(x):
        assert x.is_contiguous(), "dense only"
        return x.sin()

    result = check(dense_only, x, reference=torch.sin)
    assert result.status == "passed"
    assert any("dense only" in why for why in result.checks["layout"].refused.values())


@pytest.mark.parametrize("declared", [{"precision": "tf32"}, {"slack": 5000}])
def test_a_declared_precision_or_slack_widens_the_bound_and_is_noted(x, declared):
    def rough(x):
        return x.sin() * (1 + 2**-12)

    with raises_failure():
        check(rough, x, reference=torch.sin)
    assert "declared" in check(rough, x, reference=torch.sin, **declared).notes[0]
    with raises_failure():
        check(lambda x: x.sin() * 1.3, x, reference=torch.sin, **declared)


@pytest.mark.parametrize(
    ("fn", "why"),
    [
        (lambda x: functional.dropout(x) * np.random.default_rng().normal(), "is random"),
        (torch.argmax, "nothing is differentiable"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive_with_the_reason(x, fn, why):
    with pytest.raises(harness.Unproved, match=why) as raised:
        check(fn, x)
    assert raised.value.result.status == "inconclusive"


def test_a_reference_that_fails_is_not_blamed_on_the_function(x):
    with pytest.raises(UsageError, match=r"the reference fails on the example.*size"):
        check(torch.sin, x, reference=lambda x: x + torch.ones(5))


def test_an_example_too_large_for_memory_is_refused_before_it_is_copied():
    with pytest.raises(UsageError, match=r"too large.* GiB.*smaller batch"):
        check(torch.sin, torch.zeros(1).expand(10**6, 10**6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": ["gradeint"]}, "did you mean 'gradient'"),
        ({"skip": ["transpose"]}, "did you mean 'transposed'"),
        ({"dtypes": ["flaot16"]}, "did you mean 'float16'"),
        ({"reference": "sofmax"}, "did you mean 'softmax'"),
        ({"devices": ["cuda:99"]}, "cuda:99 cannot be used"),
        ({"order": 0}, "order must be a whole number"),
        ({"slack": 0}, "slack must be a positive"),
        ({"mutates": [4]}, "no argument at position 4"),
    ],
)
def test_a_bad_argument_is_named(x, options, message):
    with pytest.raises(UsageError, match=message):
        check(torch.sin, x, **options)


@pytest.mark.parametrize(
    "name", ["cos_wrong_sign", "offset_ignored", "last_block_dropped", "shared_workspace"]
)
def test_a_saved_failure_replays_as_failing_until_it_is_fixed(name, tmp_path):
    entry = ENTRIES[name]
    with raises_failure(match=r"harness\.replay\(") as raised:
        entry.check(error_dir=tmp_path)
    path = raised.value.result.saved
    with raises_failure():
        harness.replay(path, entry.fn, reference=entry.reference)
    assert harness.replay(path, entry.reference, reference=entry.reference).status == "passed"
