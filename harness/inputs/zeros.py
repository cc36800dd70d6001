"""Tensors that were zero or empty wherever they were compared: are they so always, or only near the example?

The gradient of `floor` is zero always, and agreeing with that is all that can be asked. That of a dead ReLU,
or of a layer before a head of zeros, hides any factor.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from harness.inputs import fairness, variants
from harness.inputs.dimensions import may_part
from harness.inputs.indexing import MASKING
from harness.inputs.traits import is_constant
from harness.inputs.validity import obstacle, outputs_on, trying
from harness.judge.comparison import Comparison, ReferenceRefuses
from harness.judge.noise import pattern
from harness.judge.observing import draw_cotangents, gradient_name, output_name
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.finding import Policy, Sample

_FILLED_SIZE = 3
# Below this, a result of ordinary inputs is the reference's own rounding.
_ZERO = 1e-9


def settle(example: Comparison) -> None:
    """Meet those that are zero elsewhere too. Compare the others there, where a difference is no failure."""
    task = example.task
    count = len(example.seen.outputs) + len(example.call.wrt) * (example.seen.gradients is not None)
    if not (
        owed := set(filter(task.ledger.is_open, _names(example.call, len(example.seen.outputs))[:count]))
    ):
        return
    live: set[str] = set()
    for call in _other_points(task, example.once(variants.reduced).call):
        if (found := trying(task, call, _nonzero, task, call)) is not None:
            if live := owed & found:
                sample = Sample("values", call, None, "zeros", "at other values", Policy(extreme=True))
                with suppress(ReferenceRefuses):
                    trying(task, call, lambda sample: variants.judge(Comparison(task, sample)), sample)
            break
    for subject in owed - live:
        task.ledger.meet(subject)


def _names(call: Call, outputs: int) -> list[str]:
    return [output_name(at, outputs) for at in range(outputs)] + [gradient_name(call, at) for at in call.wrt]


def _other_points(task: Task, call: Call) -> Iterator[Call]:
    """With every empty axis filled, and without; with values of both signs, and between 0 and 1."""
    empty = not all(array.size for array in call.arrays) and may_part(task)
    changes: list[Callable[[Array], Array]] = [lambda unit: 2 * unit, lambda unit: 0.5 + 0.4 * unit]
    for fill, change in product((True, False)[not empty :], changes):
        arrays = [
            array if at in task.unshared else _redrawn(array, at, fill, change)
            for at, array in enumerate(call.arrays)
        ]
        mixed = [array if at in call.pinned else _mixed(array) for at, array in enumerate(arrays)]
        if any(a is not b for a, b in zip(mixed, arrays)):
            yield replace(call, arrays=mixed)
        yield replace(call, arrays=arrays)


def _redrawn(array: Array, seed: int, fill: bool, change: Callable[[Array], Array]) -> Array:
    shape = tuple(size or _FILLED_SIZE * fill for size in array.shape)
    if not dtype_of(array).inexact:
        return array if array.size else np.zeros(shape, array.dtype)
    if array.size and np.real(widen(array)).min() <= MASKING:
        return array
    return round_to(np.asarray(change(pattern(shape, 7 + 1009 * seed))), dtype_of(array))


def _mixed(array: Array) -> Array:
    """Zeros and ones in place of a mask, labels or lengths that hide everything."""
    if dtype_of(array).inexact or not is_constant(array):
        return array
    return (np.arange(1, array.size + 1) % 2).reshape(array.shape).astype(array.dtype)


def _nonzero(task: Task, call: Call) -> set[str] | None:
    """The reference's tensors that are not zero on this call, or are empty. None if it has no value."""
    arrays = list(map(widen, call.arrays))
    if obstacle(task, call) or (outputs := outputs_on(task, call)) is None:
        return None
    if fairness.has_no_value(arrays, outputs):
        return None
    tensors, evaluation = list(outputs), task.oracle.evaluate(call, arrays)
    if call.wrt and task.wants_gradients:
        try:
            tensors += evaluation.pullback(draw_cotangents(evaluation.outputs, evaluation.tracked, 0))
        except Exception:
            return None
    least = max(_ZERO, 64 * task.oracle.own_roundoff)
    named = zip(_names(call, len(outputs)), tensors)
    return {name for name, each in named if not each.size or (np.abs(each * 1.0) > least).any()}
