"""One call on one backend, to one Result."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import ModuleType

import numpy as np

from harness.backends.loading import implementation
from harness.backends.protocol import Backend
from harness.checks.task import Task
from harness.checks.trial import ReferenceRefuses, Trial
from harness.model.call import Call
from harness.model.case import CaseSet, Invalid
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError
from harness.model.finding import Probe
from harness.model.op import Op
from harness.model.result import Outcome, Result
from harness.model.settings import CHECKS, Settings
from harness.oracles.catalogue import OpOracle

# The checks of the example itself. They set the verdict; the others can only fail it.
_OF_THE_EXAMPLE = ("output", "gradient")
_SECOND_OPINIONS = ("gradcheck", "torch-gradcheck")


def case_task(
    case_set: CaseSet,
    name: str,
    dtype: str,
    backend: Backend,
    device: str = "cpu",
    settings: Settings | None = None,
) -> Task:
    settings, case = settings or Settings(), case_set.cases[name]
    call = case_set.build(name, dtype, settings.seed, device)
    invalid, derivative = isinstance(case, Invalid), case.not_derivative_reason is None
    return op_task(
        case_set.op, call, backend, settings, case=name, dtype=dtype, invalid=invalid, derivative=derivative
    )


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
) -> Task:
    if op.name in backend.precision or op.name in backend.slack:
        settings = replace(
            settings, precision=backend.precision.get(op.name), slack=backend.slack.get(op.name, 1.0)
        )
    name = f"{op.name}-{case}-{dtype}-{backend.name}-{call.device}"
    oracle = OpOracle(op, dtype_named(dtype))
    return Task(
        name,
        case,
        dtype,
        call,
        backend,
        implementation(backend, op.name),
        oracle,
        settings,
        invalid,
        derivative,
    )


@cache
def check_named(name: str) -> ModuleType:
    return importlib.import_module(f"harness.checks.{name.replace('-', '_')}")


def run(task: Task) -> Result:
    """Raises UsageError if the reference is at fault."""
    call, settings = task.call, task.settings
    result = Result(task.id, call.op, task.case, task.dtype, task.backend.name, call.device, "unsupported")
    if task.dtype not in task.backend.dtypes:
        result.message = f"{task.backend.name} has no {task.dtype}"
        return result
    if settings.precision:
        result.notes.append(f"the kernel is declared to compute in {settings.precision}")
    if settings.slack != 1:
        result.notes.append(f"the bound is multiplied by a declared slack of {settings.slack:g}")
    with session(task.backend, call.device):
        try:
            result.checks = (
                {"errors": _recheck(task, Probe("errors", call))} if task.invalid else _outcomes(task)
            )
        except ReferenceRefuses as refusal:
            raise UsageError(
                f"{task.id}: the reference fails on the example: {refusal}"
            ) from refusal.__cause__
    return concluded(result)


def recheck(task: Task, probe: Probe) -> Outcome:
    """One check's question again, perhaps on other inputs. It is skipped if the reference refuses them."""
    with session(task.backend, probe.call.device):
        try:
            return _recheck(task, probe)
        except ReferenceRefuses as refusal:
            return Outcome("skipped", f"the reference refuses these inputs: {refusal}")


def _recheck(task: Task, probe: Probe) -> Outcome:
    check = check_named(probe.check)
    if hasattr(check, "recheck"):
        return check.recheck(task, probe)  # type: ignore[no-any-return]
    return check.run(Trial(replace(task, settings=replace(task.settings, named=True)), probe))  # type: ignore[no-any-return]


@contextmanager
def session(backend: Backend, device: str) -> Iterator[None]:
    # Made-up inputs draw warnings that say nothing about the caller's own.
    with backend.session(device), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def _outcomes(task: Task) -> dict[str, Outcome]:
    trial = Trial(task, Probe("output", task.call))
    outcomes: dict[str, Outcome] = {}
    for name in CHECKS:
        if name == "errors" or name not in task.settings.checks:
            continue
        already_wrong = any(outcomes[each].status == "failed" for each in _OF_THE_EXAMPLE if each in outcomes)
        if trial.broken:
            outcomes[name] = (
                Outcome("skipped", "the forward gave nothing to judge") if outcomes else trial.broken
            )
        elif already_wrong and name not in (*_OF_THE_EXAMPLE, *_SECOND_OPINIONS):
            outcomes[name] = Outcome("skipped", "the example itself is wrong")
        else:
            outcomes[name] = check_named(name).run(trial)
    return outcomes


def concluded(result: Result) -> Result:
    """`result`, with the status and message that its checks add up to."""
    checks = result.checks
    if failed := [name for name, outcome in checks.items() if outcome.status == "failed"]:
        first = checks[failed[0]]
        result.status, result.message = "failed", f"{result.id}: {first.message}"
        for name in failed[1:]:
            if checks[name] is not first:
                result.message += f"\n  {name} fails too: {checks[name].message.splitlines()[0]}"
        return result
    deciding = [
        checks[name] for name in _OF_THE_EXAMPLE if name in checks and checks[name].status != "skipped"
    ]
    # With neither of those, the best of the checks that were asked for decides.
    order = (
        ("unsupported", "inconclusive", "passed")
        if deciding
        else ("passed", "inconclusive", "unsupported", "skipped")
    )
    verdict = min(
        deciding or checks.values(),
        key=lambda each: order.index(each.status),
        default=Outcome("skipped", "no check applies"),
    )
    result.status = verdict.status
    result.message = "" if verdict.status == "passed" else verdict.message
    return result
