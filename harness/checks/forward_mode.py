"""`forward-mode`: the JVP, where the implementation offers one."""

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.directional import Claim, Directional, run_in_float64_too
from harness.judge.observing import output_name
from harness.model.errors import Refusal, one_line, users_code
from harness.model.result import Outcome
from harness.variants.judging import reduced


def run(example: Comparison) -> Outcome:
    return run_in_float64_too(example, reduced, _judge)


def _judge(comparison: Comparison) -> Outcome:
    task, directional = comparison.task, comparison.once(Directional)
    call = comparison.call.with_arrays([array.copy() for array in comparison.call.arrays])
    tangents = [tangent.copy() for tangent in directional.tangents]
    try:
        with users_code():
            pushed = task.backend.jvp(task.fn, call, tangents)
    except Refusal as error:
        # Few kernels have a forward mode, and the ways in which they say so are many.
        return Outcome("unsupported", one_line(error))
    cotangents = comparison.seen.cotangents or ()
    if len(pushed) != len(cotangents):
        headline = f"there are {len(pushed)} tangents, not {len(cotangents)}"
        return verdicts.failure(comparison.asked_as("forward-mode"), headline)
    claims = {
        index: Claim("tangent", index, f"the tangent of {output_name(index, len(pushed))}", tangent)
        for index, tangent in enumerate(pushed)
        if cotangents[index] is not None
    }
    return directional.judge("forward-mode", claims)
