"""Properties of one tensor that are too unlikely to be chance, so that a kernel may rely on them."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.model.dtypes import Array, as_array

# A property counts if chance gives it less than once in a hundred times.
UNLIKELY = math.log(100)
_FEW_COLUMNS = 8


class Trait:
    """Its methods take 64-bit arrays that have elements."""

    # Whether `restore` is so slight a change that it may follow an edit of the values.
    mends_edits = False

    def holds(self, x: Array) -> bool:
        raise NotImplementedError

    def holds_if_empty(self, shape: tuple[int, ...]) -> bool:
        return True

    def restore(self, x: Array) -> Array:
        """Something near `x` that has the property, where there is a natural choice."""
        return x


@dataclass(frozen=True)
class Range(Trait):
    low: float
    high: float

    def holds(self, x: Array) -> bool:
        return not ((x < self.low) | (x > self.high)).any()


@dataclass(frozen=True)
class Levels(Trait):
    """Floats that are whole numbers, or one of a few `values`: counts, labels and masks."""

    values: tuple[float, ...] = ()

    def holds(self, x: Array) -> bool:
        return bool((np.isin(x, self.values) if self.values else x == np.round(x)).all())


@dataclass(frozen=True)
class InEveryRow(Trait):
    """No row of a mask is without this value, so that none is wholly masked."""

    value: float

    def holds(self, x: Array) -> bool:
        return bool((x == self.value).any(-1).all())

    def restore(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1]).copy()
        has_it = rows == self.value
        rows[~has_it.any(-1), has_it.sum(0).argmax()] = self.value
        return rows.reshape(x.shape)


def mask_traits(x: Array, values: Iterable[float]) -> Iterator[Trait]:
    return (trait for trait in map(InEveryRow, values) if x.ndim and trait.holds(x))


@dataclass(frozen=True)
class Normalised(Trait):
    """Rows of unit length, probabilities or their logarithms. With no axis, each element is a row."""

    norm: str
    axis: int | None
    tolerance: float
    mends_edits = True

    def _totals(self, x: Array) -> Array:
        terms = np.abs(x) ** 2 if self.norm == "length" else np.exp(x) if self.norm == "log" else x
        return terms if self.axis is None else as_array(terms.sum(self.axis, keepdims=True))

    def holds(self, x: Array) -> bool:
        return x.ndim >= -(self.axis or 0) and bool((np.abs(self._totals(x) - 1) <= self.tolerance).all())

    def holds_if_empty(self, shape: tuple[int, ...]) -> bool:
        return self.axis is None or shape[self.axis :][:1] != (0,)

    def restore(self, x: Array) -> Array:
        if self.norm == "log":
            x = x - x.max(self.axis, keepdims=True)
            return np.asarray(x - np.log(self._totals(x)))
        return np.asarray(x / self._totals(x) ** (0.5 if self.norm == "length" else 1))


@dataclass(frozen=True)
class Sorted(Trait):
    """Along the last axis. A mask of padding is sorted too."""

    ascending: bool
    strictly: bool

    def holds(self, x: Array) -> bool:
        before, after = (x[..., :-1], x[..., 1:]) if self.ascending else (x[..., 1:], x[..., :-1])
        return bool((before < after if self.strictly else before <= after).all())

    def restore(self, x: Array) -> Array:
        return np.sort(x, -1)[..., :: 1 if self.ascending else -1]


@dataclass(frozen=True)
class EvenlySpaced(Trait):
    """A grid along the last axis."""

    tolerance: float

    def holds(self, x: Array) -> bool:
        return bool((np.abs(x - self.restore(x)) <= self.tolerance * np.abs(x).max()).all())

    def restore(self, x: Array) -> Array:
        return as_array(np.linspace(x[..., 0], x[..., -1], x.shape[-1], axis=-1))


@dataclass(frozen=True)
class Doubled(Trait):
    """Each value stands twice in its row, as in a rotary table: side by side, or once in each half."""

    side_by_side: bool
    mends_edits = True

    def may_hold(self, rows: Array) -> bool:
        twin = 1 if self.side_by_side else rows.shape[-1] // 2
        return rows.shape[-1] > 1 and np.array_equal(rows[:, 0], rows[:, twin])

    def holds(self, x: Array) -> bool:
        half = x.shape[-1] // 2
        twins = (x[..., ::2], x[..., 1::2]) if self.side_by_side else (x[..., :half], x[..., half:])
        return x.shape[-1] % 2 == 0 and np.array_equal(*twins)

    def restore(self, x: Array) -> Array:
        if x.shape[-1] % 2:
            return x
        return x[..., ::2].repeat(2, -1) if self.side_by_side else np.tile(x[..., : x.shape[-1] // 2], 2)


@dataclass(frozen=True)
class Columns(Trait):
    """Short rows whose columns mean different things, such as boxes and homogeneous points."""

    width: int
    # Pairs of columns, of which the first is the smaller in every row.
    ordered: tuple[tuple[int, int], ...]
    # Columns that hold one value, and that value.
    fixed: tuple[tuple[int, float], ...]

    def holds(self, x: Array) -> bool:
        return (
            x.shape[-1] == self.width
            and all((x[..., a] < x[..., b]).all() for a, b in self.ordered)
            and all((x[..., column] == value).all() for column, value in self.fixed)
        )


def value_traits(x: Array, tolerance: float, continuous: bool) -> Iterator[Trait]:
    """Of a floating tensor. `continuous` says that it takes a gradient, so whole numbers may be chance."""
    if x.dtype.kind == "f":
        yield from _range(x)
        yield from _levels(x, continuous)
    if not x.ndim or x.size < 2 or is_constant(x):
        return
    rows, norms = first_rows(x), _norms(x, tolerance)
    yield from [norm for norm in norms if norm.holds(_few_rows(x, norm.axis)) and norm.holds(x)][:1]
    if x.dtype.kind == "f":
        yield from order_traits(x, tolerance)
        yield from _columns(x)
        doubled = (Doubled(True), Doubled(False)) if np.unique(rows[:, :64]).size > 3 else ()
        yield from (trait for trait in doubled if trait.may_hold(rows) and trait.holds(x))


def _norms(x: Array, tolerance: float) -> Iterator[Normalised]:
    """Those that the signs of its first rows allow."""
    if x.dtype.kind == "c":
        yield Normalised("length", None, tolerance)
    rows = first_rows(x).real
    ranges = {"length": Range(-math.inf, math.inf), "sum": Range(0, 1), "log": Range(-math.inf, 0)}
    kinds = [kind for kind, needed in ranges.items() if needed.holds(rows)]
    for axis in range(-1, -x.ndim - 1, -1):
        yield from (Normalised(kind, axis, tolerance) for kind in kinds if x.shape[axis] > 1)


def first_rows(x: Array) -> Array:
    """Most tensors show in a few rows that they lack a property."""
    return x.reshape(-1, x.shape[-1])[:32]


def is_constant(x: Array) -> bool:
    return bool(x.size and (x.flat[:8] == x.flat[0]).all() and (x == x.flat[0]).all())


def range_in(traits: Collection[Trait]) -> Range:
    return next((trait for trait in traits if isinstance(trait, Range)), Range(-math.inf, math.inf))


def has(traits: Collection[Trait], *kinds: type) -> bool:
    return any(isinstance(trait, kinds) for trait in traits)


def _few_rows(x: Array, axis: int | None) -> Array:
    return x[tuple(slice(None if other == axis else 2) for other in range(-x.ndim, 0))]


def _range(x: Array) -> Iterator[Trait]:
    low, high = float(x.min()), float(x.max())
    if math.isnan(low) and (numbers := x[~np.isnan(x)]).size:
        low, high = float(numbers.min()), float(numbers.max())
    if low >= 0:
        yield Range(0, 1 if low < high <= 1 or 0 < high < 1 else math.inf)
    elif high <= 0:
        yield Range(-math.inf, 0)
    # Small normal weights lie within 1 as well, but do not fill the interval.
    elif x.size >= 16 and 0.85 < max(-low, high) <= 1 and np.std(x.flat[:4096]) > 0.45:
        yield Range(-1, 1)


def _levels(x: Array, continuous: bool) -> Iterator[Trait]:
    if x.size < (16 if continuous else 4) or is_constant(x):
        return
    if np.unique(x.flat[:64]).size <= 2 and (two := Levels((float(x.min()), float(x.max())))).holds(x):
        yield two
        yield from mask_traits(x, two.values)
    elif Levels().holds(x.flat[:64]) and Levels().holds(x) and np.abs(x).min() < 100:
        yield Levels()


def order_traits(x: Array, tolerance: float) -> Iterator[Trait]:
    rows, enough = first_rows(x), UNLIKELY if x.dtype.kind == "f" else UNLIKELY - 2
    for ascending in (True, False):
        trait = Sorted(ascending, strictly=False)
        if trait.holds(rows) and trait.holds(x) and sum(map(_log_orders, rows)) > enough:
            yield Sorted(ascending, Sorted(ascending, strictly=True).holds(x))
            if x.dtype.kind == "f" and x.shape[-1] > 3 and EvenlySpaced(tolerance).holds(x):
                yield EvenlySpaced(tolerance)


def _log_orders(row: Array) -> float:
    """Of the count of orders that a sorted row's values have. For a long row, a lower bound that suffices."""
    if math.log(row.size) > UNLIKELY:
        return math.log(row.size) * bool(row[0] != row[-1])
    counts = np.unique(row, return_counts=True)[1]
    return math.lgamma(row.size + 1) - sum(math.lgamma(count + 1) for count in counts[counts > 1])


def _columns(x: Array) -> Iterator[Trait]:
    width = x.shape[-1]
    if not 1 < width <= _FEW_COLUMNS or x.size < 3 * width or np.unique(x.flat[:256]).size <= 2:
        return
    rows = x.reshape(-1, width)
    fixed = [(column, float(rows[0, column])) for column in range(width) if is_constant(rows[:, column])]
    pairs = [(a, b) for a in range(width) for b in range(width) if (rows[:64, a] < rows[:64, b]).all()]
    # Corners of boxes are the usual case, and need less evidence than any pair of columns would.
    corners = width % 2 == 0 and all((a, a + width // 2) in pairs for a in range(width // 2))
    of_a_pair = len(rows) * math.log(2)
    chances = of_a_pair * (width // 2) if corners else of_a_pair - 2 * math.log(width)
    ordered = [(a, b) for a, b in pairs if chances > UNLIKELY and (rows[:, a] < rows[:, b]).all()]
    if len(fixed) < width and (fixed or ordered):
        yield Columns(width, tuple(ordered), tuple(fixed))
