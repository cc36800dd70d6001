import pytest
import torch

import harness
from harness.failures.reruns import Reruns
from tests.failures.hints import diagnosed
from tests.verdicts import raises_failure
from tests.zoo import FAULTY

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
