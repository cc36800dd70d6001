"""At a tie the gradient may go to any of the tied elements, but their total stays the same.

Which totals are kept is read from the reference's gradients at nearby points: those of each row along an
axis, of each trailing block, and of a whole tensor. Everything is measured from the reference's own value.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from harness.model.dtypes import Array


def weights_of_totals(point: Array) -> list[Array]:
    """A maximum keeps the gradient's plain total. A maximum of magnitudes weights it by the input's sign."""
    return [np.ones_like(point), np.sign(np.nan_to_num(point))]


class Totals:
    """Of one gradient."""

    def __init__(self, point: Array, bound: Array, holds_reference: bool) -> None:
        """`point` is the input that it is the gradient to."""
        long = [axis for axis, size in enumerate(point.shape) if size > 1]
        rows, blocks = [(axis,) for axis in long], [tuple(long[at:]) for at in range(len(long))]
        self._kinds = list(itertools.product(weights_of_totals(point), dict.fromkeys([*rows, *blocks])))
        self._bound, self._rooms = bound, list(self._sums(bound, signed=False))
        self._first = [np.zeros_like(room) for room in self._rooms] if holds_reference else None
        # How far each total has been from that; infinite once it is seen not to be kept.
        self._reaches = [np.zeros_like(room) for room in self._rooms]
        self._traded = np.zeros_like(point, bool)

    def _sums(self, values: Array, signed: bool = True) -> Iterator[Array]:
        for weight, axes in self._kinds:
            yield (values * (weight if signed else np.abs(weight))).sum(axes, keepdims=True)

    def add(self, change: Array, bounds: float) -> None:
        """The gradient at a nearby point. Without a kink, it would have moved by at most so many bounds."""
        sums = list(self._sums(change))
        self._first = self._first or sums
        self._traded |= np.abs(change) > self._bound
        for at, (total, first, room) in enumerate(zip(sums, self._first, self._rooms)):
            distance = np.abs(total - first)
            reach = np.where(distance <= bounds * room, distance, np.inf)
            self._reaches[at] = np.maximum(self._reaches[at], reach)

    def broken(self, error: Array) -> Array:
        """The elements to blame for a total that every nearby point keeps, and this error does not."""
        wrong = np.zeros_like(self._traded)
        totals, traders = self._sums(error), self._sums(self._traded * 1.0, signed=False)
        for at, (total, first, count) in enumerate(zip(totals, self._first or (), traders)):
            wrong |= (count > 1) & (np.abs(total - first) > self._rooms[at] + self._reaches[at])
        return wrong & (self._traded | (np.abs(error) > self._bound))
