"""Checking and replaying a torch function or module."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import engine
from harness.backends.liveness import why_dead
from harness.backends.torch_arrays import dtype_name
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.replaying import replay_task
from harness.frontends import fatal, memory
from harness.frontends.advice import FORWARD_ONLY, advice, is_forward_only
from harness.frontends.arguments import gather, in_dtype, working_dtype
from harness.frontends.assuming import assumption
from harness.frontends.functions import name_of
from harness.frontends.holdings import left_as_found
from harness.frontends.interruptions import undisturbed
from harness.frontends.merging import accounted_for, merged
from harness.frontends.randomness import random_state_kept
from harness.frontends.remainders import in_distribution, uses_draws_otherwise, with_unmatched_parameters
from harness.frontends.request import Request
from harness.frontends.sharing import doubts
from harness.frontends.tasks import Plan, Random, UsersFunction, plan_for, task_for
from harness.helpers.saving import PathLike
from harness.judge.watching import DeviceLost, watched
from harness.model.call import Call
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError, listed
from harness.model.finding import Sample
from harness.model.result import Outcome, Result
from harness.model.settings import Settings


def check(request: Request) -> Result:
    return _guarded(partial(_check, request), request.fn, request.reference)


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    return _guarded(partial(_replay, path, fn, reference), fn, reference)


def _guarded(work: Callable[[], Result], *functions: Any) -> Result:
    """However the work ends, the caller's functions and torch's global state are as they were."""
    with left_as_found(*functions), UsersFunction().session("cpu"):
        return undisturbed(work)


def _check(request: Request) -> Result:
    fn, reference = request.fn, request.reference
    example = gather(fn, request.inputs, request.kwargs, request.mutates, reference)
    memory.require_room(memory.wide_bytes(example.tensors), example.device)
    places = _usable([example.device] if request.devices is None else request.devices)
    own = example.call(name_of(fn))
    calls = [own] if request.dtypes is None else [_cast(own, each) for each in request.dtypes]
    if not (calls and places):
        raise UsageError("dtypes and devices must not be empty; leave them out to use the example's own")
    results, budget = [], request.settings.budget
    deadline = math.inf if budget is None else time.monotonic() + budget
    with random_state_kept(places), memory.reserved_for(example.tensors):
        for call in (replace(each, device=place) for place in places for each in calls):
            results.append(_judge(request, call, example.wrt_is_default, deadline))
            if results[-1].status == "failed":
                break
    result = merged(results)
    if example.opaque and "gradient" in request.settings.checks:
        result.warnings.append(
            f"no gradient to {listed(list(example.opaque))} was compared, as its class holds several "
            "tensors: pass those, and wrap them inside the function"
        )
    return result


def _replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)
    # A failure from a GPU is replayed on the CPU where there is none.
    device = "cpu" if UsersFunction().device_problem(saved.device) else saved.device
    call = replace(saved.call, device=device)
    with random_state_kept([device]):
        try:
            with engine.session(UsersFunction(), device):
                example = saved.sample or Sample("output", call)
                task = watched(UsersFunction(), example, task_for, fn, call, reference, saved.settings)
        except DeviceLost as lost:
            return fatal.of_lost_device(lost, saved.settings, None)
        except Random as which:
            return _of_random(call, saved.settings, str(which))
        result = replay_task(task, saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    has_reference = reference is not None
    return merged([accounted_for(result, replace(saved.settings, checks=()), has_reference, False)])


def _usable(devices: Sequence[str]) -> Sequence[str]:
    for device in devices:
        if device != "cpu" and (problem := UsersFunction().device_problem(device)):
            raise UsageError(f"device {device} cannot be used: {problem}")
    return devices


def _cast(call: Call, wanted: torch.dtype | str) -> Call:
    dtype = dtype_named(dtype_name(wanted) if isinstance(wanted, torch.dtype) else str(wanted))
    if not (dtype.inexact and working_dtype(call).inexact) and dtype is not working_dtype(call):
        raise UsageError(
            f"dtypes casts between floating dtypes, not from {working_dtype(call).name} to {dtype.name}"
        )
    return in_dtype(call, dtype)


def _judge(request: Request, call: Call, wrt_is_default: bool, deadline: float) -> Result:
    settings, assume = request.settings, assumption(request.assume, call)

    def attempt(draws_apart: bool) -> tuple[Plan, Result]:
        with engine.session(UsersFunction(), call.device):
            asked = request.fn, call, request.reference, settings, wrt_is_default, draws_apart
            plan = watched(UsersFunction(), Sample("output", call), plan_for, *asked)
        plan = replace(plan, task=replace(plan.task, assume=assume, deadline=deadline))
        result = engine.run(plan.task)
        result.notes += plan.notes
        result.warnings += plan.warnings
        if result.status != "failed" and plan.drawing_otherwise:
            result = in_distribution(plan, result)
        return plan, result

    try:
        plan, result = attempt(draws_apart=False)
        if uses_draws_otherwise(plan, result) and (second := attempt(draws_apart=True))[1].status == "passed":
            plan, result = second
    except DeviceLost as lost:
        return fatal.of_lost_device(lost, settings, request.error_dir)
    except Random as which:
        return _of_random(call, settings, str(which))
    if result.status != "failed" and plan.unmatched:
        plan, result = with_unmatched_parameters(plan, result)
    if result.status != "failed":
        # A parameter that an optimizer updates requires grad, but not of the step.
        marked = not (wrt_is_default or set(call.wrt) <= set(plan.task.call.mutates))
        return _qualified(plan, result, settings, marked)
    if result.finding:
        if not why_dead(plan.task.backend, call.device):
            with engine.session(plan.task.backend, call.device):
                result.message = "\n  ".join([result.message, *advice(plan, result.finding)])
        explain(plan.task, result, request.error_dir)
    return result


def _qualified(plan: Plan, result: Result, asked: Settings, gradients_marked: bool) -> Result:
    """A result that did not fail, with all that it leaves unproven."""
    has_reference = bool(plan.reference or plan.drawing_otherwise or plan.task.oracle.independent)
    if result.status != "passed":
        with engine.session(plan.task.backend, result.device):
            advised = has_reference and is_forward_only(plan)
        return replace(result, message=f"{result.message}; {FORWARD_ONLY}") if advised else result
    result.warnings += doubts(plan.shared, plan.task, result)
    if has_reference and "output" in result.checks and not plan.task.oracle.independent:
        result.checks["output"].message = ""
    return accounted_for(result, asked, has_reference, gradients_marked)


def _of_random(call: Call, settings: Settings, which: str) -> Result:
    why = (
        f"{which} is random whatever the seed, so two runs cannot be compared. Draw from torch's generator, "
        "or pass the seed, the mask or the noise in as an input"
    )
    dtype = working_dtype(call).name
    checks = {name: Outcome("skipped", f"{which} is random") for name in settings.checks}
    return Result(
        f"{call.op}-{dtype}-{call.device}",
        call.op,
        "",
        dtype,
        "torch",
        call.device,
        "inconclusive",
        checks,
        why,
    )
