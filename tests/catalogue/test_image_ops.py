"""What finite differences cannot see in the image ops: rules for indices, and values worked out on paper."""

import math

import numpy as np
import pytest

from harness.reference.pooling import adaptive_max_pool1d, lp_pool2d, max_pool1d
from harness.reference.resampling import interpolate

TIED = np.array([[2.0, 2.0, 1.0, 2.0]])
HALVING = [
    pytest.param(max_pool1d, {"kernel_size": 2, "stride": None, "return_indices": True}, id="sliding"),
    pytest.param(adaptive_max_pool1d, {"output_size": 2, "return_indices": True}, id="adaptive"),
]


@pytest.mark.parametrize(("pool", "options"), HALVING)
def test_the_gradient_follows_whichever_tied_index_was_returned(pool, options):
    actual = np.array([[2.0, 2.0]]), np.array([[1, 3]])
    pool.properties_rule(actual, TIED, **options)
    y = pool.follow_rule(actual, TIED, **options)
    assert pool.vjp_rule((np.array([[5.0, 7.0]]), None), y, TIED, **options).tolist() == [[0, 5, 0, 7]]


@pytest.mark.parametrize(("pool", "options"), HALVING)
@pytest.mark.parametrize(
    ("indices", "complaint"),
    [
        ([[0, 2]], r"index 2 at \[0, 1\] is not at its window's maximum"),
        ([[0, 1]], "outside its window"),
        ([[0, -1]], "outside its window"),
        ([0, 3], "have shape"),
    ],
)
def test_wrong_indices_are_rejected(pool, options, indices, complaint):
    with pytest.raises(AssertionError, match=complaint):
        pool.properties_rule((np.array([[2.0, 2.0]]), np.array(indices)), TIED, **options)


def test_padding_does_not_win_against_minus_infinity():
    _, indices = max_pool1d(np.full((1, 2), -np.inf), kernel_size=2, padding=1, return_indices=True)
    assert indices.tolist() == [[0, 1]]


def test_a_clipped_window_sums_only_what_it_holds():
    y = lp_pool2d(np.ones((1, 3, 3)), norm_type=1, kernel_size=2, ceil_mode=True)
    assert y.tolist() == [[[4, 2], [2, 1]]]


def test_an_infinite_power_picks_the_largest_magnitude():
    x, options = (
        np.array([[[1.0, -3.0], [2.0, 0.0]]]),
        {"norm_type": math.inf, "kernel_size": 2, "stride": None},
    )
    y = lp_pool2d(x, **options)
    assert y.tolist() == [[[3]]]
    assert lp_pool2d.vjp_rule(np.ones_like(y), y, x, **options).tolist() == [[[0, -1], [0, 0]]]


def test_a_scale_factor_moves_pixels_even_if_the_size_stays():
    assert interpolate(np.array([[[5.0, 6.0, 7.0]]]), scale_factor=1.25).tolist() == [[[5, 5, 6]]]


@pytest.mark.parametrize("antialias", [False, True])
def test_aligned_corners_keep_their_values(antialias):
    x = np.array([[[[0.0, 3.0]]]])
    y = interpolate(x, size=(1, 4), mode="bilinear", align_corners=True, antialias=antialias)
    assert y.ravel().tolist() == pytest.approx([0, 1, 2, 3])
