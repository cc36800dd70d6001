"""Whether a result lies in the convex hull of the reference's results at nearby points.

Everything here is one flat real vector, measured from the reference's value at the point itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import Array

# Samples come in opposite pairs, so that one of each pair crosses a near kink.
_PAIRS, _PAIRS_PER_ROUND = 32, 4
_LARGEST_JOINT_SET = 4096
_WIDE_TIE = 4

# From a seed, a signed nudge size in roundings, and the direction in which to push each element, to the
# reference's change. None if the reference refuses that point.
Sampler = Callable[[int, float, Array], Array | None]


@dataclass(frozen=True)
class Verdict:
    # None if the result is in the hull.
    wrong: Array | None
    # More ties than the samples could cover.
    undecided: bool = False


class _Hull:
    """The jumps seen so far: each element's range, and how the elements move together."""

    def __init__(self, size: int, holds_reference: bool, directions: Sequence[Array]) -> None:
        start = 0.0 if holds_reference else np.inf
        self.low, self.high = np.full(size, start), np.full(size, -start)
        self.moved = np.zeros(size, bool)
        self.undefined = np.zeros(size, bool)
        self.inner_hits = np.zeros(size, np.int8)
        self.directions = directions
        self.count = 0
        self.projections: list[list[float]] = [[0.0] * len(directions)] if holds_reference else []
        self.jumps: list[tuple[Array, Array]] | None = [(np.zeros(0, int), np.zeros(0))] * holds_reference

    def add(self, change: Array, smooth: Array, bound: Array) -> None:
        self.count += 1
        self.undefined |= np.isnan(change)
        jumped = (np.abs(change) > smooth) & np.isfinite(change)
        jump = np.where(jumped, change, 0.0)
        self.moved |= jumped
        margin = 2 * smooth + bound
        self.inner_hits += jumped & (jump > self.low + margin) & (jump < self.high - margin) & self._far(jump)
        np.minimum(self.low, jump, out=self.low)
        np.maximum(self.high, jump, out=self.high)
        self.projections.append([float(direction @ jump) for direction in self.directions])
        if self.jumps is not None and np.count_nonzero(self.moved) <= _LARGEST_JOINT_SET:
            self.jumps.append((np.flatnonzero(jumped), jump[jumped]))
        else:
            self.jumps = None

    def _far(self, jump: Array) -> Array:
        return np.minimum(jump - self.low, self.high - jump) > (self.high - self.low) / 16

    def out_of_range(self, error: Array, bound: Array) -> Array:
        # A sum of many jumps has tails that the samples do not reach.
        room = bound + np.where(self.inner_hits >= 4, (self.high - self.low) / 2, 0.0)
        return ~((error >= self.low - room) & (error <= self.high + room) | self.undefined)

    def may_be_unreached(self, wrong: Array, error: Array, bound: Array, point: Array | None) -> bool:
        """Whether the wrong elements are in a wide tie, such as a median's, that no sample gave to them."""
        varied = self.high - self.low > bound
        if point is None or (wrong & varied).any() or not np.isfinite(error[wrong]).all():
            return False
        tied, counts = np.unique(np.abs(point[varied]), return_counts=True)
        if not np.isin(np.abs(point[wrong]), tied[counts >= _WIDE_TIE]).all():
            return False
        return not self._breaks_a_sum(np.flatnonzero(self.moved | wrong), error, bound)

    def disagreeing(self, error: Array, bound: Array) -> Array | None:
        """The elements that leave a direction along which all samples agree."""
        members = np.flatnonzero(self.moved & ~self.undefined & np.isfinite(error))
        if not members.size or self.undefined.any():
            return None
        residual = self._residual(members, error, bound)
        if residual is None:
            residual = np.full(members.size, self._breaks_a_sum(members, error, bound))
            residual &= np.abs(error[members] - self.low[members]) > bound[members]
        wrong = np.zeros(error.size, bool)
        wrong[members] = residual
        return wrong if wrong.any() else None

    def _residual(self, members: Array, error: Array, bound: Array) -> Array | None:
        if self.jumps is None:
            return None
        samples = np.zeros((len(self.jumps), members.size))
        for row, (places, values) in zip(samples, self.jumps):
            kept = np.isin(places, members)
            row[members.searchsorted(places[kept])] = values[kept]
        unit = np.maximum(bound[members], 1e-9 * (self.high - self.low)[members])
        centre = samples.mean(0)
        _, strengths, axes = np.linalg.svd((samples - centre) / unit, full_matrices=False)
        noise = 0.5 * (np.sqrt(len(samples)) + np.sqrt(members.size))
        free = axes[strengths > noise]
        if 3 * len(free) > len(samples):
            return None
        offset = (error[members] - centre) / unit
        return np.abs(offset - (free @ offset) @ free) > 2 + noise

    def _breaks_a_sum(self, members: Array, error: Array, bound: Array) -> bool:
        """With more free directions than samples, only those that ties usually conserve can be tried."""
        seen = np.array(self.projections)
        for direction, values in zip(self.directions, seen.T):
            room = 3 * np.linalg.norm(direction[members] * bound[members])
            if np.ptp(values) <= room and abs(direction[members] @ error[members] - values.mean()) > 2 * room:
                return True
        return False


def judge(
    error: Array,
    bound: Array,
    smooth: Array,
    sample: Sampler,
    nudges: Sequence[float],
    point: Array | None,
    holds_reference: bool = True,
) -> Verdict:
    """Judge `error`, the result less the reference.

    `smooth` is the most that an element moves per rounding without a kink. `point` holds the input that each
    element is the gradient to; without it, each is held to its own range only.
    `holds_reference` is False if the reference's own value is in doubt.
    """
    # Moving all tied elements alike, or all in magnitude alike, keeps them tied.
    directions = () if point is None else (np.ones_like(point), np.sign(np.nan_to_num(point)))
    hull = _Hull(error.size, holds_reference, directions)
    wrong = ~(np.abs(error) <= bound)
    counts = [np.count_nonzero(wrong)]
    for pair in range(_PAIRS):
        nudge = nudges[pair % len(nudges)]
        # Pushing the wrong elements apart reaches the corners of a wide tie sooner than chance does.
        beyond = error - np.clip(error, hull.low, hull.high) if hull.count else error
        push = np.where(wrong & np.isfinite(error), np.sign(beyond), 0.0) * (pair % 4 != 0)
        for signed in (nudge, -nudge):
            change = sample(pair, signed, push)
            if change is not None:
                hull.add(change, nudge * smooth, bound)
        if not hull.count:
            return Verdict(wrong if wrong.any() else None)
        wrong = hull.out_of_range(error, bound)
        if (pair + 1) % _PAIRS_PER_ROUND:
            continue
        counts.append(np.count_nonzero(wrong))
        if not wrong.any() and (point is None or not hull.moved.any()):
            return Verdict(None)
        stuck = len(counts) > 2 and counts[-1] >= counts[0] > 0 and not (wrong & hull.moved).any()
        if stuck and not hull.may_be_unreached(wrong, error, bound, point):
            return Verdict(wrong)
    if wrong.any():
        closing_in = counts[-1] < counts[-2] < counts[-3]
        return Verdict(wrong, bool(closing_in) or hull.may_be_unreached(wrong, error, bound, point))
    return Verdict(hull.disagreeing(error, bound))
