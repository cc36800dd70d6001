"""Telling the rounding of another algorithm from a wrong formula, by running the kernel in float64."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.judge.bounds import magnitudes, mean
from harness.judge.expectation import Expectation
from harness.judge.observing import Observation
from harness.judge.reference_run import ReferenceRun
from harness.judge.task import Task
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, widen
from harness.model.finding import Sample
from harness.oracles.op_log import OpLog

# Among many made-up inputs some are unlucky, so a variant gets more room, and some in half precision too.
_FOR_A_VARIANT, _BOUNDS_FOR_A_VARIANT = 8.0, 3.0
_CANCELLED = 2.0**-46


def room_for_rounding(
    task: Task,
    sample: Sample,
    expectation: Expectation,
    actual: Mapping[int, Array],
    wrong: Mapping[int, Array],
) -> dict[int, Array] | None:
    """What each wrong tensor's bound grows by, if its errors are slight and vanish in float64."""
    if not (task.treatment.allows_other_algorithm and allowances.OTHER_ALGORITHM and task.oracle.independent):
        return None
    if any(map(expectation.is_exact, wrong)):
        return None
    rooms = {}
    for index, mask in wrong.items():
        value, bound = expectation.values[index], expectation.bound(index)
        room = _slight(sample, magnitudes(value), bound, expectation.natural_size(index))
        errors = np.abs(widen(actual[index]) - value)
        # An element that is wrong though within its bound breaks a tie's total, which is no rounding.
        if (mask & ~((bound < errors) & (errors <= room))).any():
            return None
        rooms[index] = (room - bound).reshape(-1)
    values = _in_float64(task, sample, expectation.reference)
    if values is None:
        return None
    for index, mask in wrong.items():
        errors = np.abs(values[index] - expectation.values[index])
        least = _CANCELLED * expectation.natural_size(index) * (expectation.values[index] == 0)
        if (mask & ~(errors <= expectation.bound(index) / 4 + least)).any():
            return None
    return rooms


def _slight(sample: Sample, sizes: Array, bound: Array, natural_size: float) -> Array:
    """The largest errors that may still be rounding."""
    roundoff = sample.call.roundoff
    share: Any = allowances.OTHER_ALGORITHM.size * roundoff if roundoff <= FLOAT32_ROUNDOFF else 0.0
    if sample.variant:
        # Terms that cancel exactly are not the rounding that such a variant is after.
        share = share * _FOR_A_VARIANT * (sizes == 0 if sample.policy.tests_rounding else 1)
        bound = _BOUNDS_FOR_A_VARIANT * bound
    size = mean(sizes * sizes) ** 0.5
    # A tensor that has cancelled to zero has no size of its own. Its terms had that of the inputs.
    size = natural_size if size <= _CANCELLED * natural_size else size
    return np.maximum(bound, share * (sizes + size))


def _in_float64(task: Task, sample: Sample, reference: ReferenceRun) -> list[Array] | None:
    """None if the kernel cannot be run so, or if it casts to a narrower dtype than its inputs have."""
    with OpLog() as log:
        seen = Observation(task, sample.call)
        if seen.error is None and sample.cotangents and reference.cotangents:
            seen.pull(sample.cotangents)
    if log.roundoff > sample.call.roundoff:
        return None
    # A kernel in another process can only be run by its backend.
    if (wide := getattr(task.backend, "in_float64", None) or task.oracle.but_of(task.fn)) is None:
        return None
    kernel = copy.copy(reference)
    kernel.oracle, kernel.call = wide, sample.call
    return kernel.at(reference.arrays, reference.cotangents)
