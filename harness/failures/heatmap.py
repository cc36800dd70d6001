"""Where the errors lie, at a size that a report can draw."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import Array
from harness.model.finding import Mismatch
from harness.model.result import Result

MAX_ROWS, MAX_COLUMNS = 24, 64
# Stands for an error that is infinite or NaN, or has a bound of zero.
CEILING = 1e6


def _error_ratio(mismatch: Mismatch) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(mismatch.actual * 1.0 - mismatch.expected * 1.0) / mismatch.bound)


def worst_error(mismatches: Sequence[Mismatch]) -> float | None:
    """As a multiple of its bound. None if it is infinite or NaN, or has a bound of zero."""
    worst = np.max([_error_ratio(mismatch)[mismatch.wrong].max(initial=0) for mismatch in mismatches])
    return float(worst) if np.isfinite(worst) else None


def measure_failures(result: Result) -> None:
    """Give each failed check that compared values its margin, for the reports."""
    for name in result.failed_checks:
        if (finding := result.checks[name].finding) and finding.mismatches:
            result.checks[name].margin = worst_error(finding.mismatches)


def severity(mismatch: Mismatch) -> Array:
    """Each error as a multiple of its bound: finite, and above 1 exactly where the element is wrong."""
    ratio = _error_ratio(mismatch)
    wrong = np.fmax(np.fmin(ratio, CEILING), 1.01)
    return np.where(mismatch.wrong, wrong, np.where(np.isfinite(ratio), np.minimum(ratio, 1.0), 0.0))


def worst_index(mismatch: Mismatch) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(severity(mismatch).argmax(), np.shape(mismatch.wrong))))


def heatmap(mismatch: Mismatch) -> dict[str, Any] | None:
    """The last axis runs across and all others down. A cell shows the worst element that it covers."""
    shape = np.shape(mismatch.wrong)
    if not np.size(mismatch.wrong):
        return None
    cells = severity(mismatch).reshape(-1, shape[-1] if shape else 1)
    for axis, limit in ((1, MAX_COLUMNS), (0, MAX_ROWS)):
        count = min(cells.shape[axis], limit)
        cells = np.maximum.reduceat(cells, np.arange(count) * cells.shape[axis] // count, axis)
    worst, indices = worst_error([mismatch]), np.nonzero(mismatch.wrong) if shape else ()
    return {
        "subject": mismatch.subject,
        "shape": list(shape),
        "cells": cells.round(2).tolist(),
        # Unlike the cells, it does not stop at CEILING.
        "worst": worst and float(f"{worst:.2g}"),
        # The lowest wrong index along each axis.
        "starts": [int(along.min()) for along in indices if along.size],
    }
