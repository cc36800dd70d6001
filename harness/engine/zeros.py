"""Tensors that were zero or empty wherever they were compared: are they so always, or only near the example?

The gradient of `floor` is zero always, and agreeing with that is all that can be asked. That of a dead ReLU,
or of a layer before a head of zeros, hides any factor.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product

import numpy as np

from harness.judge.comparison import Comparison
from harness.judge.observing import draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.errors import Refusal
from harness.model.finding import Policy, Sample
from harness.oracles.rounding.noise import pattern
from harness.variants.arguments import unpinned
from harness.variants.dimensions import may_part
from harness.variants.indexing import MASKING
from harness.variants.judging import has_no_value, judge, reduced, tensor_names
from harness.variants.roles import Role, roles_of
from harness.variants.traits import is_constant
from harness.variants.validity import outputs_on, probing

_FILLED_SIZE = 3
# Below this, a result of ordinary inputs is the reference's own rounding.
_ZERO = 1e-9


def settle(example: Comparison) -> None:
    """Meet those that are zero elsewhere too. Compare the others there, where a difference is no failure."""
    task, seen = example.task, example.seen
    tensors = [*seen.outputs, *(example.call.arrays[at] for at in example.call.wrt if seen.gradients)]
    named = dict(zip(tensor_names(example.call, len(seen.outputs)), tensors))
    if not (owed := set(filter(task.ledger.is_open, named))):
        return
    least = max(_ZERO, 64 * task.oracle.own_roundoff)
    live, filled = set(), {name for name in owed if named[name].size}
    for call in _other_points(task, example.once(reduced).call):
        expected = probing(task, call, _expected, task, call)
        found = {name for name in owed & expected.keys() if (np.abs(expected[name] * 1.0) > least).any()}
        live |= found
        filled |= {name for name, tensor in expected.items() if tensor.size}
        if any(map(task.ledger.is_open, found)):
            sample = Sample("values", call, None, "zeros", "at other values", Policy(extreme=True))
            with suppress(Refusal):
                probing(task, call, lambda sample: judge(Comparison(task, sample)), sample)
    for subject in (owed & filled) - live:
        task.ledger.meet(subject)


def _other_points(task: Task, call: Call) -> Iterator[Call]:
    """With every empty axis filled, and without; with values of both signs, and between 0 and 1."""
    empty = not all(array.size for array in call.arrays) and may_part(task)
    changes: list[Callable[[Array], Array]] = [lambda unit: 2 * unit, lambda unit: 0.5 + 0.4 * unit]
    for fill, change in product((True, False) if empty else (False,), changes):
        arrays = [
            array if at in task.unshared else _redrawn(array, at, fill, change)
            for at, array in enumerate(call.arrays)
        ]
        yield (redrawn := call.with_arrays(arrays))
        for at, array in unpinned(redrawn).items():
            yield from (redrawn.with_array(at, other) for other in _other_integers(task, at, array))


def _redrawn(array: Array, seed: int, fill: bool, change: Callable[[Array], Array]) -> Array:
    shape = tuple(size or _FILLED_SIZE * fill for size in array.shape)
    if not dtype_of(array).inexact:
        return array if array.size else np.zeros(shape, array.dtype)
    if array.size and np.real(widen(array)).min() <= MASKING:
        return array
    return round_to(np.asarray(change(pattern(shape, 7 + 1009 * seed))), dtype_of(array))


def _other_integers(task: Task, at: int, array: Array) -> Iterator[Array]:
    """A constant mask or label may hide everything, and ids may leave an expert idle.

    Only values that the reference names are tried, since a raw kernel may crash on others.
    """
    if dtype_of(array).inexact or not array.size:
        return
    named = roles_of(task).get(at, Role()).labels
    values = [label for label in sorted(named) if label >= 0 and not (array == label).any()]
    if is_constant(array):
        values += [1, 0]
    for start in range(0, len(values), array.size):
        yield np.resize(values[start : start + array.size], array.shape).astype(array.dtype)


def _expected(task: Task, call: Call) -> dict[str, Array]:
    """The reference's outputs and gradients, by name, if it has a value on this call."""
    arrays = list(map(widen, call.arrays))
    if (outputs := outputs_on(task, call)) is None or has_no_value(arrays, outputs):
        return {}
    tensors = list(outputs)
    if call.wrt and task.wants_gradients:
        try:
            evaluation = task.oracle.evaluate(call, arrays)
            tensors += evaluation.pullback(draw_cotangents(evaluation.outputs, evaluation.tracked, 0))
        except Refusal:
            return {}
    return dict(zip(tensor_names(call, len(outputs)), tensors))
