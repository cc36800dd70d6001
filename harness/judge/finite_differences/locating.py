"""From a direction along which a gradient is wrong, to the elements that are."""

import numpy as np

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.readings import Differencer, Reading
from harness.model.dtypes import Array
from harness.model.finding import Finding
from harness.model.result import Outcome

# Up to this many elements, each is differenced on its own. A rerun needs only one that is wrong.
_FEW, _FEW_IN_A_RERUN = 256, 4
_SOURCE = "expected values are finite differences of the function itself"
_MIRRORED = ", in which each element moves with its mirror image, so their gradients are taken together"


def locate(comparison: Comparison, differencer: Differencer, reading: Reading) -> Outcome:
    gradient, moved = np.asarray(reading.gradient), np.flatnonzero(reading.displacement)
    few = _FEW_IN_A_RERUN if comparison.task.is_rerun else _FEW
    places = moved if moved.size <= few else _bisect(differencer, reading, moved)
    expected, bound = gradient.copy(), np.zeros(gradient.shape)
    for place in places:
        expected.flat[place], bound.flat[place] = _difference(differencer, reading, int(place))
    wrong = np.zeros(gradient.shape, bool)
    wrong.flat[places] = (~(np.abs(gradient - expected) <= bound) & np.isfinite(expected)).flat[places]
    index = comparison.expectation.output_count + comparison.call.wrt.index(reading.position)
    sample, headline = comparison.asked_as("gradcheck"), f"{comparison.subject(index)} is wrong"
    if not wrong.any():
        line = (
            f"along a random direction it predicts a change of {reading.predicted:.6g}, "
            f"and the function changes by {reading.measured:.6g} +- {reading.tolerance:.1g}"
        )
        return verdicts.failure(sample, headline, line)
    mismatch = comparison.mismatch(index, gradient, expected, bound, wrong)
    source = _SOURCE + (_MIRRORED if differencer.structures[reading.position].mirror else "")
    if places is moved:
        return verdicts.wrong_values(sample, [mismatch], [source])
    lines = [
        f"one of {gradient.size} elements was located by bisection; others may be wrong too",
        verdicts.worst_element(mismatch).removeprefix("worst "),
        source,
    ]
    return verdicts.failed(Finding(sample, headline, [mismatch], lines, complete=False))


def _only(reading: Reading, places: Array | int) -> Array:
    displacement = np.zeros_like(reading.displacement)
    displacement.flat[places] = reading.displacement.flat[places]
    return displacement


def _bisect(differencer: Differencer, reading: Reading, places: Array) -> Array:
    """The error is linear in the direction, so what one half does not hold, the other does."""
    if (not_finite := places[~np.isfinite(reading.gradient.flat[places])]).size:
        return not_finite[:1]
    error = reading.measured - reading.predicted
    while places.size > 1:
        first, second = np.array_split(places, 2)
        half = differencer.along(reading, _only(reading, first))
        part = half.measured - half.predicted
        places, error = (first, part) if abs(part) >= abs(error - part) else (second, error - part)
    return places


def _difference(differencer: Differencer, reading: Reading, place: int) -> tuple[complex, float]:
    """One element's gradient, and how far off that may be."""
    value: complex = 0.0
    bound, displacement = 0.0, _only(reading, place)
    is_complex = displacement.dtype.kind == "c"
    parts = [displacement.real + 0j, 1j * displacement.imag] if is_complex else [displacement]
    for part in parts:
        found = differencer.along(reading, part)
        value += found.measured / np.conj(part.flat[place])
        bound += found.tolerance / abs(part.flat[place])
    return value, bound
