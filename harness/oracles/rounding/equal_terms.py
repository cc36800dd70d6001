"""Sums in which terms recur, as in the gradient of a bias before a mean.

Each addition of one term rounds the same way, so the error grows as their number, not as its root.
"""

import math
from typing import Any

import numpy as np
import torch

from harness.backends.device_array import in_place
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.oracles.rounding.noise import Noise

# The `long-sum` allowance covers terms that recur less often.
LEAST_REPEATS = 64
_MOST_SORTED = 1 << 17
# Imitated rounding errors are far smaller than this, and have made equal terms differ.
_SAME = 2.0**-26


def drift_of_equal_terms(noise: Noise, name: str, args: Any, result: torch.Tensor, roundoff: float) -> Any:
    """The absolute error that such terms may leave in each element of an op's last result, or None."""
    axes = _summed_axes(name, args)
    if not axes or not args[0].is_floating_point() or args[0].numel() < LEAST_REPEATS * result.numel():
        return None
    first = _terms_of_one_sum(args[0], axes)
    steps = roundings_of_equal_terms(in_place(first))
    if not (share := relative_drift(noise, steps, roundoff)):
        return None
    typical = float(finite_sizes(args[0]).mean()) / (first.numel() if name == "mean" else 1)
    partial_sums = finite_sizes(result) + steps * typical
    return in_place(share * partial_sums)


def relative_drift(noise: Noise, steps: float, roundoff: float) -> float:
    """The error of so many roundings that all go one way. A half-precision kernel sums in float32."""
    granted = steps and noise.grants(allowances.EQUAL_TERMS)
    return min(steps * min(roundoff, FLOAT32_ROUNDOFF), allowances.EQUAL_TERMS.size) if granted else 0.0


def finite_sizes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs().nan_to_num(0, 0, 0)


def roundings_of_equal_terms(terms: Array) -> float:
    """How many roundings the errors of one sum add up to, or 0 if its terms seldom recur."""
    some = terms[:_MOST_SORTED]
    # The first few mostly show that too many differ.
    if LEAST_REPEATS * _counts(some[: 2 * some.size // LEAST_REPEATS])[1] > some.size:
        return 0.0
    count, distinct = _counts(some)
    if not count or count < LEAST_REPEATS * distinct:
        return 0.0
    return math.sqrt(int(np.count_nonzero(terms)) * count / distinct)


def _counts(terms: Array) -> tuple[int, int]:
    """Of the terms that are not zero, and of the distinct values among those."""
    ordered, count = np.sort(terms), int(np.count_nonzero(terms))
    return count, count - int(np.count_nonzero(ordered[1:] - ordered[:-1] < _SAME * np.abs(ordered[1:])))


def _terms_of_one_sum(terms: torch.Tensor, axes: set[int]) -> torch.Tensor:
    """The first sum stands for all, unless it is masked, as that of an ignored label is."""
    sums = terms.movedim(sorted(axes), list(range(-len(axes), 0)))
    kept = sums.shape[: -len(axes)]
    first = sums[(0,) * len(kept)]
    if kept and not first.any():
        heaviest = int(sums.abs().sum(list(range(-len(axes), 0))).argmax())
        first = sums[tuple(map(int, np.unravel_index(heaviest, kept)))]
    return first.reshape(-1)


def _summed_axes(name: str, args: Any) -> set[int]:
    if name == "convolution_backward" and args[-1][2]:
        return set(range(args[0].ndim)) - {1}
    if name in ("sum", "mean") and args[0].ndim and args[0].layout == torch.strided:
        named = args[1] if len(args) > 1 and args[1] else range(args[0].ndim)
        return {axis % args[0].ndim for axis in named}
    return set()
