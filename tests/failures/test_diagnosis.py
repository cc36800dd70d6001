import pytest
import torch

import harness
from harness.failures.reruns import Reruns
from tests.failures.hints import diagnosed
from tests.verdicts import raises_failure
from tests.zoo import FAULTY
from tests.zoo.entries import custom

ENTRIES = {entry.name: entry for entry in FAULTY}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("square_missing_two", "is 1/2 times what it should be"),
        ("cos_wrong_sign", "has the wrong sign"),
        ("zero_gradient", "is all zeros"),
        ("transpose_not_undone", "is transposed in axes 0 and 1"),
        ("flip_not_undone", "is reversed along axis 1"),
        ("repeated_index_overwrites", "is not summed over repeats"),
        ("bias_takes_one_row", "is not summed over the broadcast"),
        ("cotangent_ignored", "ignores the cotangent"),
        ("second_cotangent_ignored", "ignores the cotangent of output 1"),
        ("saved_input_assumed_dense", "the same values pass when dense"),
        ("prod_divides_by_input", "only with exact zeros"),
        ("every_tie_gets_it_all", "only with ties"),
        ("sigmoid_gradient_overflows", "only at large values"),
        ("biased_variance", "the forward is already wrong"),
    ],
)
def test_the_message_names_the_cause(name, words):
    with raises_failure(match=words):
        ENTRIES[name].check()


def test_a_wrong_tail_reads_as_a_partial_block():
    entry = ENTRIES["last_block_dropped"]
    x = entry.example()[0].repeat(1, 33)[:3, :1031].contiguous()
    with raises_failure(match=r"21 of 3093 elements, all in the last 7 of axis 1"):
        harness.check(entry.fn, x, reference=entry.reference)


@pytest.mark.slow
@pytest.mark.parametrize("entry", FAULTY, ids=repr)
def test_no_hint_is_wrong(entry):
    assert not {cause: text for cause, text in diagnosed(entry).items() if cause not in entry.causes}


def test_the_equal_axes_of_a_filter_are_not_grown_to_a_block_each(monkeypatch):
    grown = []
    resized = Reruns.resized

    def watched(self, call, group, size):
        grown.append(size ** len(group.axes))
        return resized(self, call, group, size) if grown[-1] < 1e6 else []

    monkeypatch.setattr(Reruns, "resized", watched)
    with raises_failure():
        harness.check(
            lambda w: w.transpose(0, 1) + w.transpose(1, 2) + w.transpose(2, 3) + (7 * w).sin() / 100,
            torch.randn(3, 3, 3, 3),
            reference=lambda w: w.transpose(0, 1) + w.transpose(1, 2) + w.transpose(2, 3),
        )
    assert max(grown, default=0) < 1e6


def message(fn, *inputs, checks=("output", "gradient"), **options):
    with raises_failure() as raised:
        harness.check(fn, *inputs, checks=checks, **options)
    return raised.value.result.message


def test_a_detached_norm_is_not_blamed_on_tf32():
    def weight_decomposed(norm):
        return lambda x, w, a: x @ ((w + a / 300) / norm((w + a / 300).norm(dim=0)))

    def nearly_detached(norm):
        return norm + (norm.detach() - norm) / 1000

    torch.manual_seed(0)
    fn, reference, inputs = (
        weight_decomposed(nearly_detached),
        weight_decomposed(torch.clone),
        torch.randn(3, 8, 8),
    )
    harness.check(fn, *inputs, reference=reference, checks=["gradient"], precision="tf32")
    assert "tf32" not in message(fn, *inputs, reference=reference).lower()


def test_random_numbers_are_blamed_only_if_the_backward_draws_some():
    def mask(x):
        return torch.rand_like(x) < 0.5

    def passes_through(x):
        return (x + (x.relu() - x).detach()) * mask(x)

    torch.manual_seed(0)
    x, redraws = torch.randn(2, 8), custom(lambda x: x * mask(x), lambda g, x: g * mask(x))
    assert "random" not in message(passes_through, x, reference=lambda x: x.relu() * mask(x))
    assert "draws random numbers of its own" in message(redraws, x, reference=lambda x: x * mask(x))


def naive_tanh(x):
    return (torch.exp(2 * x) - 1) / (torch.exp(2 * x) + 1)


def test_overflow_and_cancellation_are_two_causes():
    x, options = torch.tensor([0.5, -1.0, 2.0, 1.5]), {"reference": torch.tanh, "checks": ["output"]}
    assert "a second cause makes it fail at small values" in message(naive_tanh, 50 * x, **options)
    assert "a second cause makes it fail at large values" in message(naive_tanh, x / 1e6, **options)
    mended = message(lambda x: torch.expm1(2 * x) / (torch.exp(2 * x) + 1), 50 * x, **options)
    assert "only at large values" in mended
    groups = set()
    for scale in (50, 1e-6):
        with raises_failure() as raised:
            harness.check(naive_tanh, scale * x, **options)
        groups.add(raised.value.result.group)
    assert len(groups) == 2
