"""The shapes and axes that every reduction and scan is tried on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness import Case, Input, Invalid, normal, tied, with_value
from harness.model.dtypes import FLOATS, DType

Draw = Callable[..., Input]


def scanned(draw: Draw = normal, **options: Any) -> dict[str, Case]:
    """Cases for an op that works along one axis."""
    return {
        "first_axis": Case(draw(5, 4), dim=0, **options),
        "size_one_axis": Case(draw(3, 1, 2), dim=1, **options),
        "zero_dim": Case(draw(), dim=0, **options),
        "empty_batch": Case(draw(0, 4), dim=1, **options),
        "axis_out_of_range": Invalid(draw(3, 4), dim=2, **options),
    }


def along_one_axis(draw: Draw = normal, **options: Any) -> dict[str, Case]:
    # The axes are of one size, so that a gradient spread along the wrong one still has the right shape.
    return {"keepdim": Case(draw(3, 3, 3), dim=-2, keepdim=True, **options), **scanned(draw, **options)}


def along_several_axes(draw: Draw = normal, **options: Any) -> dict[str, Case]:
    return {
        "two_axes": Case(draw(3, 4, 3), dim=(0, 2), **options),
        "unordered_axes_keepdim": Case(draw(2, 3, 2, 3), dim=(-1, 1), keepdim=True, **options),
        **along_one_axis(draw, **options),
        "repeated_axis": Invalid(draw(3, 4), dim=(1, -1), **options),
    }


def distinct(*shape: int) -> Input:
    """Values that stay well apart in every dtype, while there are no more than about 60 of them."""
    count = int(np.prod(shape))

    def draw(rng: np.random.Generator, dtype: DType) -> Any:
        ranks = rng.permutation(count).reshape(shape) - count // 2
        return ranks % 2 if dtype.name == "bool" else (ranks + 0.25) / 4 if dtype.inexact else ranks

    return Input(draw)


def extreme_in_tail(peak: float) -> Input:
    """Long rows whose extreme lies in the last, partial block, at the very start, and in the middle."""
    return with_value(normal(3, 1031), peak, ([0, 1, 2], [1030, 0, 517]))


def picking_extremes(sign: int) -> dict[str, Case]:
    """Cases for a maximum (`sign` = 1) or minimum (-1) along an axis. The first three tell the most."""
    return {
        "middle_axis": Case(distinct(2, 5, 3), dim=1),
        "partial_block": Case(extreme_in_tail(sign * 30), dim=-1),
        "ties": Case(tied(3, 5), dim=1),
        # A block padded with zeros would win here.
        "far_side_of_zero": Case(distinct(3, 7).map(lambda x: -sign * (np.abs(x + 11) + 1)), dim=-1),
        "masked": Case(with_value(distinct(3, 6), -sign * np.inf, np.s_[::2, :3]), dim=1).only(*FLOATS),
        "nan": Case(with_value(distinct(3, 5), np.nan, np.s_[1, 2]), dim=1).only(*FLOATS),
    }


def near_one(*shape: int) -> Input:
    """Factors of either sign, or of any phase, whose long products neither overflow nor vanish."""

    def draw(rng: np.random.Generator, dtype: DType) -> Any:
        direction = np.exp(2j * np.pi * rng.random(shape)) if dtype.complex else rng.choice([-1, 1], shape)
        return direction * np.exp(rng.normal(0, 0.05, shape))

    return Input(draw)


def beyond_exp(sign: int, *shape: int) -> Input:
    """Values whose exponential overflows (`sign` = 1) or underflows (-1) in the working dtype."""
    return Input(lambda rng, dtype: rng.normal(sign * 1.1 * np.log(dtype.largest) + sign * 10, 1, shape))
