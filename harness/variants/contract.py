"""What the example shows about its inputs, which every input that is made from it keeps."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.variants.arguments import unpinned
from harness.variants.integers import Distinct, integer_traits
from harness.variants.matrices import matrix_traits
from harness.variants.traits import Trait, has, is_constant, value_traits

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
        arrays = call.arrays
        traits = (tuple(t for t in own if _holds(t, array)) for own, array in zip(self.traits, arrays))
        relations = (r for r in self.relations if r.holds(widen(arrays[r.first]), widen(arrays[r.second])))
        return Contract(tuple(traits), tuple(relations))

    def without(self, position: int, *kinds: type) -> "Contract":
        """For a variant that sets out to break these traits of one input."""
        kept = tuple(trait for trait in self.traits[position] if not isinstance(trait, kinds))
        return Contract((*self.traits[:position], kept, *self.traits[position + 1 :]), self.relations)

    def is_related(self, position: int) -> bool:
        return any(position in (relation.first, relation.second) for relation in self.relations)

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
        for relation in self.relations:
            a, b = values.get(relation.first), values.get(relation.second)
            if a is not None and b is not None and a.shape == b.shape and not relation.holds(a, b):
                values[relation.first], values[relation.second] = relation.restore(a, b)
        arrays = list(call.arrays)
        for at, array in values.items():
            for trait in self.traits[at]:
                array = array if _holds(trait, array) else trait.restore(array)
            arrays[at] = round_to(array, dtype_of(arrays[at]))
        call = call.with_arrays(arrays)
        return call if self.holds(call) else None


def _holds(trait: Trait, array: Array) -> bool:
    return trait.holds(np.atleast_1d(widen(array))) if array.size else trait.holds_if_empty(array.shape)


def contract_of(example: Call) -> Contract:
    with np.errstate(all="ignore"):
        traits = tuple(tuple(_traits(example, at)) for at in range(len(example.arrays)))
        return Contract(traits, tuple(_relations(example)))


def example_contract(task: Task) -> Contract:
    return task.once(_of_task)


def _of_task(task: Task) -> Contract:
    contract = contract_of(task.call)
    if not (task.oracle.independent and any(has(traits, Distinct) for traits in contract.traits)):
        return contract
    # The labels of a loss are distinct only by chance.
    losses = [entry for entry in task.oracle.log_of(task.call).entries if entry.name.startswith("nll_loss")]
    counts = {math.prod(entry.args[1].shape) for entry in losses}
    for at, array in enumerate(task.call.arrays):
        contract = contract.without(at, Distinct) if array.size in counts else contract
    return contract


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
        return [*of_matrices, *value_traits(x, _tolerance(array), at in call.wrt)]
    # What is divided into sequences is rows, not their features.
    shapes = (other.shape for position, other in enumerate(call.arrays) if position != at)
    return [*of_matrices, *integer_traits(x, {size for shape in shapes for size in shape[:-1] or shape})]


def _relations(call: Call) -> Iterator[Relation]:
    real = [at for at, x in unpinned(call).items() if dtype_of(x).inexact and not dtype_of(x).complex]
    for first, second in itertools.permutations(real[:_MOST_RELATED], 2):
        a, b = call.arrays[first], call.arrays[second]
        if a.shape != b.shape or a.size < 8 or is_constant(a) or is_constant(b):
            continue
        order, circle = Relation(first, second), Relation(first, second, _tolerance(a))
        for relation in (order, circle) if first < second else (order,):
            holds = all(relation.holds(widen(x), widen(y)) for x, y in ((a.flat[:16], b.flat[:16]), (a, b)))
            # An order that follows from the signs says nothing more.
            if holds and not (relation is order and (a.max() <= 0 <= b.min() or np.array_equal(a, b))):
                yield relation
