"""Random functions that do not draw the reference's numbers, judged over many runs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

from harness import engine
from harness.adapters.randomness import Seeds
from harness.adapters.tasks import new_task
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.pair import Pair
from harness.adapters.torch.plan import Plan, task_for
from harness.adapters.torch.probe import Probe, share_apart
from harness.judge import distributions
from harness.judge.observing import Observation, draw_cotangents, gradient_name, output_name
from harness.judge.task import Task
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal, one_line
from harness.model.result import Outcome, Result
from harness.model.settings import PRECISIONS
from harness.oracles.protocol import Oracle
from harness.variants.arguments import plain_arguments, with_arguments

_OTHER_DRAWS = "the reference draws other random numbers than the function"
_UNSEEDED = "the function is random whatever the seed"
_REMEDY = "draw from torch's generator as the reference does, or pass the mask or the noise in as an input"
_SAME_DRAWS = "every call draws the same numbers until the seed is set again, unlike the reference"
_TOO_NOISY = "the example is too small, or its runs vary too much, for statistics"
# A comparison that would miss an error of this share proves too little.
_LEAST_POWER = 0.25


def uses_draws_otherwise(plan: Plan, result: Result) -> bool:
    """Whether an output that failed is as far from the reference's as that is from its own on another seed.

    One side may keep an element if `u > p`, and the other if `u < 1 - p`.
    """
    task, output = plan.task, result.checks.get("output")
    if not (task.fn.seeds and plan.reference and output and output.finding and output.finding.mismatches):
        return False
    seeds = Seeds(task.settings.seed + 1, task.call.device, task.fn.seeds.generators)
    functions = task.fn, plan.reference, plan.reference.replace(seeds=seeds)
    with engine.session(task.backend, task.call.device):
        candidate, reference, other = (Probe(fn, task.call, watched=False).values for fn in functions)
    return 0 < share_apart(reference, other) <= 2 * share_apart(reference, candidate)


def in_distribution(plan: Plan, result: Result) -> Result:
    """`result`, whose gradient had no reference, once many runs are compared with the reference's."""
    task = plan.task
    if result.status == "failed" or set(task.sampled) & set(task.call.wrt):
        if "output" in result.failed_checks or not _passes_another_gradient(plan):
            return result
        return _judged(task, plan.drawing_otherwise, _OTHER_DRAWS, plan.notes)
    outcomes = _sampled(replace(task, call=task.call.with_wrt(())), plan.drawing_otherwise, _OTHER_DRAWS)
    if outcomes["output"].status == "passed":
        result.notes.append(outcomes["output"].message)
    return engine.concluded(replace(result, checks=result.checks | outcomes))


def _passes_another_gradient(plan: Plan) -> bool:
    """Whether the reference's gradient is not its derivative either, as in stochastic rounding."""
    task, reference = plan.task, plan.drawing_otherwise
    if reference.substitutions or reference.trailing:
        return False
    settings = replace(task.settings, checks=("gradient",), named=False)
    alone = task_for(reference.fn, task.call, None, settings)
    return bool(alone.sampled) or engine.run(alone).status == "failed"


def of_unseeded(pair: Pair) -> Result:
    """No call can be repeated, so each output is taken together with the gradients of its own run."""
    fn = pair.candidate.fn.replace(misnamed=pair.misnamed)
    task = replace(new_task(pair.call, UsersFunction(), fn, Oracle(), pair.settings), settings=pair.settings)
    result = _judged(task, pair.reference.fn if pair.reference else None, _UNSEEDED, pair.notes)
    result.warnings += pair.ledger.shortfalls() if result.status == "passed" else []
    return result


def _judged(task: Task, reference: FlatFunction | None, why: str, notes: list[str]) -> Result:
    """Outputs and gradients, in distribution alone."""
    outcomes = _sampled(task, reference, why)
    checks = {name: outcomes.get(name, Outcome("skipped", why)) for name in task.settings.checks}
    result = engine.concluded(task.result("inconclusive", checks))
    if result.status == "passed":
        result.notes += [*notes, f"{outcomes['output'].message}; no variant was tried"]
    return result


def _sampled(task: Task, reference: FlatFunction | None, why: str) -> dict[str, Outcome]:
    call, settings = task.call, task.settings
    roundoffs = [dtype_of(array).roundoff for array in call.arrays if array.itemsize > 1]
    roundoff = settings.slack * max([PRECISIONS.get(settings.precision or "", 0.0), *roundoffs])
    with engine.session(task.backend, call.device):
        try:
            outputs = Observation(task, call).outputs
            names = [output_name(at, len(outputs)) for at in range(len(outputs))]
            names += [gradient_name(call, at) for at in call.wrt if task.wants_gradients]
            runs = distributions.runs_for(sum(array.size for array in (*call.arrays, *outputs)))
            if redrawn := _redrawn_in_backward(task):
                return {"gradient": Outcome("failed", f"{redrawn}\n  {why}")}
            seeds = _seed_arguments(task, reference) if reference else {}
            pair = [_runs(task, fn, seeds) for fn in (task.fn, reference) if fn]
            found = distributions.compare(pair, runs, names, len(outputs), roundoff, settings.slack)
        except Refusal as error:
            return {"output": Outcome("inconclusive", f"{why}, and sampling failed: {one_line(error)}")}
    checks = ("output", "gradient")[: 1 + (len(names) > len(outputs))]
    if found.difference:
        outcome = Outcome("failed", f"over {runs} runs, {found.difference}\n  {why}")
        return {checks[found.of_a_gradient]: outcome}
    if found.sensitivity > _LEAST_POWER:
        lacks = _TOO_NOISY if reference else "there is no reference"
        return dict.fromkeys(checks, Outcome("inconclusive", f"{why}, and {lacks}; {_REMEDY}"))
    message = f"{why}, so the two were compared in distribution, over {runs} runs"
    return {name: Outcome("passed", message, sensitivity=found.sensitivity) for name in checks}


def _redrawn_in_backward(task: Task) -> str | None:
    """A backward that uses its forward's mask gives the same gradients twice."""
    call, seen = task.call, Observation(task, task.call)
    if seen.error or not (call.wrt and task.wants_gradients):
        return None
    cotangents = draw_cotangents(seen.outputs, None, task.settings.seed)
    first, second = (seen.pull(cotangents).gradients or () for _ in range(2))
    for at, a, b in zip(call.wrt, first, second):
        if a is not None and b is not None and share_apart([widen(a)], [widen(b)]) > 0:
            return (
                f"{gradient_name(call, at)} changes in a second backward from the same forward and cotangent"
            )
    return None


def on_the_next_call(plan: Plan, result: Result) -> Result:
    """Every comparison starts from a seed, so none shows that a second call draws new numbers."""
    task, reference = plan.task, plan.reference or plan.drawing_otherwise
    if result.status == "failed" or not (task.fn.seeds and reference and "output" in result.checks):
        return result
    with engine.session(task.backend, task.call.device):
        if not _never_advances(task, reference):
            return result
    checks = result.checks | {"output": Outcome("failed", _SAME_DRAWS)}
    return engine.concluded(replace(result, checks=checks))


def _never_advances(task: Task, reference: FlatFunction) -> bool:
    forward = replace(task, call=task.call.with_wrt(()), backend=UsersFunction())

    def changes(fn: FlatFunction) -> bool:
        unseeded = replace(forward, fn=fn.replace(seeds=None))
        first = Observation(unseeded, forward.call)
        return not all(Observation(unseeded, forward.call).repeats(first) for _ in range(16))

    if changes(task.fn):
        return False
    first, second = islice(_runs(forward, task.fn, {}), 2)
    return share_apart(first, second) > 0 and changes(reference)


def _seed_arguments(task: Task, reference: FlatFunction) -> dict[str, int]:
    """Integers that change what the function draws, and that the reference ignores."""
    forward = replace(task, call=task.call.with_wrt(()))

    def matters(fn: FlatFunction, change: dict[str, int]) -> bool:
        other = replace(forward, call=with_arguments(forward.call, change))
        return share_apart(next(_runs(forward, fn, {})), next(_runs(other, fn, {}))) > 0

    found = {}
    for path, value in plain_arguments(task.call).items():
        with suppress(Refusal):
            change = {path: value + 1} if type(value) is int else {}
            if change and not matters(reference, change) and matters(task.fn, change):
                found[path] = value
    return found


def _runs(task: Task, fn: FlatFunction, seed_arguments: dict[str, int]) -> Iterator[list[Array]]:
    for run, seed in enumerate(count(task.settings.seed)):
        call = with_arguments(task.call, {path: first + run for path, first in seed_arguments.items()})
        seeded = fn.replace(seeds=Seeds(seed, call.device, task.fn.seeds.generators))
        seen = Observation(replace(task, fn=seeded, backend=UsersFunction()), call)
        if seen.error is None and call.wrt and task.wants_gradients:
            seen.pull(draw_cotangents(seen.outputs, None, task.settings.seed))
        if seen.error is not None:
            raise Refusal(seen.error)
        pairs = zip(call.wrt, seen.gradients or ())
        gradients = [0 * call.arrays[at] if array is None else array for at, array in pairs]
        yield [widen(array) for array in (*seen.outputs, *gradients)]
