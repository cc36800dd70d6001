"""Whether two random functions give one distribution, where they do not draw the same numbers.

Each run is reduced to a few sums. Runs are independent, however the elements of one depend on each other.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from harness.judge.observing import output_name
from harness.model.dtypes import Array

Runs = Iterator[Sequence[Array]]
# By chance, a difference of this many standard errors turns up about once in a billion tests.
_STANDARD_ERRORS = 7
# Each with the factor by which it magnifies a relative error.
_MOMENTS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "mean": (lambda y: y, 1),
    "mean square": (lambda y: y * y, 2),
    "share of zeros": (lambda y: (y == 0) * 1.0, 1),
}


def runs_for(size: int) -> int:
    """Many elements make up for few runs."""
    return int(np.clip((1 << 22) // max(size, 1), 48, 256))


def difference(ours: Runs, theirs: Runs, count: int, tolerance: float) -> tuple[str | None, bool]:
    """A difference of more than `tolerance` that chance does not explain, and whether both sides vary.

    The first runs choose in which direction each element is expected to differ, and the others test that.
    """
    pilots = [_mean(islice(side, count // 4)) for side in (ours, theirs)]
    if [each.shape for each in pilots[0]] != [each.shape for each in pilots[1]]:
        return "the outputs have other shapes than the reference's", True
    weights = [(np.sign(a - b), np.sign(b)) for a, b in zip(*pilots)]
    sums = [
        np.array([_sums(run, weights) for run in islice(side, count * 3 // 4)]) for side in (ours, theirs)
    ]
    varies = [bool(np.ptp(each, axis=0).any()) for each in sums]
    for at, pilot in enumerate(pilots[1]):
        name, (_, factor) = list(_MOMENTS.items())[at % len(_MOMENTS)]
        subject = output_name(at // len(_MOMENTS), len(weights) // len(_MOMENTS))
        scale = pilot.size if name == "share of zeros" else float(np.abs(pilot).sum())
        (aimed, plain), (their_aimed, their_plain) = (each[:, at].T for each in sums)
        least = factor * tolerance * scale
        if all(varies):
            apart = _apart(plain, their_plain, least) or _apart(aimed, their_aimed, least)
        else:
            apart = any(varies) and _outside(
                *((their_plain, plain) if varies[0] else (plain, their_plain)), least
            )
        if apart:
            ratio = f": {plain.mean() / their_plain.mean():.3g} times it in all" if their_plain.mean() else ""
            return f"the {name} of {subject} is not the reference's{ratio}", True
        spreads = [np.abs(each - each.mean()) for each in (plain, their_plain)]
        least = max(min(each.mean() for each in spreads) / 2, least / max(pilot.size, 1) ** 0.5)
        if all(varies) and name == "mean" and _apart(spreads[0], spreads[1], least):
            how = "more" if spreads[0].mean() > spreads[1].mean() else "less"
            return f"the elements of {subject} vary {how} in step than the reference's", True
    return None, all(varies)


def _moments(run: Sequence[Array]) -> list[Array]:
    finite = (np.nan_to_num(np.real(each) * 1.0, nan=0.0, posinf=0.0, neginf=0.0) for each in run)
    return [moment(each) for each in finite for moment, _ in _MOMENTS.values()]


def _mean(runs: Runs) -> list[Array]:
    totals, count = _moments(next(runs)), 1
    for run in runs:
        totals, count = [a + b for a, b in zip(totals, _moments(run), strict=True)], count + 1
    return [each / count for each in totals]


def _sums(run: Sequence[Array], weights: Sequence[tuple[Array, Array]]) -> list[list[float]]:
    return [[float((values * each).sum()) for each in pair] for values, pair in zip(_moments(run), weights)]


def _apart(first: Array, second: Array, least: float) -> bool:
    error = np.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    return bool(abs(first.mean() - second.mean()) > max(_STANDARD_ERRORS * error, least))


def _outside(fixed: Array, others: Array, least: float) -> bool:
    """A side that takes its seed from elsewhere gives one sample, however often it runs."""
    reach = max(_STANDARD_ERRORS * others.std(ddof=1), float(np.ptp(others)), least)
    return bool(abs(fixed[0] - others.mean()) > reach)
