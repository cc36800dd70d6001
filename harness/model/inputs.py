"""Recipes for a case's tensors. Nothing is drawn until an item runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from harness.model.dtypes import Array, DType, counterpart, dtype_named, round_to
from harness.model.ragged import Ragged

Draw = Callable[[np.random.Generator, DType], Any]
# As an argument of a case, it stands for the name of the dtype that the case is run in.
WORKING_DTYPE = object()


@dataclass(frozen=True)
class Input:
    """`draw(rng, dtype)` gives the values, which are then rounded to `dtype`."""

    draw: Draw
    # None means the item's working dtype.
    dtype: str | None = None
    real: bool = False
    differentiable: bool = True

    def build(self, rng: np.random.Generator, working: DType) -> Array:
        dtype = dtype_named(self.dtype) if self.dtype else working
        if self.real and dtype.complex:
            dtype = counterpart(dtype, complex=False)
        return round_to(self.draw(rng, dtype), dtype)

    def map(self, change: Callable[[Array], Any]) -> "Input":
        """The same recipe with `change` applied to its values before rounding."""
        return replace(self, draw=lambda rng, dtype: change(np.array(self.draw(rng, dtype))))


def _sampled(sample: Callable[[np.random.Generator], Any], integer_scale: float) -> Input:
    def draw(rng: np.random.Generator, dtype: DType) -> Any:
        if dtype.complex:
            return sample(rng) + 1j * sample(rng)
        if dtype.name == "bool":
            return rng.random(np.shape(sample(rng))) < 0.5
        return sample(rng) if dtype.inexact else np.rint(sample(rng) * integer_scale)

    return Input(draw)


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Input:
    """Normal values. As integers they are three times as wide, so that they differ."""
    return _sampled(lambda rng: rng.normal(mean, std, shape), integer_scale=3)


def uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Input:
    """Uniform values from `low` to `high`."""
    return _sampled(lambda rng: rng.uniform(low, high, shape), integer_scale=1)


def positive(*shape: int) -> Input:
    """Between 0.6 and 3, well inside the domain of log, sqrt and division."""
    return uniform(*shape, low=0.6, high=3.0)


def nonzero(*shape: int) -> Input:
    """Like `positive`, with random signs."""
    return _sampled(lambda rng: rng.uniform(0.6, 3.0, shape) * rng.choice([-1, 1], shape), integer_scale=1)


def tied(*shape: int) -> Input:
    """Whole numbers from -2 to 2: full of ties and exact zeros."""
    return _sampled(lambda rng: rng.integers(-2, 3, shape), integer_scale=1)


def values(data: Any, dtype: str | None = None) -> Input:
    """These very values, in the working dtype unless `dtype` is given."""
    return Input(lambda rng, _: np.array(data), dtype)


def indices(*shape: int, high: int, low: int = 0, dtype: str = "int64") -> Input:
    """Integers in [low, high), whatever the working dtype."""
    return Input(lambda rng, _: rng.integers(low, high, shape), dtype)


def permutations(*shape: int) -> Input:
    """int64 permutations along the last axis."""
    return Input(lambda rng, _: rng.random(shape).argsort(-1), "int64")


def booleans(*shape: int, share: float = 0.5) -> Input:
    """A boolean mask that is true in about `share` of its places."""
    return Input(lambda rng, _: rng.random(shape) < share, "bool")


def with_value(base: Input, value: complex, at: Any) -> Input:
    """`base` with `array[at] = value`; write `at` with `np.s_`."""

    def put(array: Array) -> Array:
        array = array.astype(np.result_type(array, value))
        array[at] = value
        return array

    return base.map(put)


def masked(base: Input, value: float = -np.inf) -> Input:
    """`base` with the leading half of every other row set to `value`."""

    def mask(array: Array) -> Array:
        array.reshape(-1, array.shape[-1])[::2, : array.shape[-1] // 2] = value
        return array

    return base.map(mask)


def constant(base: Input) -> Input:
    """`base`, with no gradient wanted."""
    return replace(base, differentiable=False)


def real(base: Input) -> Input:
    """`base`, kept real when the working dtype is complex."""
    return replace(base, real=True)


def ragged(lengths: Sequence[Any], *row_shape: int, rows: Callable[..., Input] = normal) -> Ragged:
    """Sequences of the given lengths (one list, or one per level), with rows drawn by `rows`."""
    levels = lengths if lengths and isinstance(lengths[0], Sequence) else [lengths]
    return Ragged(rows(sum(levels[-1]), *row_shape), levels)
