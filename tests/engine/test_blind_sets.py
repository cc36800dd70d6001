"""The blind sets as a regression test. docs/measurements.md has the score that each got first."""

import pytest

from tests.zoo.blind import SETS
from tests.zoo.snapshot import as_recorded

pytestmark = pytest.mark.slow
# Where the verdict and the label disagree, and why.
DISAGREEMENTS = {
    "fp8_emulated": "its example asks for no gradient, and its gradient does differ from the reference's",
    "block_cast_positions": "missed: in a whole bfloat16 block, the rounded positions stay within the bound",
    "sqrtm_differences": "missed: no variant has repeated eigenvalues that the gradient depends on",
    "paged_prefetch": "missed: its example's pages are consecutive, and variants keep them so",
    "embedding_bag_mean": "missed: offsets that only say where each bag starts get no empty bag",
    "int8_gemm_zero_point": "labelled sound, but with an inner size of 0 its output does lose an axis",
}


ENTRIES = {f"{name}/{entry.name}": entry for name in SETS for entry in SETS[name]}


@pytest.mark.parametrize("name", ENTRIES)
def test_the_verdict_is_the_label_unless_it_is_listed(name):
    entry, status = ENTRIES[name], as_recorded(name).status
    assert (status != ("failed" if entry.faulty else "passed")) == (entry.name in DISAGREEMENTS)
