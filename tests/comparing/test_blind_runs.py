"""The blind pairs of runs as a regression test. docs/measurements.md has the score that they got first."""

import pytest

import harness
from tests.verdicts import raises_failure
from tests.zoo.blind_runs import ENTRIES

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_the_verdict_and_the_place_are_the_labels(entry):
    if not entry.faulty:
        assert harness.compare(entry.train, entry.reference_train).status == "passed"
        return
    with raises_failure(rf"step {entry.step}\b") as caught:
        harness.compare(entry.train, entry.reference_train)
    assert (entry.place or "") in "\n".join(str(caught.value).splitlines()[:3])
