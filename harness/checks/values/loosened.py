"""Inputs without a property that the example has, where both sides show that they do not rely on it."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from harness.checks.values.inputs import Change, Inputs, value_variant
from harness.model.dtypes import Array, widen
from harness.oracles.rounding.noise import pattern
from harness.variants import ops_seen
from harness.variants.arguments import unpinned
from harness.variants.contract import Contract
from harness.variants.edits import like
from harness.variants.indexing import mask_levels
from harness.variants.integers import Consecutive, Starts
from harness.variants.matrices import Diagonal, Symmetric, Triangle
from harness.variants.roles import roles_of
from harness.variants.traits import Columns, EvenlySpaced, InEveryRow, Levels, Range, Sorted, has, range_in
from harness.variants.validity import alike, outputs_on, refuses_harmlessly, runs_no_raw_kernel
from harness.variants.variant import EXTREME, Trial, Trials, always

_CLAMPING = {"clamp", "clamp_min", "clamp_max", "abs"}
_PIVOTING = ("argmax", "linalg_lu_factor_ex", "linalg_lu")
_OF_ONE_SIGN, _MOST_INPUTS = [(Range(0, 1),), (Range(0, np.inf),), (Range(-np.inf, 0),)], 2


@value_variant("loosened", EXTREME)
def loosened(inputs: Inputs) -> Trials:
    """A property of the example is dropped: hard labels, an even grid, an unread triangle, a clamped
    range. If the forward is right without it, the backward must be. A cross entropy must take soft labels,
    and a function that sorts must take any order."""
    task, call = inputs.task, inputs.call
    for at in inputs.floating if task.oracle.independent and refuses_harmlessly(task) else ():
        for contract, change, words in _loosenings(inputs, at) if call.wrt else ():
            loose = contract.edited(call, [at], change)
            if (change is _softened and _are_targets(inputs, at)) or inputs.passes("loosened", loose):
                yield Trial(loose, f"with {words.format(call.names[at])}")
        if has(inputs.contract.traits[at], Sorted) and at in task.once(ops_seen.sorted_by_the_function):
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


def _are_targets(inputs: Inputs, at: int) -> bool:
    """Those of a cross entropy: the reference is linear in them, which leaves soft labels only one answer."""
    task, call, labels = inputs.task, inputs.call, inputs.base.arrays[at]
    is_named = re.search("target|label|^y$", call.names[at])
    if not (is_named or any("cross_entropy" in op for op in task.once(ops_seen.of_the_example))):
        return False
    flipped, mixed = (
        outputs_on(task, call.with_array(at, like(values, call.arrays[at])))
        for values in (1 - labels, 0.75 * labels + 0.25 * (1 - labels))
    )
    expected = [0.75 * a + 0.25 * b for a, b in zip(inputs.base.evaluation.outputs, flipped or ())]
    return alike(mixed, expected, 1e-9)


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


@value_variant("negative", EXTREME, is_outside=always)
def negative(inputs: Inputs) -> Trials:
    """An input of one sign gets both, if the reference pools it or takes its magnitude, sign, floor or
    remainder, or the function guards against a negative index made of it. Otherwise, if the forward is
    right there, the backward must be."""
    call, contract = inputs.call, inputs.contract
    signed = [at for at in inputs.floating if contract.traits[at] in _OF_ONE_SIGN and inputs.may_be_loosened]
    for at in [at for at in signed if not mask_levels(contract, call, at)][:_MOST_INPUTS]:
        both = contract.without(at, Range).edited(call, [at], _of_both_signs)
        evidence = ops_seen.expecting_both_signs, ops_seen.guarded_below_zero
        if any(at in inputs.task.once(seen) for seen in evidence) or inputs.binds_backward("negative", both):
            yield Trial(both, f"with both signs in {call.names[at]}")
        if _is_pooled(inputs, at):
            negated = contract.without(at, Range).edited(call, [at], np.negative)
            yield Trial(negated, f"with {call.names[at]} negated")


def _is_pooled(inputs: Inputs, at: int) -> bool:
    """Whether the reference only picks the largest or smallest elements, which no sign bears on."""
    picks = any(re.search("max|min|_reduce", name) for name in inputs.task.once(ops_seen.of_the_example))
    x, y = inputs.base.arrays[at], inputs.base.evaluation.outputs[0]
    return bool(picks and 0 < y.size < x.size and y.any() and np.isin(y[y != 0], x).all())


def _of_both_signs(x: Array) -> Array:
    """Also the whole first row changes sign, for a maximum that starts at zero."""
    signs = np.where(pattern(x.shape, 2) > 0, -1, 1)
    signs[(0,) * max(x.ndim - 1, x.ndim > 0)] = -1
    both = np.asarray(x * signs)
    # Just past zero, truncating is not flooring.
    both.flat[:1] = np.clip(both.flat[0], -0.375, 0.375)
    return both


@value_variant("reordered", EXTREME, is_outside=always)
def reordered(inputs: Inputs) -> Trials:
    """Ordered indices are shuffled, and two rows of a matrix with a dominant diagonal change places. If the
    forward is right there, the backward must be. A page table, or a function that sorts or pivots, must be
    right."""
    for at in unpinned(inputs.call) if inputs.may_be_loosened else ():
        for change, words, binds_forward in _reorderings(inputs, at):
            loose = inputs.contract.without(at, Sorted, Consecutive, Diagonal)
            other = loose.edited(inputs.call, [at], change) if inputs.task.once(runs_no_raw_kernel) else None
            if binds_forward or inputs.binds_backward("reordered", other):
                yield Trial(other, f"with {words.format(inputs.call.names[at])}")


def _reorderings(inputs: Inputs, at: int) -> Iterator[tuple[Change, str, bool]]:
    task, x, traits = inputs.task, inputs.call.arrays[at], inputs.contract.traits[at]
    if traits in ((Diagonal(None),), (Diagonal(None, True),)) and x.shape[-1] > 1:
        pivots = not ops_seen.of_the_function(task, inputs.base.sample).isdisjoint(_PIVOTING)
        yield (lambda a: a[..., [1, 0, *range(2, a.shape[-1])], :]), "two rows of {} exchanged", pivots
    elif x.dtype.kind == "i" and has(traits, Sorted, Consecutive) and not has(traits, Starts) and x.max() > 1:
        # Positions start again in each row, and pages go on.
        goes_on = x.ndim == 2 and len(x) > 1 and np.array_equal(x.ravel(), np.arange(x.size))
        is_table = goes_on and roles_of(task)[at].indexes
        sorts = at in task.once(ops_seen.sorted_by_the_function)
        yield _shuffled, "{} out of order", is_table or sorts
        if sorts:
            # A short shuffle may be its own inverse.
            yield partial(np.roll, shift=1, axis=-1), "the last of {} in front", True


@value_variant("boxes", EXTREME)
def boxes(inputs: Inputs) -> Trials:
    """Bounding boxes are small and scattered, so that most do not meet; or they overlap in a chain."""
    traits, arrays = inputs.contract.traits, inputs.call.arrays
    positions = [at for at in inputs.floating if has(traits[at], Columns) and _are_boxes(widen(arrays[at]))]
    for change, words in ((_scattered, "small boxes that lie apart"), (_chained, "a chain of boxes")):
        call = inputs.call
        for at in positions:
            loose = inputs.contract.without(at, Columns, Levels, Sorted)
            call = loose.kept_by(call).edited(call, [at], partial(change, at)) or call
        yield Trial(None if call is inputs.call else call, f"with {words}")


def _are_boxes(x: Array) -> bool:
    return bool(x.shape[-1] == 4 and (x[..., :2] < x[..., 2:]).all())


def _scattered(salt: int, x: Array) -> Array:
    """Within the span of the example's boxes."""
    corner = x.min() + 0.425 * np.ptp(x) * (1 + pattern((*x.shape[:-1], 2), 7919 * salt))
    return np.concatenate([corner, corner + 0.125 * (x[..., 2:] - x[..., :2])], -1)


def _chained(salt: int, x: Array) -> Array:
    """Neighbours share about 0.6 of their union, and the next ones a third."""
    rows = np.arange(x.size // 4).reshape(*x.shape[:-1], 1)
    side = np.ptp(x) / (1.5 + rows.size / 4)
    corner = x.min() + side * (rows * [0.24, 0.0] + 0.01 * (1 + pattern((*x.shape[:-1], 2), 7919 * salt)))
    return np.concatenate([corner, corner + side], -1)
