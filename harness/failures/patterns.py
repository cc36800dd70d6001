"""Causes that can be read from one wrong tensor, without running anything."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from harness.model.dtypes import Array
from harness.model.finding import Mismatch

# A pattern is named only if this many elements, each of which could have contradicted it, agree with it.
MIN_WITNESSES = 3
# An element is a witness if the pattern moves it by this many times its bound.
_CLEAR = 3.0
_BLOCKS = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Clue:
    """A likely cause. `cause` is a short fixed name, and `text` the line that the message shows."""

    cause: str
    text: str


def value_pattern(mismatch: Mismatch) -> Clue | None:
    """The simple map from the expected values to the actual ones, if there is one."""
    defined = np.isfinite(mismatch.expected)
    if not (defined.any() and np.isfinite(mismatch.actual[defined]).all()):
        return None
    if not mismatch.actual[defined].any():
        # A tensor that is zero in all but one place proves little: that place may be all that is wrong.
        if np.count_nonzero(mismatch.wrong) < min(MIN_WITNESSES, mismatch.wrong.size):
            return None
        return Clue("zeros", f"{mismatch.subject} is all zeros")
    if mismatch.expected.dtype.kind in "fc" and defined.sum() >= MIN_WITNESSES:
        clue = _factor(mismatch, defined)
        if clue:
            return clue
    for clue, move in _rearrangements(mismatch):
        if _explains(mismatch, move(mismatch.expected), move(np.broadcast_to(mismatch.bound, defined.shape))):
            return clue
    return None


def _explains(mismatch: Mismatch, predicted: Array, bound: Array) -> bool:
    defined = np.isfinite(predicted) & np.isfinite(mismatch.expected)
    residual = np.abs(mismatch.actual * 1.0 - predicted * 1.0)
    if not np.all(residual <= np.abs(bound), where=defined):
        return False
    error = np.abs(mismatch.actual * 1.0 - mismatch.expected * 1.0)
    witnesses = defined & mismatch.wrong & (error > _CLEAR * residual)
    # Equal values are one witness: any error in a constant tensor would look like a factor.
    return len(np.unique(mismatch.expected[witnesses][:1000])) >= MIN_WITNESSES


def _factor(mismatch: Mismatch, defined: Array) -> Clue | None:
    actual, expected = mismatch.actual[defined], mismatch.expected[defined]
    scale = np.abs(expected).max()
    if not scale:
        return None
    fitted = np.real(np.vdot(expected / scale, actual / scale) / np.vdot(expected / scale, expected / scale))
    if not np.isfinite(fitted) or not fitted:
        return None
    # What is left after the fit must be roundoff beside what the fit removes.
    noise = np.linalg.norm((actual - fitted * expected) / scale) / np.linalg.norm(expected / scale)
    if noise > 0.15 * min(abs(fitted - 1), abs(fitted)):
        return None
    if not _explains(mismatch, fitted * mismatch.expected, mismatch.bound * max(abs(fitted), 1)):
        return None
    factor = _simplest(float(fitted), 2 * noise + 1e-12 * abs(fitted))
    if factor == "-1":
        return Clue("factor", f"{mismatch.subject} has the wrong sign")
    return Clue("factor", f"{mismatch.subject} is {factor} times what it should be")


def _simplest(value: float, noise: float) -> str:
    """The value with no more digits than the data support, as 1/n where it is one."""
    if abs(value) < 0.9:
        fraction = Fraction(1, round(1 / value))
        if abs(fraction - value) <= noise < abs(value) ** 2 / 2:
            return str(fraction)
    forms = (f"{value:.{digits}g}" for digits in range(1, 16))
    enough = max(noise, 1e-4 * min(abs(value - 1), abs(value)))
    return f"{float(next((form for form in forms if abs(float(form) - value) <= enough), value)):.15g}"


def _rearrangements(mismatch: Mismatch) -> Iterator[tuple[Clue, Callable[[Array], Array]]]:
    shape, subject = mismatch.expected.shape, mismatch.subject
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    if np.iscomplexobj(mismatch.expected):
        yield Clue("conjugate", f"{subject} is the conjugate of what it should be"), np.conj
    for axis in long_axes:
        yield Clue("reversed", f"{subject} is reversed along axis {axis}"), partial(np.flip, axis=axis)
    if len(long_axes) > 1:
        yield Clue("reversed", f"{subject} is reversed along every axis"), np.flip
    for first, second in itertools.combinations(long_axes, 2):
        clue = Clue("transposed", f"{subject} is transposed in axes {first} and {second}")
        yield clue, partial(_swapped, first=first, second=second)
        if shape[first] != shape[second]:
            yield clue, partial(_unswapped, first=first, second=second)


def _swapped(array: Array, first: int, second: int) -> Array:
    return array.swapaxes(first, second).reshape(array.shape)


def _unswapped(array: Array, first: int, second: int) -> Array:
    return array.reshape(array.swapaxes(first, second).shape).swapaxes(first, second)


@dataclass(frozen=True)
class Tail:
    """The end of an axis, or with no axis, of the flattened tensor."""

    axis: int | None
    start: int
    size: int

    def holds(self, wrong: Array) -> bool:
        """Whether every wrong element lies in it."""
        return not _along(wrong, self.axis)[: self.start].any()

    @property
    def follows_whole_blocks(self) -> bool:
        return any(self.start % block == 0 and self.size - self.start < block for block in _BLOCKS)

    def clue(self, partial_block: bool) -> Clue:
        where = "in memory order" if self.axis is None else f"of axis {self.axis}"
        guess = " (a partial block?)" if partial_block else ""
        return Clue("tail", f"all in the last {self.size - self.start} {where}{guess}")


def tail_of(wrong: Array) -> Tail | None:
    """The tail that holds every wrong element and is mostly wrong itself; of several, the smallest."""
    tails = []
    for axis in [*reversed(range(wrong.ndim)), None]:
        line = _along(wrong, axis)
        start = int(line.argmax())
        length = line.size - start
        if 0 < length <= start and line[start:].sum() > length / 2:
            tails.append(Tail(axis, start, line.size))
    return min(tails, key=lambda tail: (tail.size - tail.start) / tail.size, default=None)


def _along(wrong: Array, axis: int | None) -> Array:
    if axis is None:
        return wrong.reshape(-1)
    return np.asarray(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
