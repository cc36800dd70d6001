"""Other values for a task's parameters and buffers, as training would leave them.

A weight of ones, a bias of zeros or fresh running statistics can be left out without changing any output.
"""

import math
from collections.abc import Sequence

import numpy as np

from harness.model.dtypes import DTYPES, Array, dtype_of, round_to, widen
from harness.task_files.problem import Problem, with_values
from harness.variants.traits import is_constant

# Elements that differ by less than this may hide in the bound of a sum with ordinary ones.
_FAINT = 1e-3


def trained_values(problem: Problem) -> tuple[dict[int, Array], list[int]]:
    """By position. Also the positions whose other values leave the model with no finite output."""
    wanted = [at for at in _untelling(problem) if not problem.options.waives(problem.call.names[at])]

    def extended(values: dict[int, Array], positions: Sequence[int]) -> dict[int, Array]:
        for bold in (True, False):
            more = values | {at: _other_values(problem, at, bold) for at in positions}
            if problem.has_value(with_values(problem.call, more), problem.updated):
                return more
        return values

    # All at once. Failing that, one at a time.
    values = extended({}, wanted) if wanted else {}
    for at in wanted:
        if at not in values:
            values = extended(values, [at])
    return values, [at for at in wanted if at not in values]


def _untelling(problem: Problem) -> list[int]:
    """Those whose initial values would not show that a solution ignores them, or takes one for another."""
    call, random, stored = problem.call, problem.drawn_at_random(), problem.model.state_dict().keys()

    def is_untelling(at: int) -> bool:
        array = call.arrays[at]
        if not array.size or not (dtype_of(array).inexact or at in problem.updated):
            return False
        if at in random:
            spread = widen(array).std() if array.size > 1 else abs(widen(array)).item()
            return dtype_of(array).inexact and spread < _FAINT
        # A mask or a table is part of the formula, and a kernel may well compute it for itself.
        neutral = is_constant(array) and array.flat[0] in (0, 1) and call.names[at] in stored
        return at in problem.trainable or at in problem.updated or neutral

    return list(filter(is_untelling, call.pinned))


def _other_values(problem: Problem, at: int, bold: bool) -> Array:
    """Elements shrink, and zeros rise. If `bold`, those of a parameter go either way."""
    array, generator = problem.call.arrays[at], np.random.default_rng(at)
    values, dtype = widen(array), dtype_of(array)
    if not dtype.inexact:
        # Only the model knows which integers are valid, so they get what one step leaves.
        return problem.effects.written[at]
    step = generator.uniform(0.125, 0.5, array.shape)
    sign = generator.choice([-1, 1], array.shape) if bold and at in problem.trainable else 1.0
    # So that the product with a matrix keeps its size.
    fan_in = math.prod([length for length in array.shape if length > 1][1:])
    lift = np.where(values == 0, sign, np.sign(values)) * (0.125 + step) / math.sqrt(fan_in)
    other = np.where(abs(values) < _FAINT, values + lift, values * (1 - sign * step))
    # A constructor makes float32 tensors, even for a model that is then cast to float64.
    single = DTYPES["complex64" if dtype.complex else "float32"]
    return round_to(widen(round_to(other, single)), dtype)
