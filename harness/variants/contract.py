"""What the example shows about its inputs, which every input that is made from it keeps."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.variants.integers import integer_traits
from harness.variants.matrices import matrix_traits
from harness.variants.traits import Trait, is_constant, value_traits

_MOST_RELATED = 8


@dataclass(frozen=True)
class Relation:
    """Between two floating inputs: the first is never the greater, or they are a cosine and its sine."""

    first: int
    second: int
    # None for an order.
    circle_tolerance: float | None = None

    def holds(self, a: Array, b: Array) -> bool:
        if a.shape != b.shape:
            return False
        if self.circle_tolerance is None:
            return bool((a <= b).all())
        return bool((np.abs(np.hypot(a, b) - 1) <= self.circle_tolerance).all())

    def restore(self, a: Array, b: Array) -> tuple[Array, Array]:
        if self.circle_tolerance is None:
            return np.minimum(a, b), np.maximum(a, b)
        return a / np.hypot(a, b), b / np.hypot(a, b)


@dataclass(frozen=True)
class Contract:
    # For each of the call's arrays.
    traits: tuple[tuple[Trait, ...], ...]
    relations: tuple[Relation, ...]

    def holds(self, call: Call) -> bool:
        return self.kept_by(call) == self

    def kept_by(self, call: Call) -> "Contract":
        """The part that the call still satisfies."""
        traits = tuple(
            tuple(each for each in own if _holds(each, array)) for own, array in zip(self.traits, call.arrays)
        )
        arrays = call.arrays
        relations = (
            each
            for each in self.relations
            if each.holds(widen(arrays[each.first]), widen(arrays[each.second]))
        )
        return Contract(traits, tuple(relations))

    def without(self, position: int, *kinds: type) -> "Contract":
        """For a variant that sets out to break these traits of one input."""
        kept = tuple(each for each in self.traits[position] if not isinstance(each, kinds))
        return Contract((*self.traits[:position], kept, *self.traits[position + 1 :]), self.relations)

    def is_related(self, position: int) -> bool:
        return any(position in (each.first, each.second) for each in self.relations)

    def edited(self, call: Call, positions: Sequence[int], change: Callable[[Array], Array]) -> Call | None:
        """The call with `change` made to 64-bit copies. None if that breaks a trait, or changes nothing."""
        arrays, moved = list(call.arrays), False
        for at in positions:
            before, dtype = widen(arrays[at]), dtype_of(arrays[at])
            values = np.asarray(change(before.copy()))
            for trait in self.traits[at]:
                values = trait.restore(values) if trait.mends_edits else values
            after = round_to(values, dtype)
            mended = any(trait.mends_edits for trait in self.traits[at])
            same = np.allclose(widen(after), before, 8 * dtype.roundoff * mended, 0, equal_nan=True)
            if not same and all(_holds(trait, after) for trait in self.traits[at]):
                arrays[at], moved = after, True
        edited = call.with_arrays(arrays)
        return edited if moved and self.holds(edited) else None

    def restored(self, call: Call, positions: Sequence[int]) -> Call | None:
        """The call with the traits of these inputs put back after a resizing, if they can be."""
        values = {at: widen(call.arrays[at]) for at in positions if call.arrays[at].size}
        for each in self.relations:
            a, b = values.get(each.first), values.get(each.second)
            if a is not None and b is not None and a.shape == b.shape and not each.holds(a, b):
                values[each.first], values[each.second] = each.restore(a, b)
        arrays = list(call.arrays)
        for at, array in values.items():
            for trait in self.traits[at]:
                array = array if _holds(trait, array) else trait.restore(array)
            arrays[at] = round_to(array, dtype_of(arrays[at]))
        call = call.with_arrays(arrays)
        return call if self.holds(call) else None


def _holds(trait: Trait, array: Array) -> bool:
    return not array.size or trait.holds(np.atleast_1d(widen(array)))


def contract_of(example: Call) -> Contract:
    with np.errstate(all="ignore"):
        traits = tuple(tuple(_traits(example, at)) for at in range(len(example.arrays)))
        return Contract(traits, tuple(_relations(example)))


def example_contract(task: Task) -> Contract:
    return task.once(_of_task)


def _of_task(task: Task) -> Contract:
    return contract_of(task.call)


def _tolerance(array: Array) -> float:
    # A float64 example is often a float32 one, cast.
    return max(4 * dtype_of(array).roundoff, 4e-6) if dtype_of(array).inexact else 0.0


def _traits(call: Call, at: int) -> list[Trait]:
    array = call.arrays[at]
    # In 8 bits, rounding alone makes a tensor look like anything.
    if at in call.pinned or not array.size or _tolerance(array) > 0.1:
        return []
    # Torch has next to no kernels for the wider unsigned integers.
    x = widen(np.asarray(array) if array.dtype.kind == "u" and array.itemsize > 1 else array)
    of_matrices = list(matrix_traits(x, _tolerance(array)))
    if dtype_of(array).inexact:
        others = value_traits(x, _tolerance(array), at in call.wrt)
    else:
        # What is divided into sequences is rows, not their features.
        shapes = (each.shape for other, each in enumerate(call.arrays) if other != at)
        sizes = {size for shape in shapes for size in shape[:-1] or shape}
        others = integer_traits(x, sizes)
    return [*of_matrices, *others]


def _relations(call: Call) -> list[Relation]:
    real = [
        at
        for at, array in enumerate(call.arrays)
        if dtype_of(array).inexact and not dtype_of(array).complex and at not in call.pinned
    ]
    found = []
    for first, second in itertools.permutations(real[:_MOST_RELATED], 2):
        a, b = call.arrays[first], call.arrays[second]
        if a.shape != b.shape or a.size < 8 or is_constant(a) or is_constant(b):
            continue
        for each in (Relation(first, second), *[Relation(first, second, _tolerance(a))] * (first < second)):
            if each.holds(widen(a.flat[:16]), widen(b.flat[:16])) and each.holds(widen(a), widen(b)):
                # An order that follows from the signs says nothing more.
                implied = each.circle_tolerance is None and (a.max() <= 0 <= b.min() or np.array_equal(a, b))
                found += [] if implied else [each]
    return found
