"""Whether two random functions give one distribution, where they do not draw the same numbers.

Each run is reduced to a few sums. Runs are independent, however the elements of one depend on each other.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from harness.model.dtypes import Array

Runs = Iterator[Sequence[Array]]
# By chance, a difference of this many standard errors turns up about once in a billion tests.
_STANDARD_ERRORS = 7
# Both sides run in the example's dtypes, so their values may differ by this many roundoffs, or this share.
_ROUNDOFFS, _LEAST_SHARE = 16, 1e-3
# Of each tensor, so many leading elements are kept from every run.
_KEPT = 1 << 12


class _Moment(NamedTuple):
    name: str
    of: Callable[[Array], Array]
    # It grows as this power of the tensor's scale.
    power: int
    # The least share by which it must differ. A fused kernel may draw its mask from 8 bits.
    share: float


_MOMENTS = (
    _Moment("mean", lambda y: y, 1, 0.01),
    _Moment("mean square", lambda y: y * y, 2, 0.02),
    _Moment("share of zeros", lambda y: (y == 0) * 1.0, 0, 1 / 256),
)


@dataclass(frozen=True)
class Verdict:
    difference: str | None = None
    of_a_gradient: bool = False
    # Roughly the smallest relative error of a whole tensor that would have shown.
    sensitivity: float = math.inf


def runs_for(size: int) -> int:
    """Many elements make up for few runs."""
    return int(np.clip((1 << 21) // max(size, 1), 128, 512))


def compare(
    sides: Sequence[Runs], count: int, names: Sequence[str], outputs: int, roundoff: float, slack: float
) -> Verdict:
    """The function's runs and, if there is one, the reference's. Each has the outputs, then any gradients.

    The first runs choose in which direction each element is expected to differ, and the others test that.
    """
    pilots = [_mean(islice(side, count // 4)) for side in sides]
    if [moment.shape for moment in pilots[0]] != [moment.shape for moment in pilots[-1]]:
        return Verdict("the outputs have other shapes than the reference's")
    weights = [(np.sign(a - b), np.sign(b)) for a, b in zip(pilots[0], pilots[-1])]
    sums, kept = zip(*(_gathered(islice(side, count * 3 // 4), weights) for side in sides))
    rounding = max(_ROUNDOFFS * roundoff, _LEAST_SHARE * slack)
    sensitivities = []
    for at, name in enumerate(names) if len(sides) > 1 else ():
        moments = slice(at * len(_MOMENTS), (at + 1) * len(_MOMENTS))
        own = [side[:, moments] for side in sums]
        found, sensitivity = _of_moments(name, own, pilots[1][moments], _ROUNDOFFS * roundoff, slack)
        if found := found or _of_levels(name, kept[0][at], kept[1][at], rounding):
            return Verdict(found, at >= outputs)
        sensitivities.append(sensitivity)
    for at in range(outputs, len(names)):
        follows = _follows([(np.hstack(side[:outputs]), side[at]) for side in kept])
        if follows is False:
            return Verdict(f"{names[at]} does not go with the numbers that its forward drew", True)
        if follows is None:
            sensitivities.append(math.inf)
    return Verdict(sensitivity=max(sensitivities, default=math.inf) if len(sides) > 1 else math.inf)


def _gathered(runs: Runs, weights: Sequence[tuple[Array, Array]]) -> tuple[Array, list[Array]]:
    """Each run's sums, and each tensor's leading elements with a row for each run."""
    sums, kept = [], []
    for run in runs:
        sums.append(_sums(run, weights))
        kept.append([np.asarray(_finite(tensor.reshape(-1)[:_KEPT])) for tensor in run])
    return np.array(sums), list(map(np.stack, zip(*kept)))


def _of_moments(
    subject: str, sums: Sequence[Array], pilots: Sequence[Array], rounding: float, slack: float
) -> tuple[str | None, float]:
    """A difference that chance does not explain, and the least that would have shown."""
    varies = [bool(np.ptp(side, axis=0).any()) for side in sums]
    sensitivity = math.inf
    for at, ((name, _, power, share), pilot) in enumerate(zip(_MOMENTS, pilots)):
        scale = float(np.abs(pilot).sum()) if power else pilot.size
        least = max(slack * share, power * rounding) * scale
        # Sums that are aimed along the pilots' difference, and along the reference's signs.
        (aimed, candidate), (aimed_reference, reference) = (side[:, at].T for side in sums)
        if varies[0] == varies[1]:
            reach = max(_STANDARD_ERRORS * _error(candidate, reference), least)
            apart = _apart(candidate, reference, least) or _apart(aimed, aimed_reference, least)
        else:
            # A side that takes its seed from elsewhere gives one sample, however often it runs.
            fixed, others = (reference, candidate) if varies[0] else (candidate, reference)
            reach = max(_STANDARD_ERRORS * others.std(ddof=1), float(np.ptp(others)), least)
            apart = abs(fixed[0] - others.mean()) > reach
        if apart:
            ratio = f": {candidate.mean() / reference.mean():.3g} times it in all" if reference.mean() else ""
            return f"the {name} of {subject} is not the reference's{ratio}", sensitivity
        if power:
            sensitivity = min(sensitivity, reach / (power * scale) if scale else 0.0)
        if power == 1 and all(varies):
            # A sum varies more from run to run if its elements move together.
            spreads = [np.abs(side - side.mean()) for side in (candidate, reference)]
            least = max(min(spread.mean() for spread in spreads) / 2, 2 * least / max(pilot.size, 1) ** 0.5)
            if _apart(spreads[0], spreads[1], least):
                how = "more" if spreads[0].mean() > spreads[1].mean() else "less"
                return f"the elements of {subject} vary {how} in step than the reference's", sensitivity
    return None, sensitivity


def _is_high(samples: Array) -> Array | None:
    """Which of its two values each element took, if it has just two, as dropout's have."""
    high, low = samples == samples.max(0), samples == samples.min(0)
    return high if (high | low).all() and not high.all() else None


def _of_levels(subject: str, candidate: Array, reference: Array, rounding: float) -> str | None:
    """Where the reference takes one of two values, the scale needs no statistics."""
    if _is_high(reference) is None:
        return None
    low, high = reference.min(0), reference.max(0)
    room = rounding * (np.abs(high) + np.abs(low) + np.abs(reference).mean())
    neither = (np.abs(candidate - low) > room) & (np.abs(candidate - high) > room)
    wrong = np.mean(neither[:, low < high]) > 0.25
    return f"{subject} takes other values than the reference's ever does" if wrong else None


def _follows(sides: Sequence[tuple[Array, Array]]) -> bool | None:
    """Whether a gradient goes with its run's outputs as the reference's does. None if that cannot be told."""
    strays = [_share_out_of_step(*pair) for pair in sides]
    if strays[0] is not None and (len(sides) == 1 or strays[1] == 0):
        return strays[0] < 1e-3
    if len(sides) == 1:
        return None
    if not np.ptp(sides[1][1], axis=0).any():
        return True
    candidate, reference = sides
    if _covary_otherwise(candidate, reference):
        return False
    # The test counts only if it would have noticed another run's gradient in every other run.
    mixed = candidate[1].copy()
    mixed[::2] = np.roll(mixed[::2], 1, 0)
    return _covary_otherwise((candidate[0], mixed), reference) or None


def _share_out_of_step(outputs: Array, gradient: Array) -> float | None:
    """For an elementwise mask: how often an element is kept in the one and dropped in the other."""
    first, second = _is_high(outputs), _is_high(gradient)
    if first is None or second is None or first.shape != second.shape:
        return None
    alike = (first == second)[:, ~first.all(0) & ~second.all(0)].mean(0)
    return float(np.minimum(alike, 1 - alike).mean()) if alike.size else None


def _covary_otherwise(candidate: tuple[Array, Array], reference: tuple[Array, Array]) -> bool:
    """Whether outputs and gradient have another covariance, in the direction that the first runs suggest."""
    pilot = np.arange(len(candidate[0])) < len(candidate[0]) // 2
    first, signs = np.concatenate([pilot, pilot]), np.repeat([1, -1], pilot.sum())
    likeness = np.ones(1)
    for pair in zip(candidate, reference):
        rows = np.vstack([side - side.mean(0) for side in pair])
        rows /= np.maximum(rows.std(0), 1e-300)
        likeness = likeness * (rows[~first] @ rows[first].T)
    own, other = np.split(likeness @ signs, 2)
    return _apart(own, other, 0.0)


def _finite(tensor: Array) -> Array:
    return np.nan_to_num(np.real(tensor) * 1.0, nan=0.0, posinf=0.0, neginf=0.0)


def _moments(run: Sequence[Array]) -> list[Array]:
    return [moment.of(tensor) for tensor in map(_finite, run) for moment in _MOMENTS]


def _mean(runs: Runs) -> list[Array]:
    totals, count = _moments(next(runs)), 1
    for run in runs:
        totals, count = [a + b for a, b in zip(totals, _moments(run), strict=True)], count + 1
    return [total / count for total in totals]


def _sums(run: Sequence[Array], weights: Sequence[tuple[Array, Array]]) -> list[list[float]]:
    pairs = zip(_moments(run), weights)
    return [[float((values * weight).sum()) for weight in both] for values, both in pairs]


def _error(first: Array, second: Array) -> float:
    """The standard error of the difference of their means."""
    return math.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))


def _apart(first: Array, second: Array, least: float) -> bool:
    return bool(abs(first.mean() - second.mean()) > max(_STANDARD_ERRORS * _error(first, second), least))
