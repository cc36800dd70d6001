"""Other arguments together with other sizes, layouts and values, as a fault may need two of those at once."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from harness.checks.shapes.axes import RESIZING, Axes
from harness.checks.values.inputs import LONG_ROW, Inputs
from harness.checks.values.magnitudes import enlarged
from harness.judge.comparison import Comparison
from harness.model.call import Call
from harness.model.finding import Policy
from harness.model.layouts import relayout
from harness.variants.arguments import in_words, parameter_of, plain_arguments, unpinned, with_arguments
from harness.variants.resizing import AXIS_ARGUMENTS
from harness.variants.variant import Trial, Trials, variant

_MOST_CHANGES, _MOST_ELEMENTS = 8, 1 << 13
_WIDE_WINDOW = 70


@variant("combined", Policy(extreme=True, resized=True), excuses=RESIZING)
def combined(base: Comparison) -> Trials:
    """Each other flag or count, together with odd sizes, a strided layout and larger values, or with every
    size 1; another axis, with all sizes equal; a wider window, on a sequence that it does not cover.

    Each change that `flags` and `arguments` did not fail, on an input that is sound without it.
    """
    inputs = base.once(Inputs)
    if not inputs.sound_changes or "shapes" in base.task.settings.skip:
        return
    axes = base.once(Axes)
    awkward, square = _awkward(inputs, axes), None
    awkward = awkward if inputs.passes("combined", awkward) else None
    for change in [*_one_for_each(inputs.sound_changes), *_far_numbers(inputs)][:_MOST_CHANGES]:
        words = in_words(change)
        if awkward:
            yield Trial(with_arguments(awkward, change), f"{words}, at odd sizes, strided and scaled")
        if single := axes.at(dict.fromkeys(axes.generic(axes.wholes), 1)):
            yield Trial(with_arguments(single, change), f"{words}, and every size 1", label="every size 1")
        if any(type(n) is int and (path in AXIS_ARGUMENTS or abs(n) <= 2) for path, n in change.items()):
            groups = axes.generic(axes.wholes)
            square = square or (
                axes.valid_at(dict.fromkeys(groups, 6), _MOST_ELEMENTS) if groups[1:] else None
            )
            yield Trial(square and with_arguments(square, change), f"{words}, and all sizes equal")
    yield from _wide_windows(inputs, axes)


def _wide_windows(inputs: Inputs, axes: Axes) -> Trials:
    """A kernel that looks back a fixed number of tiles is right while either is short."""
    for path, value in plain_arguments(inputs.call, [int]).items():
        if "window" in parameter_of(inputs.task, path) and {path: 2 * value} in inputs.sound_changes:
            change = {path: _WIDE_WINDOW + value % 2}
            for group in [group for group in axes.generic(axes.wholes) if group.size > value][:2]:
                if (long := axes.valid_at({group: LONG_ROW})) and inputs.passes("combined", long):
                    detail = f"{in_words(change)}, and an axis of {LONG_ROW}"
                    yield Trial(with_arguments(long, change), detail)


def _one_for_each(changes: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Numbers take a branch less often than flags and counts do."""
    first = {tuple(change): change for change in reversed(changes) if float not in map(type, change.values())}
    return reversed(first.values())


def _far_numbers(inputs: Inputs) -> Iterator[dict[str, Any]]:
    """A limit that ignores a factor is wrong only if that factor is far from the usual one."""
    floats = plain_arguments(inputs.call, [float])
    for path, value in floats.items() if len(floats) == 1 and inputs.task.oracle.independent else ():
        if 0.1 <= value <= 10 and not re.search("max|upper|limit", path):
            yield {path: value / 8}


def _awkward(inputs: Inputs, axes: Axes) -> Call | None:
    groups = axes.generic(axes.wholes)[::-1][:3]
    call = axes.together(groups, 5 if groups[1:] else 33) or axes.call
    first = inputs.varied[:1]
    factor = 30 if first and inputs.is_pointwise(first[0]) else 2
    call = inputs.contract.edited(call, first, partial(enlarged, factor)) or call
    if not inputs.task.backend.strides or "layout" in inputs.task.settings.skip:
        return call
    arrays = list(call.arrays)
    for at, x in unpinned(call).items():
        layout = "channels-last" if x.ndim > 3 else "transposed"
        if at in first and layout not in inputs.task.settings.skip:
            arrays[at] = strided if (strided := relayout(np.asarray(x), layout)) is not None else x
    return replace(call, arrays=arrays)
