"""Ties, zeros and the ends of a range, where kinks and poles lie."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from harness.checks.values.inputs import LONG_SEGMENT, Inputs, special_value_variant
from harness.checks.values.magnitudes import size_of
from harness.checks.values.options import with_options
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.oracles.rounding.noise import pattern
from harness.variants.contract import example_contract
from harness.variants.matrices import is_square
from harness.variants.traits import EvenlySpaced, Normalised, Range, Sorted, Trait, has, range_in
from harness.variants.variant import RARE, Trials, always


@special_value_variant("ties")
@with_options
def ties(inputs: Inputs) -> Trials:
    """Equal elements, and equal rows within and across inputs; queries at the knots of a sorted input; for a
    selection, long rows of two values."""
    if not inputs.varied:
        return
    call, traits, first = inputs.few, inputs.contract.traits, inputs.varied[0]
    yield inputs.edited(inputs.varied, _tied, "{} rounded into ties", call)
    for at in [at for at in inputs.frozen if all(isinstance(trait, Range) for trait in traits[at])][:2]:
        yield inputs.edited([at], _tied, "{} rounded into ties", call)
    rows = [at for at in inputs.floating if call.arrays[at].ndim and call.arrays[at].size > 1]
    pairs = [
        (a, b)
        for a, b in itertools.combinations(rows, 2)
        if call.arrays[a].shape[1:] == call.arrays[b].shape[1:] and traits[a] == traits[b]
    ]
    for a, b in pairs if len(pairs) == 1 else ():
        words = f"every other row of {{}} equal to that of {call.names[a]}"
        yield inputs.edited([b], partial(_with_rows_of, widen(call.arrays[a])), words, call)
    for at in (at for at in inputs.floating if has(traits[at], Sorted) and call.arrays[at].ndim == 1):
        knots = widen(call.arrays[at])
        # A function may find its cell on an even grid by a division, which rounds either way.
        knots = knots[[-1, 0] if has(traits[at], EvenlySpaced) else [-1, 0, len(knots) // 2]]
        others = [other for other in rows if _are_queries(widen(call.arrays[other]), knots, traits[other])]
        words = f"some of {{}} equal to elements of {call.names[at]}"
        yield inputs.edited(others[:1], partial(_starting_with, knots), words, call)
    # Equal rows would make a square matrix singular.
    if call.arrays[first].ndim > 1 and not is_square(inputs.task.call.arrays[first]):
        yield inputs.edited([first], _with_equal_rows, "two equal rows in {}", call)
    # Most of the input gets no gradient from a maximum or a median.
    gradient = dict(zip(inputs.call.wrt, inputs.base.seen.gradients or ())).get(first)
    selects = gradient is not None and 3 * int(np.count_nonzero(gradient)) <= gradient.size
    if selects and (longer := inputs.with_long_rows(first, LONG_SEGMENT)):
        words = f"only two values in rows of {LONG_SEGMENT} in {{}}"
        yield inputs.edited([first], _of_two_values, words, longer)


def _tied(x: Array) -> Array:
    """To a grid that holds 0 and, for an ordinary example, the usual thresholds 0.5 and 1."""
    step = 2.0 ** np.round(np.log2(size_of(x)) - 1)
    rounded = np.asarray(np.round(x / step) * step)
    if x.ndim and x.dtype.kind == "f":
        # The largest element of a row is the one that a maximum looks at.
        rows = rounded.reshape(-1, x.shape[-1])
        for row in (rows[0], rows[-1]):
            order = np.argsort(row)
            row[order[-2:]] = row[order[-1]]
            row[order[: 2 * (row.size > 3)]] = row[order[0]]
        # The ends of a range, such as a gate of exactly 0 or 1, are not reached.
        if x.min() > 0 or x.max() < 0 or np.abs(x).max() < 1:
            rounded = np.clip(rounded, x.min(), x.max())
    return rounded


def _are_queries(x: Array, knots: Array, traits: Sequence[Trait]) -> bool:
    plain = x.dtype.kind == "f" and x.size > 3 and all(isinstance(trait, Range) for trait in traits)
    return bool(plain and np.mean((knots.min() <= x) & (x <= knots.max())) > 0.6)


def _starting_with(values: Array, x: Array) -> Array:
    x.flat[: len(values)] = values
    return x


def _with_rows_of(other: Array, x: Array) -> Array:
    count = min(len(x), len(other))
    x[:count:2] = other[:count:2]
    return x


def _with_equal_rows(x: Array) -> Array:
    x[..., -1, :] = x[..., 0, :]
    return x


def _of_two_values(x: Array) -> Array:
    return np.where(x.real > np.median(x.real), x.real.max(), x.real.min()).astype(x.dtype)


def _reaches_an_open_end(task: Task, call: Call) -> bool:
    """Whether it has a zero in an input that has one sign and no zeros in the example."""
    return any(
        0 in (range_in(traits).low, range_in(traits).high)
        and not has(traits, Normalised)
        and not widen(after).all()
        and widen(before).all()
        for before, after, traits in zip(task.call.arrays, call.arrays, example_contract(task).traits)
    )


@special_value_variant("zeros", is_outside=_reaches_an_open_end)
@with_options
def zeros(inputs: Inputs) -> Trials:
    """Some elements are exactly zero."""
    for group in inputs.groups():
        yield inputs.edited(group, _with_a_zero, "one zero in {}", inputs.few)
        yield inputs.edited(group, _with_zeros, "several zeros in {}", inputs.few)
    if len(inputs.varied) > 1:
        yield inputs.edited(inputs.varied, _with_zeros, "zeros in the same places of {}", inputs.few)
    for at in inputs.floating:
        if at not in inputs.varied and has(inputs.contract.traits[at], Normalised):
            yield inputs.edited([at], _with_zeros, "several zeros in {}", inputs.few)
    # Targets and weights, where zero stands for "missing".
    plain = [at for at in inputs.frozen if inputs.call.arrays[at].size > 3]
    plain = [at for at in plain if all(isinstance(trait, Range) for trait in inputs.contract.traits[at])]
    yield inputs.edited(plain, _with_zeros, "several zeros in {}", inputs.few)


def _with_a_zero(x: Array) -> Array:
    x.reshape(-1)[min(1, x.size - 1)] = 0
    return x


def _with_zeros(x: Array) -> Array:
    x.reshape(-1)[(pattern((x.size,), 0) > 0.7) | (np.arange(x.size) == 3)] = 0
    return _with_a_zero(x)


@special_value_variant("zero-row", RARE, is_outside=_reaches_an_open_end)
@with_options
def zero_row(inputs: Inputs) -> Trials:
    """A whole row is zero, and then a whole input."""
    for group in inputs.groups():
        yield inputs.edited(group, _with_zero_row, "a row of zeros in {}", inputs.few)
        if len(inputs.varied) > 1 and all(inputs.call.arrays[at].ndim > 1 for at in group):
            # As a fresh weight or state is. Any norm of it has a kink, so no gradient is asked for.
            yield inputs.edited(group, np.zeros_like, "only zeros in {}", inputs.few.with_wrt(()))


def _with_zero_row(x: Array) -> Array:
    x[(0,) if x.ndim > 1 else ...] = 0
    return x


@special_value_variant("saturated", RARE, is_outside=always)
def saturated(inputs: Inputs) -> Trials:
    """One element of an input between 0 and 1, such as an opacity, is exactly 1."""
    traits, arrays = inputs.contract.traits, inputs.call.arrays
    for group in inputs.groups(lambda at: traits[at] == (Range(0, 1),) and arrays[at].size >= 16):
        yield inputs.edited(group, _with_a_one, "one element of {} equal to 1", inputs.few)


def _with_a_one(x: Array) -> Array:
    x.reshape(-1)[x.size // 2 + 1] = 1
    return x
