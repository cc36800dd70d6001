"""Which failures are likely to be one bug.

The key follows from one item's evidence alone, so it is the same for any order and number of workers. It
leaves out the pattern of the errors: one dropped block is a wrong tail in a long row, and all zeros in a
short one.
"""

import re
from collections.abc import Collection

from harness.model.finding import Finding


def symptom(finding: Finding) -> str:
    """What went wrong, without the sizes and positions that differ from one example to the next."""
    if not finding.mismatches:
        return re.sub(r"[\[(][^\])]*[\])]|\b(b?float|complex|u?int)?\d+", "_", finding.headline)[:120]
    first = finding.mismatches[0]
    return first.kind if first.kind in ("output", "tangent") else re.sub(r"\[\d+\]", "", first.subject)


def group_of(finding: Finding, causes: Collection[str]) -> str:
    """`causes` are those of the diagnosis. A bug in one layout is not the bug that dense inputs show."""
    sample = finding.sample
    if "layout" in causes:
        return f"{sample.call.op}: layout"
    # A formula may overflow at one end of the range, and cancel at the other.
    end = " at small values" if "small" in causes else ""
    return f"{sample.call.op}: {symptom(finding)}{end}"
