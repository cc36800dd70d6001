"""The hull of subgradients and the totals of ties, on vectors that are written out."""

import numpy as np
import pytest

from harness.judge.kinks import Hull
from harness.judge.totals import Totals

BOUND = 1e-6


def hull_of_a_maximum(tied, size=6, sampled=None):
    """The first `tied` elements share the maximum. The reference gives the gradient to the first."""
    point = np.where(np.arange(size) < tied, 2.0, -np.arange(size) / size)
    hull = Hull(np.zeros(size), True, point)
    for winner in np.resize(np.arange(sampled or tied), 24):
        hull.add(np.eye(size)[winner] - np.eye(size)[0], np.full(size, BOUND))
    return hull


def error_of(*gradient, size=6):
    return np.pad(gradient, (0, size - len(gradient))) - np.eye(size)[0]


def is_subgradient(hull, error):
    in_range = (np.abs(hull.excess(error)) <= BOUND).all()
    return in_range and not hull.disagreeing(error, np.full(error.size, BOUND))[0].any()


@pytest.mark.parametrize("gradient", [(1, 0, 0), (0, 0, 1), (1 / 3, 1 / 3, 1 / 3), (0.9, 0.1, 0)])
def test_any_split_among_the_tied_is_a_subgradient(gradient):
    assert is_subgradient(hull_of_a_maximum(3), error_of(*gradient))


@pytest.mark.parametrize("gradient", [(1, 1, 1), (0, 0, 0), (2, -1, 0), (0, 0, 0, 1), (0.5, 0.499, 0)])
def test_another_total_a_negative_share_or_an_untied_element_is_none(gradient):
    assert not is_subgradient(hull_of_a_maximum(3), error_of(*gradient))


def test_kinks_that_move_alone_keep_no_total():
    hull = Hull(np.zeros(2), True, np.zeros(2))
    for slopes in [(1, 0), (0, 1), (1, 1), (0, 0)] * 4:
        hull.add(np.array(slopes, float), np.full(2, BOUND))
    assert is_subgradient(hull, np.array([0.5, 1.0])) and not is_subgradient(hull, np.array([0.5, 2.0]))


def test_a_tied_element_that_no_sample_chose_may_yet_be_reached():
    hull = hull_of_a_maximum(5, sampled=4)
    assert hull.may_reach(np.arange(6) == 4) and not hull.may_reach(np.arange(6) == 5)


@pytest.mark.parametrize(("share", "is_wide_tie"), [(1, True), (1.5, False)])
def test_a_wide_tie_takes_an_unsampled_element_only_with_the_right_total(share, is_wide_tie):
    hull, error = hull_of_a_maximum(5, sampled=4), error_of(0, 0, 0, 0, share)
    wrong = np.abs(hull.excess(error)) > BOUND
    assert hull.is_wide_tie(wrong, error, np.full(6, BOUND), np.zeros(6)) == is_wide_tie


def test_each_row_keeps_its_own_total():
    totals = Totals(np.ones((2, 3)), np.full((2, 3), BOUND), holds_reference=True)
    for change in ([[-1, 1, 0], [0, 0, 0]], [[-1, 0, 1], [-1, 1, 0]]):
        totals.add(np.array(change, float), 1.0)
    assert not totals.broken(np.array([[-1, 0.5, 0.5], [-1, 1, 0]])).any()
    assert totals.broken(np.array([[-1.0, 0, 0], [0, 1, 0]])).any(1).all()
