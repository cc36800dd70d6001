"""Dropout, judged by the properties of its mask."""

import numpy as np
from scipy.special import bdtr, bdtrc

from harness.model.dtypes import Array
from harness.model.op import in_pytorch, op

# A sound generator fails one count with at most twice this probability.
FALSE_ALARM = 1e-12


def _survivors(x: Array, kept: Array, p: float) -> Array:
    return np.where(kept, x / (1 - p), 0.0) if p < 1 else np.zeros_like(x)


@in_pytorch("input, p, training, inplace=...")
@op(random=True)
def dropout(x: Array, *, p: float = 0.5, training: bool = True) -> Array:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, but is {p}")
    return _survivors(x, np.random.default_rng(0).random(x.shape) >= p, p) if training else x


def _require_binomial(hits: Array, chance: float, what: str) -> None:
    count, trials = int(hits.sum()), hits.size
    at_least = bdtrc(count - 1, trials, chance) if count else 1.0
    if trials and min(bdtr(count, trials, chance), at_least) < FALSE_ALARM:
        raise AssertionError(f"{count} of {trials} {what}, where about {chance * trials:.0f} should be")


@dropout.properties
def _(actual: Array, x: Array, *, p: float, training: bool) -> None:
    if actual.shape != x.shape:
        raise AssertionError(f"the output has shape {actual.shape}, not {x.shape}")
    if not training:
        return
    kept, telling = np.ravel(actual != 0), np.ravel(np.isfinite(x) & (x != 0))
    _require_binomial(kept[telling], 1 - p, "non-zero elements are kept")
    # A kernel that leaves the block or the row out of its random offset repeats its mask.
    periods = {2**power for power in range(x.size.bit_length())} | set(np.cumprod(x.shape[::-1]).tolist())
    for period in sorted(each for each in periods if 0 < each < x.size):
        first = np.flatnonzero(np.arange(x.size - period) // period % 2 == 0)
        first = first[telling[first] & telling[first + period]]
        agreeing = kept[first] == kept[first + period]
        _require_binomial(agreeing, p**2 + (1 - p) ** 2, f"pairs of elements {period} apart are masked alike")


@dropout.follow
def _(actual: Array, x: Array, *, p: float, training: bool) -> Array:
    return _survivors(x, actual != 0, p) if training else x


@dropout.vjp
def _(g: Array, y: Array, x: Array, *, p: float, training: bool) -> Array:
    if not training or p == 0:
        return g
    # The output does not tell whether a zero was kept, so nothing is demanded there.
    return np.where((x == 0) & (p < 1), np.nan, _survivors(g, y != 0, p))
