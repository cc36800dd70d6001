"""The rules for ties and kinks: what the reference gives at nearby points may be right too.

A tie is a jump that survives a nudge far smaller than any rounding. A near kink is a jump that rounding at
its real size brings about.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.judge.bounds import magnitudes, mean, typical_size
from harness.judge.elements import remaining
from harness.judge.expectation import Expectation
from harness.judge.kinks import Hull
from harness.judge.spread import LINEAR_STEP
from harness.judge.totals import totals_of
from harness.model import allowances
from harness.model.dtypes import Array, as_array, dtype_of
from harness.oracles.rounding.noise import RealRounding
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
# This many wrong elements cannot all be waiting for a lucky sample.
_MANY = 16


@dataclass
class Nearby:
    """By the tensor's index."""

    wrong: dict[int, Array] = field(default_factory=dict)
    # What near kinks add to the bound, flat.
    room: dict[int, Array] = field(default_factory=dict)
    # Elements of wide ties, which no sample confirmed.
    unreached: dict[int, Array] = field(default_factory=dict)
    allowances: set[str] = field(default_factory=set)


def judge_nearby(
    expectation: Expectation,
    actual: dict[int, Array],
    settled: dict[int, Array],
    *,
    move_inputs: bool,
    holds_reference: bool = True,
) -> Nearby:
    """Judge the tensors in `actual`, but for their `settled` elements.

    `holds_reference` is False if the reference's own value is in doubt.
    """
    points = _Neighbourhood(expectation, list(actual), move_inputs, holds_reference)
    bound, centre = points.bound, points.centre
    measured = points.flat([actual[index] for index in actual])
    free = points.flat([np.broadcast_to(settled.get(at, False), actual[at].shape) for at in actual]) != 0
    free |= ~np.isfinite(centre) & ((measured == centre) | np.isnan(measured) & np.isnan(centre))
    error, live = np.where(free, 0, measured - centre), ~free & np.isfinite(centre)
    points.live = live
    hull, near = Hull(error, holds_reference, points.inputs), np.zeros_like(error)
    wrong = ~(np.abs(error) <= bound)
    counts, wide = [np.count_nonzero(wrong)], False
    if holds_reference and allowances.NEAR_KINK and (change := points.when_rounded()) is not None:
        # Among many kinks, chance does not find each one that real rounding crosses.
        near = np.where(wrong & live & (np.abs(error - change) <= bound), np.abs(change), 0.0)
        wrong &= near == 0
    excess = np.abs(error)
    for pair in range(_PAIRS if wrong.any() or not near.any() else 0):
        # Pushing the wrong elements apart reaches the corners of a wide tie sooner than chance does.
        push = np.where(wrong & np.isfinite(error), np.sign(hull.excess(error)), 0.0) * (pair % 4 != 0)
        jumps: list[Array | float] = [0.0, 0.0]
        if allowances.TIE and (pair < _PAIRS_PER_ROUND or hull.moved.any()):
            for side, sign in enumerate((1, -1)):
                if (jump := points.jump(pair, sign, push)) is not None:
                    jumps[side] = jump = np.where(live, jump, 0.0)
                    hull.add(jump, bound + points.smooth)
        excess = np.abs(hull.excess(error)) - hull.moved * points.smooth
        wrong = ~(excess <= bound + near)
        if wrong.any() and allowances.NEAR_KINK and points.rounds and pair >= _RAMPS:
            crossed, lost = points.crossing(pair, push, jumps)
            near = np.fmax(near, allowances.NEAR_KINK.size * crossed * live)
            # Where rounding takes the reference out of its domain, it may take the kernel too.
            error[lost & live & ~np.isfinite(error)] = 0
            wrong = ~(excess <= bound + near) & (error != 0)
        if (pair + 1) % _PAIRS_PER_ROUND:
            continue
        counts.append(np.count_nonzero(wrong))
        if not counts[-1]:
            wrong, is_settled = hull.disagreeing(error, bound + near)
            if is_settled:
                break
        else:
            wide = hull.is_wide_tie(wrong, error, bound, near)
            stuck = counts[-1] > 0.9 * counts[-2] and len(counts) > (1 if counts[-1] >= _MANY else 3)
            if stuck and (wide or not hull.may_reach(wrong) or (counts[-1] >= _MANY and len(counts) > 3)):
                break
    wide = wide and bool(counts[-1])
    if (wide or not wrong.any()) and (broken := points.broken_totals(error)).any():
        wrong, wide = broken, False
    beyond = ~(np.abs(np.where(free, 0, measured - centre)) <= bound)
    needed = (
        (allowances.TIE, (beyond & hull.moved).any()),
        (allowances.NEAR_KINK, (beyond & ~wrong & (~(excess <= bound) | (error == 0))).any()),
        (allowances.WIDE_TIE, wide),
    )
    return Nearby(
        {} if wide else points.masks(wrong),
        {at: np.abs(part).reshape(-1) for at, part in zip(actual, points.split(near))},
        points.masks(wrong) if wide else {},
        {allowance.name for allowance, used in needed if used},
    )


class _Neighbourhood:
    """Some of an expectation's tensors, as one flat vector, at points near the example."""

    def __init__(
        self, expectation: Expectation, indices: Sequence[int], move_inputs: bool, holds_reference: bool
    ) -> None:
        self._holds_reference = holds_reference
        self._expectation, self._indices, self._move_inputs = expectation, indices, move_inputs
        self._values = [expectation.values[index] for index in indices]
        self._backward = indices[0] >= expectation.output_count
        self._roundoff = max(map(expectation.roundoff, indices))
        self._error = expectation.largest_error(self._roundoff)
        # A function that computes in a narrow dtype would round a smaller nudge away.
        self._scale = 1.0 if expectation.oracle.own_roundoff else LINEAR_STEP / self._error
        # Whether real rounding errors are larger than the nudges.
        self.rounds = self._scale < 1
        self.centre = self.flat(self._values)
        self.bound = self.flat([expectation.bound(index) for index in indices])
        self._spread = self.flat(
            [np.broadcast_to(expectation.spread(at), expectation.values[at].size) for at in indices]
        )
        # The most that a nudge moves each element without a kink.
        self.smooth = self.flat([self._rounding(index) for index in indices]) + 6 * self._scale * self._spread
        inputs = [np.real(expectation.arrays[index]) for index in expectation.call.wrt]
        self.inputs = self.flat(inputs) if self._backward else None
        own = [inputs[index - expectation.output_count] for index in indices] if self._backward else []
        self._totals = totals_of(own, self.split(self.bound), holds_reference)
        # The elements that are being judged.
        self.live = np.isfinite(self.centre)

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
        return np.where(
            np.isfinite(change) & (np.abs(change) > np.maximum(self.smooth, self.bound / 8)), change, 0.0
        )

    def when_rounded(self) -> Array | None:
        """What changes when each step of the reference is really rounded."""
        expectation = self._expectation
        if not (self.rounds and expectation.oracle.independent):
            return None
        noise = expectation.noise(self._roundoff, 0, 1.0)
        cotangents = expectation.cotangents if self._backward else None
        found = expectation.run(
            expectation.arrays, cotangents, RealRounding(0, 1.0, noise.precision, noise.native)
        )
        if found is None:
            return None
        change = self.flat([found[index] for index in self._indices]) - self.centre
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
        crossed = np.where(
            np.isfinite(crossed) & (self._spread * self._expectation.headroom <= self.bound), crossed, 0.0
        )
        trusted = self._backward or self._expectation.oracle.independent
        return crossed, lost & trusted

    def _change(self, pair: int, scale: float, push: Array) -> Array | None:
        expectation = self._expectation
        noise, arrays = expectation.noise(self._roundoff, 1000 + pair, scale), list(expectation.arrays)
        pushes = dict(zip(expectation.call.wrt, self.split(push))) if self._backward else {}
        is_ramp = pair < _RAMPS and self._move_inputs
        for at, array in enumerate(arrays if self._move_inputs else ()):
            if array.dtype.kind in "fc":
                unit = (
                    np.linspace(0.5, 1, array.size)[:: 1 - 2 * pair].reshape(array.shape)
                    if is_ramp
                    else noise.draw_without_period(array)
                )
                if at in pushes and not is_ramp:
                    unit = np.where(pushes[at] != 0, (2 * pushes[at] + unit) / 3, unit)
                error = error_of(noise.precision.of(dtype_of(expectation.call.arrays[at]).roundoff))
                error = self._error if noise.native and noise.native.narrowed(at) else error
                # Zeros in masks and targets have no kink that a gradient could see.
                zero = (_CLOSEST_ZERO_NUDGE if pair % 8 == 7 else _ZERO_NUDGE) * typical_size([array])
                zero *= at in expectation.call.wrt or not self._backward
                sizes = magnitudes(array)
                arrays[at] = as_array(
                    array + unit * np.where(sizes > 0, sizes * (scale * error), np.sign(scale) * zero)
                )
        cotangents = expectation.cotangents if self._backward else None
        # A function's own backward may look for its output among its inputs, which noise would part.
        found = None if is_ramp or not self._holds_reference else expectation.run(arrays, cotangents, noise)
        found = found or expectation.run(arrays, cotangents)
        return None if found is None else self.flat([found[index] for index in self._indices]) - self.centre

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
        return {index: mask for index, mask in zip(self._indices, masks) if mask is not None}
