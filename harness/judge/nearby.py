"""The rules for ties and kinks: what the reference gives at nearby points may be right too.

A tie is a jump that survives a nudge far smaller than any rounding. A near kink is a jump that rounding at
its real size brings about.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.judge.bounds import magnitudes, mean, typical_size
from harness.judge.elements import equal_or_both_nan, remaining
from harness.judge.expectation import Expectation
from harness.judge.kinks import Hull
from harness.judge.spread import LINEAR_STEP
from harness.judge.totals import Totals
from harness.model import allowances
from harness.model.dtypes import Array, as_array
from harness.oracles.rounding.noise import Noise, RealRounding
from harness.oracles.rounding.precision import error_of

# Samples come in opposite pairs, so that one of each pair crosses a kink.
_PAIRS, _PAIRS_PER_ROUND = 32, 4
# The first pairs move every element one way, the later or the earlier ones further. That reaches the usual
# conventions at once: the first or the last of a tie wins, and every zero counts as positive or negative.
_RAMPS = 2
# How far a zero is moved, as a share of a typical element: enough to survive being added to one.
_ZERO_NUDGE = 2.0**-40
# Some samples stay closer still, inside any epsilon that guards a division by zero.
_CLOSEST_ZERO_NUDGE = 2.0**-80
# From this many wrong elements on, the search gives up sooner: more samples will not explain them all.
_MANY = 16


@dataclass
class Nearby:
    """By the tensor's index."""

    wrong: dict[int, Array]
    # What near kinks add to the bound, flat.
    room: dict[int, Array]
    # Elements of wide ties, which no sample confirmed.
    unreached: dict[int, Array]
    allowances: set[str]


def judge_nearby(
    expectation: Expectation,
    actual: dict[int, Array],
    settled: dict[int, Array],
    *,
    move_inputs: bool,
    holds_reference: bool = True,
    brief: bool = False,
) -> Nearby:
    """Judge the tensors in `actual`, but for their `settled` elements.

    `holds_reference` is False if the reference's own value is in doubt. A `brief` search may give up after
    its first round.
    """
    points = _Neighbourhood(expectation, list(actual), move_inputs, holds_reference)
    measured = points.flat(list(actual.values()))
    free = points.flat([np.broadcast_to(settled.get(at, False), actual[at].shape) for at in actual]) != 0
    free |= ~np.isfinite(points.centre) & equal_or_both_nan(measured, points.centre)
    points.live &= ~free
    search = _Search(points, np.where(free, 0, measured - points.centre), brief)
    search.run()
    return search.conclusion()


class _Search:
    """Samples nearby points until they explain every wrong element, or stop explaining more."""

    def __init__(self, points: "_Neighbourhood", error: Array, brief: bool) -> None:
        self._points, self._bound, self._error, self._brief = points, points.bound, error, brief
        self._hull = Hull(error, points.holds_reference, points.inputs)
        # How far each element is outside the hull, and what near kinks add to its bound.
        self._excess, self._near = np.abs(error), np.zeros_like(error)
        self._wrong = self._beyond_bound = ~(self._excess <= self._bound)
        # The count of wrong elements at the start, and after each round.
        self._counts = [np.count_nonzero(self._wrong)]
        self._is_wide_tie = False

    def run(self) -> None:
        # Among many kinks, chance does not find each one that real rounding crosses.
        if allowances.NEAR_KINK and (change := self._points.when_rounded()) is not None:
            explained = self._wrong & self._points.live & (np.abs(self._error - change) <= self._bound)
            self._near = np.where(explained, np.abs(change), 0.0)
            self._wrong = self._wrong & (self._near == 0)
            if self._near.any() and not self._wrong.any():
                return
        for pair in range(_PAIRS):
            self._sample(pair)
            if (pair + 1) % _PAIRS_PER_ROUND == 0 and self._ends_after_round():
                return

    def _sample(self, pair: int) -> None:
        """A pair of nudges, which find ties, and then a pair of real-sized errors, which find near kinks."""
        points, hull, error, live = self._points, self._hull, self._error, self._points.live
        # Pushing the wrong elements apart reaches the corners of a wide tie sooner than chance does.
        push = np.where(self._wrong & np.isfinite(error), np.sign(hull.excess(error)), 0.0) * (pair % 4 != 0)
        jumps: list[Array | float] = [0.0, 0.0]
        if allowances.TIE and (pair < _PAIRS_PER_ROUND or hull.moved.any()):
            for side, sign in enumerate((1, -1)):
                if (jump := points.jump(pair, sign, push)) is not None:
                    jumps[side] = jump
                    hull.add(jump, self._bound + points.smooth)
        self._excess = np.abs(hull.excess(error)) - hull.moved * points.smooth
        self._wrong = ~(self._excess <= self._bound + self._near)
        if self._wrong.any() and allowances.NEAR_KINK and points.rounds and pair >= _RAMPS:
            crossed, lost = points.crossing(pair, push, jumps)
            self._near = np.fmax(self._near, allowances.NEAR_KINK.size * crossed * live)
            # Where rounding takes the reference out of its domain, it may take the kernel too.
            error[lost & live & ~np.isfinite(error)] = 0
            self._wrong = ~(self._excess <= self._bound + self._near) & (error != 0)

    def _ends_after_round(self) -> bool:
        hull, before, count = self._hull, self._counts[-1], np.count_nonzero(self._wrong)
        self._counts.append(count)
        if not count:
            # Each element is in its own range. Together they must also be a mixture of the samples.
            self._is_wide_tie = False
            self._wrong, is_settled = hull.disagreeing(self._error, self._bound + self._near)
            return is_settled
        self._is_wide_tie = hull.is_wide_tie(self._wrong, self._error, self._bound, self._near)
        many, late = count >= _MANY, self._brief or len(self._counts) > 3
        stuck = count > 0.9 * before and (many or late)
        return bool(stuck and (self._is_wide_tie or not hull.may_reach(self._wrong) or (many and late)))

    def conclusion(self) -> Nearby:
        points, wrong, wide = self._points, self._wrong, self._is_wide_tie
        if (wide or not wrong.any()) and (broken := points.broken_totals(self._error)).any():
            wrong, wide = broken, False
        outside_hull = ~(self._excess <= self._bound) | (self._error == 0)
        needed = (
            (allowances.TIE, (self._beyond_bound & self._hull.moved).any()),
            (allowances.NEAR_KINK, (self._beyond_bound & ~wrong & outside_hull).any()),
            (allowances.WIDE_TIE, wide),
        )
        return Nearby(
            wrong={} if wide else points.masks(wrong),
            room={at: np.abs(part).reshape(-1) for at, part in zip(points.indices, points.split(self._near))},
            unreached=points.masks(wrong) if wide else {},
            allowances={allowance.name for allowance, used in needed if used},
        )


class _Neighbourhood:
    """Some of an expectation's tensors, as one flat vector, at points near the example."""

    def __init__(
        self, expectation: Expectation, indices: Sequence[int], move_inputs: bool, holds_reference: bool
    ) -> None:
        self._expectation, self._reference = expectation, expectation.reference
        self.indices, self._move_inputs, self.holds_reference = indices, move_inputs, holds_reference
        self._values = [expectation.values[index] for index in indices]
        self._backward = indices[0] >= expectation.output_count
        self._roundoff = max(map(expectation.roundoff, indices))
        self._error = expectation.noisy_runs.largest_error(self._roundoff)
        # A function that computes in a narrow dtype would round a smaller nudge away.
        self._scale = 1.0 if expectation.oracle.own_roundoff else LINEAR_STEP / self._error
        # Whether real rounding errors are larger than the nudges.
        self.rounds = self._scale < 1
        self.centre = self.flat(self._values)
        # The elements that are being judged.
        self.live = np.isfinite(self.centre)
        self.bound = self.flat([expectation.bound(index) for index in indices])
        spreads = [np.broadcast_to(expectation.spread(at), expectation.values[at].size) for at in indices]
        self._spread = self.flat(spreads)
        # The most that a nudge moves each element without a kink.
        self.smooth = self.flat([self._rounding(index) for index in indices]) + 6 * self._scale * self._spread
        inputs = [np.real(self._reference.arrays[index]) for index in self._reference.call.wrt]
        self.inputs = self.flat(inputs) if self._backward else None
        own = [inputs[index - expectation.output_count] for index in indices] if self._backward else []
        # By position, for the real gradients.
        self._totals = {
            at: Totals(point, bound, holds_reference)
            for at, (point, bound) in enumerate(zip(own, self.split(self.bound)))
            if bound.dtype.kind == "f" and point.shape == bound.shape
        }

    def _record(self, change: Array, bounds: float) -> None:
        parts = self.split(np.where(self.live, change, 0.0)) if self._totals else []
        for at, totals in self._totals.items():
            totals.add(parts[at], bounds)

    def broken_totals(self, error: Array) -> Array:
        parts = self.split(np.where(self.live, error, 0.0))
        masks = [
            self._totals[at].broken(part) if at in self._totals else np.zeros_like(part, bool)
            for at, part in enumerate(parts)
        ]
        return self.flat(masks) != 0

    def _rounding(self, index: int) -> Array:
        sizes = magnitudes(self._expectation.values[index] * 1.0)
        rounding = 2 * self._scale * self._error * sizes + 2.0**-30 * mean(sizes)
        return as_array(rounding * self._expectation.dtypes[index].inexact)

    def jump(self, pair: int, sign: int, push: Array) -> Array | None:
        """What a nudge changes beyond the smooth. None if the reference refuses that point."""
        change = self._change(pair, sign * self._scale, push)
        if change is None:
            return None
        self._record(change, 0.25 if self.rounds else 1.0)
        jumped = np.isfinite(change) & (np.abs(change) > np.maximum(self.smooth, self.bound / 8))
        return np.where(jumped & self.live, change, 0.0)

    def when_rounded(self) -> Array | None:
        """What changes when each step of the reference is really rounded."""
        if not (self.holds_reference and self.rounds and self._reference.oracle.independent):
            return None
        noise = self._expectation.noisy_runs.noise(self._roundoff, 0, 1.0)
        change = self._change_at(self._reference.arrays, RealRounding(0, 1.0, noise.precision, noise.native))
        if change is not None:
            self._record(change, 2.0)
        return change

    def crossing(self, pair: int, push: Array, jumps: Sequence[Array | float]) -> tuple[Array, Array]:
        """What real rounding errors change beyond the linear and the ties, and where they give NaN."""
        size = 1.0 + pair % 2
        ahead, behind = (self._change(pair, sign * size, push) for sign in (1, -1))
        lost = np.zeros_like(self.centre, bool)
        if ahead is None or behind is None:
            return np.zeros_like(self.centre), lost
        for change in (ahead, behind):
            self._record(change, 2 * size)
        ahead, behind = ahead - jumps[0], behind - jumps[1]
        crossed = np.abs(ahead + behind)
        # On a staircase, opposite jumps cancel.
        for change in map(np.abs, (ahead, behind)):
            lost |= ~np.isfinite(change)
            crossed = np.fmax(crossed, np.where(change > 3 * size * self.bound, change, 0.0))
        # The spread exceeds the bound only in a function that stands in for its reference, and cancels badly.
        stable = self._spread * self._expectation.headroom <= self.bound
        trusted = self._backward or self._reference.oracle.independent
        return np.where(np.isfinite(crossed) & stable, crossed, 0.0), lost & trusted

    def _change(self, pair: int, scale: float, push: Array) -> Array | None:
        """At one point of a pair. `scale` is signed, and 1 for errors of their real size."""
        noise = self._expectation.noisy_runs.noise(self._roundoff, 1000 + pair, scale)
        arrays = self._moved_inputs(pair, noise, push) if self._move_inputs else self._reference.arrays
        is_ramp = pair < _RAMPS and self._move_inputs
        # A function's own backward may look for its output among its inputs, which noise would part.
        change = self._change_at(arrays, noise) if self.holds_reference and not is_ramp else None
        return self._change_at(arrays) if change is None else change

    def _change_at(self, arrays: Sequence[Array], noise: Noise | None = None) -> Array | None:
        found = self._reference.at(arrays, self._reference.cotangents if self._backward else None, noise)
        return None if found is None else self.flat([found[index] for index in self.indices]) - self.centre

    def _moved_inputs(self, pair: int, noise: Noise, push: Array) -> list[Array]:
        call, arrays = self._reference.call, list(self._reference.arrays)
        pushes = dict(zip(call.wrt, self.split(push))) if self._backward else {}
        for at, (array, dtype) in enumerate(zip(arrays, call.dtypes)):
            if not dtype.inexact:
                continue
            if pair < _RAMPS:
                unit = np.linspace(0.5, 1, array.size)[:: -1 if pair else 1].reshape(array.shape)
            else:
                unit = noise.draw_without_period(array)
                if at in pushes:
                    unit = np.where(pushes[at] != 0, (2 * pushes[at] + unit) / 3, unit)
            error = self._error if noise.narrowed(at) else error_of(noise.precision.of(dtype.roundoff))
            zero = (_CLOSEST_ZERO_NUDGE if pair % 8 == 7 else _ZERO_NUDGE) * typical_size([array])
            # Zeros in masks and targets have no kink that a gradient could see.
            zero = 0.0 if self._backward and at not in call.wrt else zero
            sizes = magnitudes(array)
            reach = np.where(sizes > 0, sizes * (noise.scale * error), np.sign(noise.scale) * zero)
            arrays[at] = as_array(array + unit * reach)
        return arrays

    def flat(self, parts: Sequence[Array]) -> Array:
        """One real vector. A complex tensor takes two places an element; what is real about it fills both."""
        pieces = []
        for part, template in zip(parts, self._values):
            flat = as_array(part).reshape(-1)
            if template.dtype.kind == "c":
                pieces += [flat.real, flat.imag] if flat.dtype.kind == "c" else [flat, flat]
            else:
                pieces.append(flat)
        return np.concatenate(pieces, dtype=np.float64)

    def split(self, flat: Array) -> list[Array]:
        parts, start = [], 0
        for template in self._values:
            part = flat[start : start + template.size]
            start += template.size
            if template.dtype.kind == "c":
                part = part + 1j * flat[start : start + template.size]
                start += template.size
            parts.append(part.reshape(template.shape))
        return parts

    def masks(self, flat: Array) -> dict[int, Array]:
        masks = (remaining(part != 0) for part in self.split(flat * 1.0))
        return {index: mask for index, mask in zip(self.indices, masks) if mask is not None}
