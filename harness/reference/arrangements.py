"""Combinations and permutations."""

import numpy as np

from harness.helpers.arrangements import check_permutable, combination_indices
from harness.helpers.checker import Checker
from harness.model.dtypes import FLOATS, INTEGERS, Array
from harness.model.op import in_pytorch, op
from harness.reference._indexing import in_range
from harness.reference._moving import moves

# From this length on, a fair shuffle gives the identity less than once in 10^12 draws.
NEVER_IDENTITY = 15
# A fair shuffle's statistics stray this many standard deviations about as rarely.
SIGMAS = 7


@moves("x", dtypes=FLOATS + INTEGERS)
def combinations(x: Array, *, r: int = 2, with_replacement: bool = False) -> Array:
    return x[combination_indices(x.shape, r, with_replacement)]


@moves("x")
def batch_permute(perm: Array, x: Array) -> Array:
    check_permutable(perm.shape, x.shape)
    try:
        Checker.are_permutations(in_range(perm, len(x)))
    except AssertionError as error:
        raise ValueError(str(error)) from None
    return x[perm]


@in_pytorch("n, generator=..., dtype=None, layout=None, device=..., pin_memory=...")
@op(dtypes=("int64",), exact=True, random=True)
def randperm(*, n: int) -> Array:
    if n < 0:
        raise ValueError(f"n must not be negative, but is {n}")
    return np.random.default_rng(0).permutation(n)


@randperm.properties
def _(actual: Array, *, n: int) -> None:
    if actual.shape != (n,):
        raise AssertionError(f"the shape is {actual.shape}, not ({n},)")
    Checker.is_permutation(actual)
    if n < NEVER_IDENTITY:
        return
    Checker.not_contain_identity(actual)
    places = np.arange(n)
    _expect("the count of fixed points", (actual == places).sum(), 1, NEVER_IDENTITY)
    _expect("the count of rises", (np.diff(actual) > 0).sum(), (n - 1) / 2, SIGMAS * np.sqrt((n + 1) / 12))
    _expect("the correlation with position", np.corrcoef(actual, places)[0, 1], 0, SIGMAS / np.sqrt(n - 1))


@randperm.follow
def _(actual: Array, *, n: int) -> Array:
    return actual.astype(np.int64)


def _expect(statistic: str, value: float, mean: float, margin: float) -> None:
    if abs(value - mean) > margin:
        raise AssertionError(f"not shuffled: {statistic} is {value:.4g}, expected {mean:.4g} +- {margin:.2g}")
