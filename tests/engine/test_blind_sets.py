"""The blind sets as a regression test. docs/measurements.md has the score that each got first."""

import pytest

import harness
from tests.zoo.blind import SETS

pytestmark = pytest.mark.slow
# Where the verdict and the label disagree, and why.
DISAGREEMENTS = {
    "fp8_emulated": "its example asks for no gradient, and its gradient does differ from the reference's",
    "block_cast_positions": "missed: in a whole bfloat16 block, the rounded positions stay within the bound",
    "solve_same_factors": "missed: its example is symmetric, and variants keep it so",
    "sqrtm_differences": "missed: no variant has repeated eigenvalues that the gradient depends on",
}


def entries():
    for name, entries in SETS.items():
        for entry in entries:
            why = DISAGREEMENTS.get(entry.name)
            marks = [pytest.mark.xfail(reason=why, strict=True)] if why else []
            yield pytest.param(entry, id=f"{name}-{entry.name}", marks=marks)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", list(entries()))
def test_the_verdict_is_the_label(entry, monkeypatch):
    monkeypatch.setattr("harness.frontends.torch_check.explain", lambda *_: None)
    fn, reference, args, kwargs = entry.build()
    try:
        result = harness.check(fn, *args, kwargs=kwargs, reference=reference)
    except harness.VerificationError as error:
        result = error.result
    assert result.status == ("failed" if entry.faulty else "passed"), result.message
