"""The gradient to a symmetric matrix, where the two sides extend the function to other matrices differently.

A Cholesky solve reads one triangle, and an LU solve both. Only the symmetric part of their gradients is the
derivative of one and the same function.
"""

from contextlib import suppress

import numpy as np

from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.errors import Refusal

# Far beyond rounding, and far below what the change of a triangle does.
_APART = 1e-3


def on_symmetric_matrices(task: Task, call: Call, at: int, actual: Array, expected: Array) -> Array | None:
    """`actual` with the reference's asymmetric part, if that part is open."""
    mirror = task.structure(task, call, at).mirror
    if not (mirror and task.oracle.independent and _forwards_differ_off_it(task, call.with_wrt(()), at)):
        return None
    error = widen(actual) - expected
    return np.asarray(expected + (error + mirror * np.conj(error.swapaxes(-1, -2))) / 2)


def _forwards_differ_off_it(task: Task, call: Call, at: int) -> bool:
    x = widen(call.arrays[at])
    lopsided = np.where(np.tri(x.shape[-1], dtype=bool), x, x + 0.25 * np.abs(x).max())
    call = call.with_array(at, round_to(lopsided, dtype_of(call.arrays[at])))
    if (seen := Observation(task, call)).error is None:
        with suppress(Refusal):
            expected = task.oracle.evaluate(call, list(map(widen, call.arrays))).outputs
            room = max(_APART, 8 * call.roundoff)
            pairs = [(widen(got) * 1.0, wanted * 1.0) for got, wanted in zip(seen.outputs, expected)]
            return not all(np.linalg.norm(a - b) <= room * np.linalg.norm(b) for a, b in pairs)
    return True
