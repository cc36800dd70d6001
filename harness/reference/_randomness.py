"""Tests of random output, which a sound generator all but never fails."""

import numpy as np
from scipy.special import bdtr, bdtrc

from harness.model.dtypes import Array

# A sound generator fails one test with at most twice this probability.
FALSE_ALARM = 1e-12


def require_binomial(hits: Array, chance: float, what: str) -> None:
    count, trials = int(np.count_nonzero(hits)), hits.size
    at_least = bdtrc(count - 1, trials, chance) if count else 1.0
    if trials and min(bdtr(count, trials, chance), at_least) < FALSE_ALARM:
        raise AssertionError(f"{count} of {trials} {what}, where about {chance * trials:.0f} should be")


def require_independent(hits: Array, telling: Array, chance: float, alike: str) -> None:
    """A kernel that leaves the block or the row out of its random offset repeats its draws."""
    periods = {2**power for power in range(hits.size.bit_length())} | set(
        np.cumprod(hits.shape[::-1]).tolist()
    )
    hits, telling = np.ravel(hits), np.ravel(telling)
    for period in sorted(period for period in periods if 0 < period < hits.size):
        is_first = np.tile(np.repeat([True, False], period), hits.size // period // 2 + 1)[
            : hits.size - period
        ]
        agreeing = (hits[:-period] == hits[period:])[is_first & telling[:-period] & telling[period:]]
        require_binomial(
            agreeing, chance**2 + (1 - chance) ** 2, f"pairs of elements {period} apart are {alike}"
        )
