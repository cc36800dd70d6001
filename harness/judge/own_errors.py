"""A cheap part of the spread: the errors that the reference really makes in the working dtypes.

A noisy run intercepts every op, in float64. This run is a plain one, and it clears most sound tensors.
"""

from dataclasses import replace

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge.expectation import Expectation
from harness.judge.observing import Observation
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, round_to, widen

# An imitated error is about 27 times a real one, and 10 times in a long sum, so this stays below the spread.
_TIMES = 8
# A reference that is so many bounds off may have overflowed or crossed a kink, which is no rounding.
_MOST_BOUNDS = 16


def natively(task: Task, call: Call, cotangents: Arrays | None) -> Observation | None:
    """The reference, run in the working dtypes as if it were the function."""
    reference = getattr(task.oracle, "fn", None)
    if reference is None or not task.oracle.independent:
        return None
    native = Observation(replace(task, fn=reference), call)
    return native.pull(cotangents) if native.error is None and cotangents else native


def own_errors(task: Task, expectation: Expectation) -> dict[int, Array]:
    """Flat, by index, for the tensors that are judged in float32."""
    reference, errors = expectation.reference, {}
    rounded = (at for at in range(len(reference.values)) if not expectation.is_exact(at))
    single = {at for at in rounded if expectation.roundoff(at) == FLOAT32_ROUNDOFF}
    if not single or reference.oracle is not task.oracle or not hasattr(task.oracle, "fn"):
        return {}
    pairs = zip(reference.cotangents or (), reference.dtypes)
    native = natively(task, reference.call, [None if g is None else round_to(g, dtype) for g, dtype in pairs])
    if native is None or len(native.outputs) != reference.output_count:
        return {}
    for at, tensor in enumerate([*native.outputs, *(native.gradients or ())]):
        if at in single and tensor is not None and tensor.shape == reference.values[at].shape:
            error = np.abs(widen(tensor) - reference.values[at])
            if (error <= _MOST_BOUNDS * expectation.bound(at)).all():
                errors[at] = _TIMES * error.reshape(-1)
    return errors
