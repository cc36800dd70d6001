"""The Task for an op of the catalogue on a backend, under what that backend declares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from harness.backends.declarations import Conventions, Limits
from harness.backends.loading import implementation
from harness.backends.protocol import Backend
from harness.engine import conventions, driver, fitting
from harness.judge.task import DEFINED_OP, Task
from harness.model.call import Call
from harness.model.case import CaseSet, Invalid
from harness.model.dtypes import dtype_named, widen
from harness.model.errors import Refusal, UsageError, one_line, users_code
from harness.model.op import Op
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.oracles.catalogue import OpOracle


@dataclass
class Declared:
    """What a backend's declarations do to one item."""

    notes: list[str] = field(default_factory=list)
    # Why it is not run.
    left_out: str | None = None
    # The convention by which it may raise.
    may_refuse: str | None = None


@dataclass(frozen=True, eq=False)
class OpTask(Task):
    declared: Declared = field(default_factory=Declared)


def case_task(
    case_set: CaseSet,
    name: str,
    dtype: str,
    backend: Backend,
    device: str = "cpu",
    settings: Settings | None = None,
) -> OpTask:
    settings, case = settings or Settings(), case_set.cases[name]
    call = case_set.build(name, dtype, settings.seed, device)
    invalid, derivative = isinstance(case, Invalid), case.not_derivative_reason is None
    task = op_task(
        case_set.op, call, backend, settings, case=name, dtype=dtype, invalid=invalid, derivative=derivative
    )
    if invalid or not case.assumption:
        return task
    try:
        satisfied = _satisfies(case.assumption, call)
    except Refusal as error:
        raise UsageError(f"{task.id}: its assumption fails on the case: {one_line(error)}") from error
    if not satisfied:
        raise UsageError(f"{task.id}: the case itself does not satisfy its assumption")
    return replace(task, assume=partial(_satisfies, case.assumption))


def _satisfies(predicate: Callable[..., Any], call: Call) -> bool:
    args, kwargs = call.bind([widen(array) for array in call.arrays])
    with users_code():
        return bool(predicate(*args, **kwargs))


def op_task(
    op: Op,
    call: Call,
    backend: Backend,
    settings: Settings,
    *,
    case: str,
    dtype: str,
    invalid: bool = False,
    derivative: bool = True,
) -> OpTask:
    if op.name in backend.precision or op.name in backend.slack:
        precision, slack = backend.precision.get(op.name), backend.slack.get(op.name, 1.0)
        settings = replace(settings, precision=precision, slack=slack)
    if not (backend.overrides_kernels or settings.named):
        settings = replace(settings, checks=tuple(check for check in settings.checks if check != "forms"))
    declared = Declared()
    with np.errstate(all="ignore"):
        if limits := backend.limits.get(op.name):
            op, call = _under_limits(op, call, limits, invalid, declared)
        if backend.conventions != Backend.conventions and not declared.left_out:
            op, call = _under_conventions(op, call, dtype, backend.conventions, invalid, declared)
    name = f"{op.name}-{case}-{dtype}-{backend.name}-{call.device}"
    fn, oracle = implementation(backend, op.name), OpOracle(op, dtype_named(dtype))
    task = OpTask(name, case, dtype, call, backend, fn, oracle, settings, DEFINED_OP, declared=declared)
    return replace(task, invalid=invalid, derivative=derivative)


def _under_limits(op: Op, call: Call, limits: Limits, invalid: bool, declared: Declared) -> tuple[Op, Call]:
    def violation(call: Call) -> str | None:
        return fitting.violation(limits, fitting.arguments_in(op, call))

    fitting.require_applicable(op, limits)
    if violation(call):
        # Changing an invalid case might mend it, or spoil it in another way.
        fitted = call if invalid else fitting.fitted(op, call, limits)
        if broken := violation(fitted):
            declared.left_out = f"left out, as it cannot be fitted to the declared limit {broken}"
        else:
            call = fitted
            declared.notes.append(f"fitted to the declared limits {limits}")
    return fitting.within(op, limits), call


def _under_conventions(
    op: Op, call: Call, dtype: str, own: Conventions, invalid: bool, declared: Declared
) -> tuple[Op, Call]:
    if call.wrt and not own.has_backward(op.name):
        call = call.with_wrt(())
        declared.notes.append("no gradient was checked, by the declared convention forward_only")
    if invalid:
        if not own.bounds_checks and conventions.is_out_of_bounds(op, call):
            declared.left_out = "left out by the declared convention bounds_checks=False"
        return op, call
    arguments = fitting.arguments_in(op, call)
    if not own.scalar_axis and conventions.has_scalar_axis(arguments):
        declared.may_refuse = "scalar_axis=False"
    if not own.empty_inputs and not all(array.size for array in call.arrays):
        declared.may_refuse = "empty_inputs=False"
    if own.index_dtype != "int64" and (positions := conventions.index_outputs(op, call, dtype)):
        op = conventions.with_index_dtype(op, positions, own.index_dtype)
        declared.notes.append(f"judged by the declared convention index_dtype={own.index_dtype!r}")
    if own.causal == "bottom-right" and op.name in conventions.CAUSAL_OPS:
        op, convention = conventions.aligned_bottom_right(op), "the declared convention causal='bottom-right'"
        if conventions.lacks_keys(arguments):
            declared.left_out = f"left out, as a query sees no key by {convention}"
        elif arguments["is_causal"]:
            declared.notes.append(f"judged by {convention}")
    return op, call


def run(task: Task) -> Result:
    """The driver's verdict, with what the backend's declarations did to it."""
    if not isinstance(task, OpTask):
        return driver.run(task)
    declared, call = task.declared, task.call
    if why := declared.left_out:
        return replace(task.result("skipped"), message=why, notes=[why])
    result = driver.run(task)
    result.notes += declared.notes
    if result.status == "failed" and declared.may_refuse:
        _allow_refusal(result, f"refused, by the declared convention {declared.may_refuse}")
    if result.status == "passed" and not task.invalid and task.backend.overrides_kernels:
        with driver.session(task.backend, call.device):
            judged = call if task.wants_gradients else call.with_wrt(())
            kernels = task.backend.kernel_calls(task.fn, judged, "forms" in task.settings.checks)
        result.notes += [f"ran the overridden kernel {name}" for name in kernels]
    return result


def _allow_refusal(result: Result, why: str) -> None:
    """An exception is no failure here. A wrong value still is."""
    for name, outcome in result.checks.items():
        if outcome.finding and outcome.finding.raised:
            result.checks[name] = Outcome("skipped", f"{why}: {outcome.finding.raised}")
    if driver.concluded(result).status != "failed":
        result.status, result.message = "skipped", why
        result.notes.append(why)
