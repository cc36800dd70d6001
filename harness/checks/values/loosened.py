"""Inputs without a property that the example has, where both sides show that they do not rely on it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from harness.checks.values.inputs import Change, Inputs, value_variant
from harness.model.dtypes import Array, widen
from harness.oracles.rounding.noise import pattern
from harness.variants import ops_seen
from harness.variants.contract import Contract
from harness.variants.matrices import Symmetric, Triangle
from harness.variants.traits import Columns, EvenlySpaced, InEveryRow, Levels, Range, Sorted, has, range_in
from harness.variants.validity import alike, outputs_on, refuses_harmlessly
from harness.variants.variant import EXTREME, Trial, Trials

_CLAMPING = {"clamp", "clamp_min", "clamp_max", "abs"}


@value_variant("loosened", EXTREME)
def loosened(inputs: Inputs) -> Trials:
    """A property of the example is dropped: hard labels, an even grid, an unread triangle, a clamped
    range, a sorted order. If the forward is right without it, the backward must be."""
    task, call = inputs.task, inputs.call
    for at in inputs.floating if task.oracle.independent and refuses_harmlessly(task) else ():
        for contract, change, words in _loosenings(inputs, at) if call.wrt else ():
            if inputs.passes("loosened", loose := contract.edited(call, [at], change)):
                yield Trial(loose, f"with {words.format(call.names[at])}")
        # A reference that sorts does not take its input to be sorted.
        if has(inputs.contract.traits[at], Sorted) and "sort" in task.once(ops_seen.of_the_example):
            shuffled = inputs.contract.without(at, Sorted, EvenlySpaced).edited(call, [at], _shuffled)
            yield Trial(shuffled, f"with {call.names[at]} out of order")


def _loosenings(inputs: Inputs, at: int) -> Iterator[tuple[Contract, Change, str]]:
    contract, traits = inputs.contract, inputs.contract.traits[at]
    if Levels((0.0, 1.0)) in traits:
        yield contract.without(at, Levels, InEveryRow, Sorted), _softened, "{} between 0 and 1"
    elif has(traits, EvenlySpaced):
        yield contract.without(at, EvenlySpaced), _uneven, "{} unevenly spaced"
    elif has(traits, Triangle) and not has(traits, Symmetric):
        loose = contract.without(at, Triangle)
        filled = outputs_on(inputs.task, loose.edited(inputs.call, [at], _filled))
        if alike(filled, inputs.base.evaluation.outputs, 1e-12):
            yield loose, _filled, "numbers in the triangle of {} that the reference does not read"
    # A reference that clamps, or takes a magnitude, expects values beyond the example's range.
    elif (
        at in inputs.call.wrt
        and traits == (range_in(traits),)
        and _CLAMPING & inputs.task.once(ops_seen.of_the_example)
    ):
        yield contract.without(at, Range), _widened, "{} beyond the range that the example has"


def _softened(x: Array) -> Array:
    """As by label smoothing, so that rows that sum to 1 still do."""
    return np.asarray(0.75 * x + 0.25 * (x.mean(-1, keepdims=True) if x.ndim else 0.5))


def _uneven(x: Array) -> Array:
    return np.asarray(
        x + 0.3 * (x[..., 1:2] - x[..., :1]) * pattern(x.shape, 0) * (x > x.min()) * (x < x.max())
    )


def _widened(x: Array) -> Array:
    return np.asarray(x.mean() + (x - x.mean()) * max(2.0, 1.5 * np.abs(x).max() / (np.ptp(x) / 2 or 1)))


def _filled(x: Array) -> Array:
    return np.where(x == 0, 0.5 * pattern(x.shape, 0), x)


def _shuffled(x: Array) -> Array:
    return x[..., np.argsort(pattern(x.shape[-1:], 0))]


@value_variant("boxes", EXTREME)
def boxes(inputs: Inputs) -> Trials:
    """Bounding boxes are small and scattered, so that most of them do not meet."""
    traits, arrays = inputs.contract.traits, inputs.call.arrays
    positions = [at for at in inputs.floating if has(traits[at], Columns) and _are_boxes(widen(arrays[at]))]
    call = inputs.call
    for at in positions:
        loose = inputs.contract.without(at, Columns, Levels)
        call = loose.kept_by(call).edited(call, [at], partial(_scattered, at)) or call
    if call is not inputs.call:
        yield Trial(call, "with small boxes that lie apart")


def _are_boxes(x: Array) -> bool:
    return bool(x.shape[-1] == 4 and (x[..., :2] < x[..., 2:]).all())


def _scattered(salt: int, x: Array) -> Array:
    """Within the span of the example's boxes."""
    corner = x.min() + 0.425 * np.ptp(x) * (1 + pattern((*x.shape[:-1], 2), 7919 * salt))
    return np.concatenate([corner, corner + 0.125 * (x[..., 2:] - x[..., :2])], -1)
