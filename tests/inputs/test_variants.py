import json
import re

import pytest

import harness
from tests.inputs.coincidences import HIDDEN, MENDED
from tests.inputs.faulty import FAULTY
from tests.inputs.sound import SOUND


def failure(entry, **options):
    with pytest.raises(harness.VerificationError) as caught:
        entry.check(error_dir=None, **options)
    return caught.value.result


def waiver_in(result):
    return json.loads(re.search(r"skip=(\[.*\])$", result.message)[1])


@pytest.mark.parametrize("entry", FAULTY + HIDDEN, ids=repr)
def test_a_variant_finds_the_fault_and_its_waiver_clears_it(entry):
    result = failure(entry, budget=None)
    assert result.finding.sample.variant == entry.kind, result.message
    assert entry.check(skip=waiver_in(result)).status == "passed"


@pytest.mark.parametrize("entry", SOUND + MENDED, ids=repr)
def test_a_function_may_rely_on_what_its_example_shows(entry):
    assert entry.check(error_dir=None).status == "passed"
