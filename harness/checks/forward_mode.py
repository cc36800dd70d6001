"""`forward-mode`: the Jacobian-vector product, where the implementation offers one."""

from contextlib import suppress
from dataclasses import replace

from harness.judge import verdicts
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.directional import Claim, Directional, run_in_float64_too
from harness.judge.observing import output_name
from harness.model.errors import Refusal, one_line, users_code
from harness.model.result import Outcome
from harness.variants.judging import reduced

_MOST_ALONE = 3


def run(example: Comparison) -> Outcome:
    outcome = run_in_float64_too(example, reduced, _judge)
    if outcome.status != "passed" or not example.task.treatment.looks_inside:
        return outcome
    # A hand-written rule has a branch for each input that comes with no tangent.
    base = example.once(reduced)
    for at in base.call.wrt[-_MOST_ALONE:] if len(base.call.wrt) > 1 and base.task.has_own_backward else ():
        with suppress(Refusal):
            alone = Comparison(base.task, replace(base.sample, call=base.call.with_wrt([at])))
            if (found := run_in_float64_too(alone, reduced, _judge)).status == "failed":
                return found
    return outcome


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
