"""One tensor at another shape. What fits is kept, and new values are like the old."""

from collections.abc import Callable, Sequence

import numpy as np

from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.oracles.rounding.noise import pattern
from harness.variants.matrices import OfSquares, is_square, side
from harness.variants.traits import Levels, Range, Sorted, Trait, has


def refilled(array: Array, shape: Sequence[int], traits: Sequence[Trait], salt: int, by_rows: bool) -> Array:
    """`salt` sets this tensor's new values apart from another's. `by_rows` keeps it in step with another."""
    dtype = dtype_of(array)
    corner = tuple(map(slice, shape))
    # The rows of a causal mask are sorted too, but stretching them would move its diagonal.
    if has(traits, Sorted) and not has(traits, OfSquares) and array.size and array.shape[-1] != shape[-1]:
        kept = _stretched(widen(array[corner[:-1]]), shape[-1], traits)
    else:
        kept = array[corner]
    kept = _on_host(kept)
    if kept.shape == tuple(shape) or not kept.size:
        return round_to(kept if kept.shape == tuple(shape) else np.zeros(shape), dtype)
    smooth = dtype.inexact and not has(traits, Levels) and bool(np.isfinite(kept).all())
    if by_rows or not all(isinstance(trait, Range) for trait in traits):
        if has(traits, OfSquares) and is_square(array) and shape[-1] == shape[-2] > array.shape[-1]:
            kept = _larger_squares(kept, shape[-1], salt)
        for axis, size in enumerate(shape):
            kept = _more_rows(kept, axis, size, smooth)
        return round_to(kept, dtype)
    grown = _drawn(_on_host(array.ravel()[:: array.size // 1024 + 1]), shape, salt)
    grown[tuple(map(slice, kept.shape))] = kept
    return round_to(grown, dtype)


def _on_host(part: Array) -> Array:
    """Made dense first, or all the memory that it spans would leave its device."""
    return widen(np.asarray(part.copy(order="C")))


def _uniform(shape: Sequence[int], salt: int, change: Callable[[Array], Array] = np.asarray) -> Array:
    return pattern(tuple(shape), 7919 * salt + 13, lambda unit: change((unit + 1) / 2))


def _drawn(values: Array, shape: Sequence[int], salt: int) -> Array:
    """From the distribution of `values`, so that they stay in the op's domain."""
    pool = np.sort(values, None)
    steps = pool[1:] - pool[:-1] if pool.dtype.kind in "fc" and np.isfinite(pool).all() else None

    def drawn(ranks: Array) -> Array:
        # Values in between make no ties that the example did not have.
        if steps is not None and np.count_nonzero(steps) >= max(2, pool.size // 4):
            ranks = ranks * (pool.size - 1)
            below = ranks.astype(np.intp)
            return pool[below] + (ranks - below) * steps[below]  # type: ignore[no-any-return]
        return pool[(ranks * pool.size).astype(np.intp)]

    return _uniform(shape, salt + values.size, drawn)


def _more_rows(x: Array, axis: int, size: int, smooth: bool) -> Array:
    """New rows repeat old ones or, if `smooth`, are means of three, which keep every convex constraint."""
    old = x.shape[axis]
    if old >= size:
        return x
    picks = (_uniform((3, size - old), old) * old).astype(np.intp)
    new = x.take(picks[0], axis)
    if smooth and old > 1:
        for step in (1, 2):
            other = (picks[0] + 1 + picks[step] % (old - 1)) % old
            share = 0.05 + 0.35 * _uniform([size - old] + [1] * (x.ndim - 1 - axis), step)
            new = new + share * (x.take(other, axis) - new)
    rows = np.concatenate([x, new], axis)
    if not smooth or (axis >= x.ndim - 2 and is_square(rows)):
        return rows
    # The extremes are among the old rows, and must not all lie in the first block.
    return np.roll(rows, (size - old) * 2 // 3, axis)


def _stretched(x: Array, size: int, traits: Sequence[Trait]) -> Array:
    """Sorted rows at another length, over the same span."""
    places = np.linspace(0, x.shape[-1] - 1, size)
    if x.dtype.kind != "f" or has(traits, Levels) or not np.isfinite(x).all():
        return x[..., places.round().astype(np.intp)]
    below = np.minimum(places.astype(np.intp), max(x.shape[-1] - 2, 0))
    above = np.minimum(below + 1, x.shape[-1] - 1)
    return np.asarray(x[..., below] + (places - below) * (x[..., above] - x[..., below]))


def _larger_squares(x: Array, size: int, salt: int) -> Array:
    """Each triangle and the diagonal draw on their own values."""
    old, shape, below = x.shape[-1], (*x.shape[:-2], size, size), np.tri(size, k=-1, dtype=bool)
    if old == 1:
        return np.asarray(x * np.eye(size, dtype=x.dtype))
    lower, upper = side(x, upper=False), side(x, upper=True)
    grown = np.where(below, _drawn(lower, shape, salt), _drawn(upper, shape, salt + 1))
    if x.dtype.kind in "fc" and np.unique(x).size > 2:
        # Rows that weigh as much as before keep the matrix as well conditioned.
        grown *= old / size
    grown = np.where(below | below.T, grown, _drawn(np.diagonal(x, 0, -2, -1), shape, salt + 2))
    grown[..., :old, :old] = x
    return grown
