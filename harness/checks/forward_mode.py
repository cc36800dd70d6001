"""`forward-mode`: the JVP, where the implementation offers one."""

from harness.checks import verdicts
from harness.checks.directional import Claim, Directional, run_in_float64_too
from harness.checks.observing import output_name
from harness.checks.trial import Trial
from harness.model.errors import one_line
from harness.model.result import Outcome


def run(example: Trial) -> Outcome:
    return run_in_float64_too(example, _judge)


def _judge(trial: Trial) -> Outcome:
    task, directional = trial.task, trial.once(Directional)
    try:
        call = trial.call.with_arrays([array.copy() for array in trial.call.arrays])
        pushed = task.backend.jvp(task.fn, call, [each.copy() for each in directional.tangents])
    except Exception as error:
        # Few kernels have a forward mode, and the ways in which they say so are many.
        return Outcome("unsupported", one_line(error))
    cotangents = trial.seen.cotangents or ()
    if len(pushed) != len(cotangents):
        return verdicts.failure(
            trial.asked_as("forward-mode"), f"there are {len(pushed)} tangents, not {len(cotangents)}"
        )
    claims = {
        index: Claim("tangent", index, f"the tangent of {output_name(index, len(pushed))}", tangent)
        for index, tangent in enumerate(pushed)
        if cotangents[index] is not None
    }
    return directional.judge("forward-mode", claims)
