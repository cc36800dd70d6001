"""Traits of integer tensors, which mostly count or point at the elements of other tensors."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from harness.model.dtypes import Array
from harness.variants.traits import (
    UNLIKELY,
    Sorted,
    Trait,
    first_rows,
    is_constant,
    mask_traits,
    order_traits,
)


@dataclass(frozen=True)
class Partition(Trait):
    """How an axis is divided among sequences or experts: as their lengths, or as offsets into it."""

    # Offsets are the ends with a 0 in front.
    form: Literal["lengths", "ends", "offsets"]
    may_be_empty: bool

    def lengths(self, x: Array) -> Array:
        if self.form == "lengths":
            return x
        return np.diff(x, prepend=[0] if self.form == "ends" else []).astype(x.dtype)

    def of_lengths(self, lengths: Array) -> Array:
        offsets = np.cumsum([0, *lengths.tolist()])
        return {"lengths": lengths, "ends": offsets[1:], "offsets": offsets}[self.form]

    def holds(self, x: Array) -> bool:
        starts = x.ndim == 1 and (self.form != "offsets" or (x.size > 1 and x[0] == 0))
        return bool(starts and (self.lengths(x) >= (0 if self.may_be_empty else 1)).all())

    def divided(self, x: Array, count: int, total: int) -> Array:
        """`total` in `count` parts, in about the proportions of `x`."""
        shares = np.resize(self.lengths(x), count)
        least = 0 if self.may_be_empty or total < count else 1
        shares = shares - least if (shares > least).any() else np.ones(count, int)
        ends = np.cumsum(shares) * (total - least * count) // max(shares.sum(), 1)
        return self.of_lengths(np.diff(ends, prepend=0) + least)


@dataclass(frozen=True)
class Starts(Sorted):
    """Offsets that say only where each part begins, as those of `EmbeddingBag` do."""

    def holds(self, x: Array) -> bool:
        return bool(x.flat[0] == 0) and super().holds(x)

    def restore(self, x: Array) -> Array:
        return np.linspace(0, x.max(), x.size).astype(x.dtype).reshape(x.shape)


@dataclass(frozen=True)
class Consecutive(Trait):
    """Positions along the last axis."""

    def holds(self, x: Array) -> bool:
        return np.array_equal(x, self.restore(x))

    def restore(self, x: Array) -> Array:
        return x[..., :1] + np.arange(x.shape[-1])


@dataclass(frozen=True)
class Permutation(Trait):
    def holds(self, x: Array) -> bool:
        return bool((np.sort(x, -1) == np.arange(x.shape[-1])).all())

    def restore(self, x: Array) -> Array:
        # One that is its own inverse, as another input may be meant to be this one's.
        return np.broadcast_to((x.shape[-1] // 3 - np.arange(x.shape[-1])) % x.shape[-1], x.shape)


@dataclass(frozen=True)
class Distinct(Trait):
    """No value stands twice in a row, or with `overall` in the whole tensor. All are below `limit`."""

    overall: bool
    limit: int

    def holds(self, x: Array) -> bool:
        return bool(np.diff(np.sort(x, None if self.overall else -1)).all())

    def restore(self, x: Array) -> Array:
        rows = x.reshape(1 if self.overall else -1, x.size if self.overall else x.shape[-1])
        if rows.shape[1] > self.limit:
            return x
        # A long tensor is made of copies of a few rows.
        rows, places = np.unique(rows, axis=0, return_inverse=True) if len(rows) > 1 else (rows.copy(), [0])
        for row in rows:
            repeated = np.setdiff1d(np.arange(row.size), np.unique(row, return_index=True)[1])
            row[repeated] = np.setdiff1d(np.arange(min(self.limit, 2 * row.size)), row)[: repeated.size]
        return rows[places].reshape(x.shape)


@dataclass(frozen=True)
class EqualCounts(Trait):
    """Each row of a mask has this many True: a choice of the top k, or of one class."""

    count: int

    def holds(self, x: Array) -> bool:
        return bool((np.count_nonzero(x, -1) == self.count).all())


def integer_traits(x: Array, sizes: Collection[int]) -> Iterator[Trait]:
    """Of an integer or boolean tensor, beside others whose axes have these `sizes`."""
    if not x.ndim:
        return
    if x.dtype.kind != "b" and x.shape[-1] > 2 and Consecutive().holds(x):
        yield Consecutive()
    elif x.dtype.kind != "b" and x.shape[-1] > 2 and Permutation().holds(x):
        yield Permutation()
    elif x.dtype.kind == "i" and (partition := _partition(x, sizes)):
        yield partition
    elif x.dtype.kind == "i" and x.ndim == 1 and (starts := _starts(x, sizes)):
        yield starts
    elif not is_constant(x):
        order = list(order_traits(x, 0.0))
        yield from order
        if x.dtype.kind == "b" or (x.min(), x.max()) == (0, 1):
            counts = EqualCounts(int(np.count_nonzero(first_rows(x)[0])))
            if not order and x.size >= 4 * x.shape[-1] and counts.holds(x):
                yield counts
            yield from mask_traits(x, (0, 1))
        elif x.itemsize >= 4:
            yield from _distinct(x)


def _partition(x: Array, sizes: Collection[int]) -> Partition | None:
    if x.ndim != 1 or x.size < 2 or x.min() < 0:
        return None
    for form in ("offsets", "ends", "lengths"):
        lengths = Partition(form, True).lengths(x)
        # Segment ids end at a size less one, and a few small labels add up to a size by chance.
        plausible = form == "offsets" or bool(lengths.sum() > x.size and (form == "lengths" or x.size > 2))
        # More parts than elements, and one entry for each row of another input, make sorted ids.
        plausible &= not (form == "offsets" and x[-1] < x.size - 1 and x.size in sizes)
        plausible &= not (form == "lengths" and x.size > 2 and Starts(True, True).holds(x))
        if Partition(form, True).holds(x) and int(lengths.sum()) in sizes and lengths.any() and plausible:
            return Partition(form, not lengths.all())
    return None


def _starts(x: Array, sizes: Collection[int]) -> Starts | None:
    """Sorted segment ids begin with 0 too, but stay below their own count."""
    if not 1 < x.size <= x.max() < max(sizes, default=0):
        return None
    return next((trait for trait in (Starts(True, True), Starts(True, False)) if trait.holds(x)), None)


def _distinct(x: Array) -> Iterator[Trait]:
    limit = int(x.max()) + 1
    for overall in (True, False):
        count = x.size if overall else x.shape[-1]
        if 1 < count <= limit and Distinct(overall, limit).holds(x):
            surprise = -np.log1p(-np.arange(count) / limit).sum() * (x.size // count)
            # A short row of indices is a choice of the top k more often than not.
            if surprise > (UNLIKELY - math.log(5) if overall else 0.5):
                yield Distinct(overall, limit)
                return
