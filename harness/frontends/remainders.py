"""What a reference cannot be asked element by element, and is judged in another way."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from harness import engine
from harness.frontends.functions import Adapted, own_tensors
from harness.frontends.randomness import Seeds
from harness.frontends.survey import Survey, share_apart, values_of
from harness.frontends.tasks import Plan, plan_for
from harness.judge import distributions
from harness.model.dtypes import Array, dtype_of
from harness.model.errors import listed, one_line
from harness.model.result import Outcome, Result
from harness.model.settings import PRECISIONS

_OTHER_DRAWS = "the reference draws other random numbers than the function"
_REMEDY = "Draw them in the same way, or pass the mask or the noise in as an input"
# Both sides run in the example's dtypes, so their means may differ by this share, or by this many roundoffs.
_LEAST_SHARE, _ROUNDOFFS = 0.02, 16


def uses_draws_otherwise(plan: Plan, result: Result) -> bool:
    """Whether an output that failed is as far from the reference's as that is from its own on another seed.

    One side may keep an element if `u > p`, and the other if `u < 1 - p`.
    """
    task, output = plan.task, result.checks.get("output")
    if not (task.fn.seeds and plan.reference and output and output.finding and output.finding.mismatches):
        return False
    seeds = Seeds(task.settings.seed + 1, task.call.device, task.fn.seeds.generators)
    with engine.session(task.backend, task.call.device):
        ours, theirs, other = (
            Survey(fn, task.call, watched=False).values
            for fn in (task.fn, plan.reference, plan.reference.but(seeds=seeds))
        )
    return 0 < share_apart(theirs, other) <= 2 * share_apart(theirs, ours)


def in_distribution(plan: Plan, result: Result) -> Result:
    """`result`, which had no reference, once the outputs of many seeds are compared with the reference's."""
    task, settings = plan.task, plan.task.settings
    call = task.call.with_wrt(())

    def runs(fn: Adapted) -> Iterator[list[Array]]:
        for seed in count(settings.seed):
            seeds = Seeds(seed, call.device, task.fn.seeds.generators)
            yield values_of(call.apply(fn.but(seeds=seeds), own_tensors(call)))

    roundoffs = [dtype_of(each).roundoff for each in call.arrays if each.itemsize > 1]
    roundoff = max([PRECISIONS.get(settings.precision or "", 0.0), *roundoffs])
    tolerance = settings.slack * max(_LEAST_SHARE, _ROUNDOFFS * roundoff)
    seeds = distributions.runs_for(sum(each.size for each in call.arrays))
    why = "one of them ignores the seed"
    with engine.session(task.backend, call.device):
        try:
            found, both_vary = distributions.difference(
                runs(task.fn), runs(plan.drawing_otherwise), seeds, tolerance
            )
        except Exception as error:
            found, both_vary, why = None, False, f"they could not be sampled ({one_line(error)})"
    if found:
        outcome = Outcome("failed", f"over {seeds} seeds, {found}\n  {_OTHER_DRAWS}")
        return engine.concluded(replace(result, checks=result.checks | {"output": outcome}))
    if not both_vary:
        message = f"{_OTHER_DRAWS} and {why}, so the outputs were not compared. {_REMEDY}"
        return replace(result, status="inconclusive", message=message)
    warning = (
        f"{_OTHER_DRAWS}, so only the outputs' mean and spread over {seeds} seeds were compared. {_REMEDY}"
    )
    return replace(result, warnings=[*result.warnings, warning])


def with_unmatched_parameters(plan: Plan, result: Result) -> tuple[Plan, Result]:
    """Gradients to parameters that the reference has in another form, such as two weights packed in one.

    They are checked as without a reference. If that fails, its plan and result are given instead.
    """
    task = plan.task
    lacking = f"the reference has no tensor for {listed([task.call.names[at] for at in plan.unmatched])}"
    status = "skipped"
    if "gradcheck" not in task.settings.skip:
        settings = replace(task.settings, checks=("gradient",), named=False)
        with engine.session(task.backend, task.call.device):
            alone = plan_for(task.fn.fn, task.call.with_wrt(plan.unmatched), None, settings)
        alone = replace(alone, task=replace(alone.task, assume=task.assume, deadline=task.deadline))
        own = engine.run(alone.task)
        if (status := own.status) == "failed":
            return alone, replace(own, message=f"{own.message}\n  {lacking}")
    if status == "passed":
        result.notes.append(f"{lacking}, so finite differences confirmed the gradient to that")
    else:
        result.warnings.append(f"{lacking}, so no gradient to that was compared")
    return plan, result
