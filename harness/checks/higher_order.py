"""`higher-order`: second derivatives in the other modes, and those of any higher order.

Each is `forward-mode` or `second-order`, applied to a derivative of the function.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from harness.checks import second_order
from harness.judge.comparison import Comparison
from harness.judge.finite_differences.confirmation import finest_dtype
from harness.judge.finite_differences.directional import Claim, Directional, run_in_float64_too
from harness.judge.observing import Observation, output_name
from harness.judge.task import Context, Task
from harness.judge.verdicts import failed
from harness.model.call import Derivative
from harness.model.dtypes import Array
from harness.model.errors import Refusal, one_line, users_code
from harness.model.finding import Sample
from harness.model.obligations import Ledger
from harness.model.result import Outcome
from harness.model.settings import HIGHEST_ORDER
from harness.oracles.implementation import ImplementationOracle
from harness.variants.variant import LeftOut, Trial, Trials, Variant, by_name

Judge = Callable[[Comparison], Outcome]


def _derivative(comparison: Comparison, forward: bool) -> Task:
    """The task whose outputs are the tangents of this one's outputs, or its gradients."""
    task = comparison.task
    weights = comparison.once(Directional).tangents if forward else comparison.seen.cotangents or ()
    with users_code():
        rule = task.backend.derivative(weights, forward)
    fn, finest = Derivative(task.fn, rule, forward), finest_dtype(comparison)
    oracle = task.oracle.derivative(fn) or ImplementationOracle(task.backend, fn, finest, finest.roundoff)
    # Another seed gives the next derivative another direction, and the outputs no longer have their names.
    skip = frozenset(name for name in task.settings.skip if not name.startswith("output"))
    settings = replace(task.settings, seed=task.settings.seed + 1, skip=skip)
    return replace(task, fn=fn, oracle=oracle, settings=settings, ledger=Ledger(), context=Context())


def _forward_over(forward: bool, base: Comparison) -> Outcome:
    task = _derivative(base, forward)
    inner = Comparison(replace(task, settings=replace(task.settings, checks=("output",))), base.sample)
    if inner.broken:
        return inner.broken
    pushed = _pushed(inner).outputs
    claims = {
        at: _claim(base, at, pushed[at], forward)
        for at in range(len(pushed))
        if not forward or (base.seen.cotangents or ())[at] is not None
    }
    return inner.once(Directional).judge("higher-order", claims)


def _reverse_over_forward(base: Comparison) -> Outcome:
    """The Hessian is symmetric, so this too is the change of the gradients along the tangent."""
    seen = _pushed(base).pull(base.seen.cotangents or ())
    if seen.error:
        raise Refusal(seen.error)
    first = len(seen.outputs)
    claims = {first + at: _claim(base, at, actual, False) for at, actual in enumerate(seen.gradients or ())}
    return base.once(Directional).judge("higher-order", claims)


def _pushed(comparison: Comparison) -> Observation:
    if (seen := Observation(_derivative(comparison, True), comparison.call)).error:
        raise Refusal(seen.error)
    return seen


def _claim(base: Comparison, index: int, actual: Array | None, of_output: bool) -> Claim:
    if of_output:
        subject = f"the second tangent of {output_name(index, len(base.seen.outputs))}"
        return Claim("tangent", index, subject, actual)
    at = base.call.wrt[index]
    return Claim("second derivative", at, f"the second derivative in {base.call.names[at]}", actual)


def _of_order(order: int, comparison: Comparison) -> Outcome:
    for _ in range(order - 2):
        comparison = Comparison(_derivative(comparison, False), replace(comparison.sample, cotangents=None))
        if problem := comparison.broken or comparison.backward_problem():
            return problem
    return second_order.judge(comparison, order)


def _verdict(judge: Judge, task: Task, sample: Sample) -> Outcome:
    def or_refused(comparison: Comparison) -> Outcome:
        try:
            return judge(comparison)
        except Refusal as refusal:
            return Outcome("unsupported", one_line(refusal))

    # A derivative has other outputs than the function, so its cotangents are drawn and never kept.
    sample = replace(sample, cotangents=None)
    outcome = run_in_float64_too(Comparison(task, sample), lambda comparison: comparison, or_refused)
    return failed(replace(outcome.finding, sample=sample)) if outcome.finding else outcome


def _variant(name: str, order: int, judge: Judge) -> Variant:
    def trials(base: Comparison) -> Trials:
        if order > base.task.settings.order:
            return []
        if (second := base.once(second_order.run)).status != "passed":
            return [LeftOut(name, f"second-order is {second.status}")]
        return [Trial(base.call, f"in {name.replace('-', ' ')} mode" if order == 2 else "")]

    mode = name.replace("-", " ") if order == 2 else "reverse"
    doc = f"Derivatives of order {order} in {mode} mode, if the function has that mode."
    return Variant(name, trials, judge=partial(_verdict, judge), doc=doc)


VARIANTS = by_name(
    _variant("forward-over-reverse", 2, partial(_forward_over, False)),
    _variant("reverse-over-forward", 2, _reverse_over_forward),
    _variant("forward-over-forward", 2, partial(_forward_over, True)),
    *(_variant(f"order-{order}", order, partial(_of_order, order)) for order in range(3, HIGHEST_ORDER + 1)),
)
