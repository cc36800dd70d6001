"""`second-order`: the derivatives of the gradient, in the inputs and in the cotangent."""

from dataclasses import replace

from harness.backends.protocol import NoGraph
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.directional import Claim, Directional, run_in_float64_too
from harness.judge.observing import output_name
from harness.model.errors import Refusal, one_line, users_code
from harness.model.result import Outcome
from harness.variants.grouping import groups_of, names_of
from harness.variants.judging import reduced

_KIND = "second derivative"


def run(example: Comparison) -> Outcome:
    return run_in_float64_too(example, reduced, judge)


def _failure_of_one_input(comparison: Comparison) -> Outcome | None:
    """A double backward that raises for all the inputs together may be silently wrong for one of them."""
    call = comparison.call
    for group in groups_of(call.wrt) if len(call.wrt) > 1 else ():
        sample = replace(comparison.sample, detail=f"with all but {names_of(call, group)} frozen")
        alone = Comparison(comparison.task, replace(sample, call=call.with_wrt(group)))
        if not (alone.broken or alone.backward_problem()) and (outcome := judge(alone)).status == "failed":
            return outcome
    return None


def judge(comparison: Comparison, order: int = 2) -> Outcome:
    """Above order 2, the function is itself a derivative."""
    task, call, directional = comparison.task, comparison.call, comparison.once(Directional)
    cotangents = comparison.seen.cotangents or ()
    own = call.with_arrays([array.copy() for array in call.arrays])
    weights = [None if cotangent is None else cotangent.copy() for cotangent in cotangents]
    tangents = [tangent.copy() for tangent in directional.tangents]
    try:
        with users_code():
            to_inputs, to_cotangents = task.backend.second_order(task.fn, own, weights, tangents)
    except Refusal as refusal:
        if not isinstance(error := refusal.error, NoGraph):
            wrong = (
                None if order > 2 or task.backend.is_unsupported(error) else _failure_of_one_input(comparison)
            )
            return wrong or Outcome("unsupported", one_line(error))
        if not (task.settings.named or task.treatment.is_interactive):
            return Outcome("unsupported", str(error))
        # Whoever asks for second derivatives would be given zeros, with no error.
        to_inputs, to_cotangents = [None] * len(call.wrt), [None] * len(cotangents)
    # The Hessian is symmetric, so both are the changes of the gradients and the outputs along the tangent.
    name = _KIND if order == 2 else f"derivative of order {order}"
    claims = {
        index: Claim(_KIND, position, f"the {name} in {call.names[position]}", actual)
        for index, (position, actual) in enumerate(zip(call.wrt, to_inputs), len(cotangents))
    }
    for index, actual in enumerate(to_cotangents):
        if cotangents[index] is not None and order == 2:
            output = output_name(index, len(cotangents))
            subject = f"the derivative of the gradient in the cotangent of {output}"
            claims[index] = Claim(_KIND, len(call.arrays) + index, subject, actual)
    return directional.judge("second-order", claims)
