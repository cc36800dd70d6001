"""Each variant finds a fault that the example hides, and none fails a function that relies on the example."""

import pytest

from harness import engine
from harness.model.settings import CHECKS
from tests.variants.checking import failure, waiver_in
from tests.variants.coincidences import HIDDEN, MENDED
from tests.variants.faulty import FAULTY
from tests.variants.sound import SOUND

CHECK_OF = {name: check for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ())}
# They loop in Python along an axis that is made long.
LOOPING = ("scan", "tiled", "causal_attention", "masked_attention")


@pytest.mark.parametrize("entry", FAULTY + HIDDEN, ids=repr)
def test_the_variant_alone_finds_the_fault(entry, verdicts_only):
    check = CHECK_OF[entry.kind]
    others = [name for name in CHECK_OF if CHECK_OF[name] == check and name != entry.kind]
    result = failure(entry.check, checks=["output", "gradient", check], skip=others)
    assert result.finding.sample.variant == entry.kind, result.message


@pytest.mark.slow
@pytest.mark.parametrize("entry", FAULTY + HIDDEN, ids=repr)
def test_the_variant_is_reported_and_its_waiver_clears_it(entry):
    result = failure(entry.check)
    assert result.finding.sample.variant == entry.kind, result.message
    assert entry.check(skip=waiver_in(result)).status == "passed"


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(each, marks=[pytest.mark.slow] * any(word in each.name for word in LOOPING))
        for each in SOUND + MENDED
    ],
    ids=repr,
)
def test_a_function_may_rely_on_what_its_example_shows(entry):
    assert entry.check().status == "passed"
