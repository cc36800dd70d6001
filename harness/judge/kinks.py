"""Whether a result lies in the convex hull of the reference's results on either side of its ties.

Everything here is one flat real vector, measured from the reference's value at the point itself.
"""

from collections.abc import Iterator

import numpy as np

from harness.judge.totals import weights_of_totals
from harness.model import allowances
from harness.model.dtypes import Array

_LARGEST_JOINT_SET = 4096
_CROWD = 16


class Hull:
    """The jumps seen so far: each element's range, and how the elements move together."""

    def __init__(self, like: Array, holds_reference: bool, point: Array | None) -> None:
        """`point` holds the input that each element is the gradient to. Without it only ranges count."""
        start = 0.0 if holds_reference else np.inf
        self.low, self.high = np.zeros_like(like) + start, np.zeros_like(like) - start
        self.moved = np.zeros_like(like, bool)
        self.count = 0
        self._point = point
        self._inner_hits = np.zeros_like(like, np.int8)
        self._directions = [] if point is None else weights_of_totals(point)
        # Each jump's total along each direction.
        self._projections: list[list[float]] = []
        # Each jump's places and values, until too many elements have moved.
        self._jumps: list[tuple[Array, Array]] | None = []
        if holds_reference:
            self._projections.append([0.0] * len(self._directions))
            self._jumps.append((np.zeros(0, int), np.zeros(0)))

    def add(self, jump: Array, bound: Array) -> None:
        self.count += 1
        jumped, width = jump != 0, self.high - self.low
        self.moved |= jumped
        inside = np.minimum(jump - self.low, self.high - jump)
        self._inner_hits += jumped & (inside > bound) & (inside > width / 16)
        np.minimum(self.low, jump, out=self.low)
        np.maximum(self.high, jump, out=self.high)
        self._projections.append([float(np.vdot(direction, jump)) for direction in self._directions])
        if self._jumps is not None and np.count_nonzero(self.moved) <= _LARGEST_JOINT_SET:
            self._jumps.append((np.flatnonzero(jumped), np.asarray(jump[jumped])))
        else:
            self._jumps = None

    def excess(self, error: Array) -> Array:
        """How far each element lies above or below its range."""
        if not self.count:
            return error
        # A sum of many jumps has tails that the samples do not reach.
        tail = np.where(self._inner_hits >= 4, (self.high - self.low) / 2, 0.0)
        return error - np.clip(error, self.low - tail, self.high + tail)

    def may_reach(self, wrong: Array) -> bool:
        """Whether a wrong element has jumped, or is tied with one that has and may yet get its turn."""
        if (wrong & self.moved).any():
            return True
        if self._point is None or not self.moved.any():
            return False
        return bool(np.isin(np.abs(self._point[wrong]), np.unique(np.abs(self._point[self.moved]))).any())

    def is_wide_tie(self, wrong: Array, error: Array, bound: Array, near: Array) -> bool:
        """Whether the wrong elements are in a wide tie, such as a median's, that no sample gave to them.

        `near` is what near kinks add to the bound.
        """
        point, width, room = self._point, self.high - self.low, bound + near
        varied = width > room
        if point is None or not (allowances.WIDE_TIE and varied.any() and wrong.any()):
            return False
        tied, counts = np.unique(np.abs(point[varied]), return_counts=True)
        # A reference that splits the gradient evenly moves every tied element, by its small share.
        shared = 16 * width[wrong].max() < width.max() and any(self._sums_kept(varied, room))
        # In a crowded top k, the samples give each element one rank, and not every rank that it may have.
        crowded = np.isin(np.abs(point[wrong]), tied[counts >= _CROWD]).all()
        ranked = crowded and self._trades_ranks(wrong, self.moved | wrong | (near > 0), error, bound)
        if (wrong & varied).any() and not (shared or ranked):
            return False
        return bool(
            np.isin(np.abs(point[wrong]), tied[counts >= allowances.WIDE_TIE.size]).all()
            and np.abs(error[wrong]).max() <= 2 * width.max()
            and not self._breaks_a_sum(self.moved | wrong, error, room)
        )

    def _trades_ranks(self, wrong: Array, members: Array, error: Array, bound: Array) -> bool:
        """True if the errors only move gradient among tied elements and keep its sum.

        ReLU-like kinks keep no sum, so they do not qualify.
        """
        return bool(
            (np.abs(error[wrong]) <= (self.high - self.low).max() + bound[wrong]).all()
            and any((direction[wrong] != 0).all() for direction, _, _ in self._sums_kept(members, bound))
            and not self._breaks_a_sum(members, error, bound)
        )

    def disagreeing(self, error: Array, bound: Array) -> tuple[Array, bool]:
        """The elements that leave a direction along which all samples agree, and whether that is settled."""
        wrong, members = np.zeros_like(error, bool), self.moved
        if self._point is None or not members.any():
            return wrong, True
        residual = self._residual(members, error, bound)
        if residual is not None:
            wrong[members] = residual
        elif self._breaks_a_sum(members, error, bound):
            wrong = members & (np.maximum(np.abs(error), np.abs(error - self.low)) > bound)
        return wrong, not wrong.any() and (residual is not None or self._jumps is None)

    def _residual(self, members: Array, error: Array, bound: Array) -> Array | None:
        """The members whose error leaves the span of the jumps. None if the samples are too few to tell."""
        if self._jumps is None:
            return None
        members = np.flatnonzero(members)
        samples = np.zeros((len(self._jumps), members.size))
        for row, (places, values) in zip(samples, self._jumps):
            row[members.searchsorted(places)] = values
        unit = np.asarray(np.maximum(bound[members], 1e-9 * (self.high - self.low)[members]))
        centre = samples.mean(0)
        _, strengths, axes = np.linalg.svd((samples - centre) / unit, full_matrices=False)
        noise = 0.5 * (np.sqrt(len(samples)) + np.sqrt(members.size))
        free = axes[strengths > noise]
        if 3 * len(free) > len(samples):
            return None
        offset = (np.asarray(error[members]) - centre) / unit
        return np.abs(offset - (free @ offset) @ free) > 2 + noise

    def _sums_kept(self, members: Array, bound: Array) -> Iterator[tuple[Array, float, float]]:
        """Each direction along which all samples agree, with their value and the room around that."""
        for direction, values in zip(self._directions, np.array(self._projections).T):
            room = 3 * float(((direction[members] * bound[members]) ** 2).sum()) ** 0.5
            if np.ptp(values) <= room:
                yield direction, values.mean(), room

    def _breaks_a_sum(self, members: Array, error: Array, bound: Array) -> bool:
        """With more free directions than samples, only those that ties usually conserve can be tried."""
        return any(
            abs(np.vdot(direction[members], error[members]) - value) > 2 * room
            for direction, value, room in self._sums_kept(members, bound)
        )
