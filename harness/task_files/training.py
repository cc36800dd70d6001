"""Other values for a task's parameters and buffers, as training would leave them.

A weight of ones, a bias of zeros or fresh running statistics can be left out without changing any output.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array, dtype_of, round_to, widen
from harness.task_files.problem import Problem
from harness.task_files.soundness import Habits
from harness.task_files.values import has_value
from harness.variants.traits import is_constant

# Elements that differ by less than this may hide in the bound of a sum with ordinary ones.
_FAINT = 1e-3


class Trained(NamedTuple):
    # The example, with other values at `varied`.
    call: Call
    varied: list[int]
    # The positions that need other values, and with which the model then has no finite output.
    stuck: list[int]


def trained(problem: Problem, habits: Habits) -> Trained:
    call = problem.call
    wanted = [at for at in _untelling(problem, habits.written) if not problem.options.waives(call.names[at])]
    reference = problem.reference(habits.state(call))

    def changed(call: Call, positions: Collection[int]) -> Call | None:
        for bold in (True, False):
            other = call
            for at in positions:
                values = habits.written[at] if _counts(call, at) else _other_values(call, at, bold)
                other = other.with_array(at, values)
            if has_value(reference, other):
                return other
        return None

    if whole := changed(call, wanted) if wanted else call:
        return Trained(whole, wanted, [])
    stuck = []
    for at in wanted:
        other = changed(call, [at])
        stuck += [] if other else [at]
        call = other or call
    return Trained(call, [at for at in wanted if at not in stuck], stuck)


def _untelling(problem: Problem, written: Collection[int]) -> list[int]:
    """Those whose initial values would not show that a solution ignores them, or takes one for another."""
    call, random, stored = problem.call, problem.drawn_at_random(), problem.model.state_dict().keys()

    def is_untelling(at: int) -> bool:
        array = call.arrays[at]
        if not array.size or not (dtype_of(array).inexact or at in written):
            return False
        if at in random:
            spread = widen(array).std() if array.size > 1 else abs(widen(array)).item()
            return dtype_of(array).inexact and spread < _FAINT
        # A mask or a table is part of the formula, and a kernel may well compute it for itself.
        neutral = is_constant(array) and array.flat[0] in (0, 1) and call.names[at] in stored
        return at in call.wrt or at in written or neutral

    return list(filter(is_untelling, call.pinned))


def _counts(call: Call, at: int) -> bool:
    """Only the model knows which integers are valid, so they get what one step leaves."""
    return not dtype_of(call.arrays[at]).inexact


def _other_values(call: Call, at: int, bold: bool) -> Array:
    """Elements shrink, and zeros rise. If `bold`, those of a parameter go either way."""
    array, generator = call.arrays[at], np.random.default_rng(at)
    values, dtype = widen(array), dtype_of(array)
    step = generator.uniform(0.125, 0.5, array.shape)
    sign = generator.choice([-1, 1], array.shape) if bold and at in call.wrt else np.ones(array.shape)
    # So that the product with a matrix keeps its size.
    fan_in = math.prod([length for length in array.shape if length > 1][1:])
    lift = np.where(values == 0, sign, np.sign(values)) * (0.125 + step) / math.sqrt(fan_in)
    other = np.where(abs(values) < _FAINT, values + lift, values * (1 - sign * step))
    # A constructor makes float32 tensors, even for a model that is then cast to float64.
    single = DTYPES["complex64" if dtype.complex else "float32"]
    return round_to(widen(round_to(other, single)), dtype)
