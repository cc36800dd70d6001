"""Inputs whose rows are hard for a kernel that normalises them."""

import numpy as np

from harness import Input, normal, with_value


def _by_row(array, amounts):
    return np.resize(amounts, array.shape[:-1])[..., None]


def scaled_rows(base: Input, *factors: float) -> Input:
    """`base` with its rows multiplied by `factors` in turn."""
    return base.map(lambda array: array * _by_row(array, factors))


def extreme_rows(*shape: int) -> Input:
    """Rows whose exp overflows or underflows in every dtype, between ordinary ones that keep bounds tight."""
    return normal(*shape).map(lambda array: array + _by_row(array, [0, 800, 0, -800]))


def late_peak(rows: int, length: int, peak: float = 8.0) -> Input:
    """The first row is ruled by its last element, so a dropped tail or a stale maximum shows in any dtype."""
    return with_value(normal(rows, length), peak, np.s_[0, -1])


def zero_row(base: Input) -> Input:
    return with_value(base, 0.0, np.s_[0])


def probabilities(*shape: int, axis: int = -1) -> Input:
    return normal(*shape).map(lambda array: np.exp(array) / np.exp(array).sum(axis, keepdims=True))


def log_probabilities(*shape: int, axis: int = -1) -> Input:
    return probabilities(*shape, axis=axis).map(np.log)
