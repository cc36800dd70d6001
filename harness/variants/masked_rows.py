"""A row that is all -1e9 rounds its scores away, so the bound allows any weights. They must still add up."""

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.finding import Sample
from harness.model.result import Outcome
from harness.variants import controls, indexing

# A total is wrong from this share of the gradient's norm on.
_ROUNDOFFS, _LEAST_SHARE = 16, 0.02


def _has_masked_row(array: Array) -> bool:
    real = dtype_of(array).inexact and not dtype_of(array).complex and array.ndim and array.size
    return bool(real and (widen(array) <= indexing.MASKING).all(-1).any())


def loses_a_total(task: Task, sample: Sample) -> Outcome | None:
    """Fails a gradient whose sum is off, where the reference's is the same in both precisions."""
    if not any(map(_has_masked_row, sample.call.arrays)):
        return None
    comparison = Comparison(task, sample)
    seen = comparison.seen
    native = controls.natively(task, sample.call, seen.cotangents) if seen.gradients else None
    if native is None or not native.gradients or not seen.gradients:
        return None
    expectation = comparison.expectation
    for index, (actual, theirs) in enumerate(zip(seen.gradients, native.gradients), expectation.output_count):
        if actual is None or theirs is None:
            continue
        expected = expectation.values[index]
        room = max(_ROUNDOFFS * expectation.roundoff(index), _LEAST_SHARE) * np.linalg.norm(expected)
        # Only a gradient that rounding scrambles has escaped the bound.
        for axis in range(expected.ndim) if np.linalg.norm(widen(theirs) - expected) > room else ():
            ours, natives = (np.linalg.norm((widen(each) - expected).sum(axis)) for each in (actual, theirs))
            if natives < room / 8 and ours > room * task.settings.slack:
                line = (
                    f"its sums along axis {axis} are off by {ours:.3g}, and the reference's by {natives:.1g}"
                )
                return verdicts.failure(sample, f"{comparison.subject(index)} is wrong", line)
    return None
