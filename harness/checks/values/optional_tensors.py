"""A tensor for an argument that the example leaves at None, in a shape that the reference takes."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.checks.values.inputs import Inputs, value_variant
from harness.checks.values.options import with_options
from harness.judge.observing import draw_cotangents
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, round_to, widen
from harness.model.tree import Slot
from harness.oracles.rounding.noise import pattern
from harness.variants import excuses
from harness.variants.arguments import parameter_of, plain_arguments, with_arguments
from harness.variants.validity import (
    alike,
    gradients_on,
    outputs_on,
    probe,
    probing,
    refuses_harmlessly,
    runs_no_raw_kernel,
)
from harness.variants.variant import EXTREME, Trial, Trials, always

_MASK = re.compile("mask$")
_NUMBERS = re.compile("(weights?|bias|residual|state|h0|initial|carry|gamma|beta|gate)$")
_LENGTHS, _POSITIONS = re.compile("len(gth)?s$"), re.compile("^pos(itions|(ition)?_ids)$")
_MOST_ARGUMENTS = 4


@value_variant("optional-tensors", EXTREME, is_outside=always, excuses=[excuses.EMPTY_ROW])
@with_options
def optional_tensors(inputs: Inputs) -> Trials:
    """An argument that is None becomes a tensor, in a shape that the reference takes; also with each flag.
    It is a mask, lengths or positions by its name, or else numbers to which the reference has a gradient."""
    task, call = inputs.task, inputs.call
    names = {path: parameter_of(task, path) for path in plain_arguments(call, [type(None)])}
    # Only the reference tells a shape that fits, and a raw kernel may need more than that.
    if not (names and inputs.floating and task.oracle.independent and refuses_harmlessly(task)):
        return
    unset = [path for path, name in names.items() if _is_named(name) or _takes_no_number(inputs, path)]
    if not (unset and bool(task.once(runs_no_raw_kernel))):
        return
    for path in unset[:_MOST_ARGUMENTS]:
        outputs, name = inputs.base.evaluation.outputs, names[path]
        for shape in _shapes(inputs, name):
            given = _with_tensor(call, path, name, _made_up(inputs, name, shape))
            found = outputs_on(task, given)
            same_form = found is not None and [y.shape for y in found] == [y.shape for y in outputs]
            if same_form and not alike(found, outputs, 1e-9) and (_is_named(name) or _is_smooth(task, given)):
                words = f"with a tensor of shape {shape} for {name}"
                yield Trial(_with_its_gradient(inputs, given), words)
                break


def _is_named(name: str) -> bool:
    return any(kind.search(name) for kind in (_MASK, _NUMBERS, _LENGTHS, _POSITIONS))


def _takes_no_number(inputs: Inputs, path: str) -> bool:
    """A reference also takes a tensor for a scale, and the function need not."""
    return all(outputs_on(inputs.task, with_arguments(inputs.call, {path: n})) is None for n in (0.5, 1))


def _is_smooth(task: Task, call: Call) -> bool:
    """Whether the reference has a gradient to the last tensor, which is then no mask and no index."""
    return any(gradient.any() for gradient in gradients_on(task, call.with_wrt([len(call.arrays) - 1])))


def _shapes(inputs: Inputs, name: str) -> Iterator[tuple[int, ...]]:
    """The usual ones first: a mask has one entry for each token, and a weight one for each feature."""
    shapes = [inputs.call.arrays[at].shape for at in inputs.floating[:3]]
    x, last, y = shapes[0], shapes[-1], inputs.base.evaluation.outputs[0].shape
    tokens = x[-2:-1]
    if _MASK.search(name):
        return iter(dict.fromkeys([x[:-1], x[:1] + tokens, tokens + last[-2:-1], x[:-1] + last[-2:-1], x]))
    if _LENGTHS.search(name) or _POSITIONS.search(name):
        return iter([x[:1]] if _LENGTHS.search(name) else [x[:1] + tokens, tokens]) if x[1:] else iter(())
    rows = [shape[:1] for shape in shapes]
    return iter(filter(None, dict.fromkeys([y[-1:], x[-1:], y[1:2], *rows, y, x[:1] + x[2:], x])))


def _made_up(inputs: Inputs, name: str, shape: tuple[int, ...]) -> Array:
    width, shares = (shape[-1:] or (1,))[0], 0.6 + 0.25 * pattern((*shape[:-1], 1), 0)
    if _MASK.search(name):
        # Padding at the end of each row, which any masked kernel takes.
        return np.reshape(np.arange(width) < np.ceil(shares * width), shape)
    if _LENGTHS.search(name):
        # They fit whichever axis they count.
        longest = min(size for at in inputs.floating[:3] for size in inputs.call.arrays[at].shape[1:])
        return np.asarray(np.maximum(longest - np.arange(width) % 3, 1))
    if _POSITIONS.search(name):
        return np.asarray(np.arange(width) + np.ceil(4 * shares).astype(int))
    return round_to(0.75 + 0.5 * pattern(shape, len(name)), inputs.call.working_dtype)


def _with_tensor(call: Call, path: str, name: str, tensor: Array) -> Call:
    named = with_arguments(call, {path: Slot(len(call.arrays))})
    return replace(named, arrays=[*call.arrays, tensor], names=(*call.names, name))


def _with_its_gradient(inputs: Inputs, call: Call) -> Call:
    """If both sides give one."""
    task, at = inputs.task, len(call.arrays) - 1
    if call.arrays[at].dtype.kind in "bi" or not (call.wrt and task.wants_gradients):
        return call
    wanting = call.with_wrt([*call.wrt, at])
    seen = probe(task, wanting)
    if seen.error is None and outputs_on(task, wanting) is not None:
        probing(task, wanting, seen.pull, draw_cotangents(seen.outputs, None, 0))
    gradient = seen.gradients[-1] if seen.gradients else None
    return wanting if gradient is not None and widen(gradient).any() else call
