"""Checking and replaying a torch function or module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import engine
from harness.adapters import fatal, memory
from harness.adapters.accounting import accounted_for
from harness.adapters.loop import in_each, replay_saved, usable
from harness.adapters.randomness import random_state_kept
from harness.adapters.request import Request
from harness.adapters.tasks import assumption
from harness.adapters.torch import sampling
from harness.adapters.torch.advice import FORWARD_ONLY, advice, is_forward_only
from harness.adapters.torch.arguments import Example, gather
from harness.adapters.torch.backend import UsersFunction, ask_predicate
from harness.adapters.torch.caches import left_as_found
from harness.adapters.torch.fallback_checks import uses_draws_otherwise, with_unmatched_parameters
from harness.adapters.torch.flat_function import name_of
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import Plan, plan_for, task_for
from harness.adapters.torch.shared_kernels import owe_shared
from harness.backends.liveness import why_dead
from harness.backends.torch_arrays import dtype_name
from harness.failures import store
from harness.failures.explain import explain
from harness.helpers.saving import PathLike
from harness.judge.crash_context import DeviceLost, watched
from harness.judge.observing import gradient_name
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_named
from harness.model.finding import Sample
from harness.model.result import Result
from harness.model.settings import Settings
from harness.process.interruptions import signal_safe


def check(request: Request) -> Result:
    return _guarded(partial(_check, request), request.fn, request.reference)


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    return _guarded(partial(_replay, path, fn, reference), fn, reference)


def _guarded(work: Callable[[], Result], *functions: Any) -> Result:
    """However the work ends, the caller's functions and torch's global state are as they were."""
    with left_as_found(*functions), UsersFunction().session("cpu"):
        return signal_safe(work)


def _check(request: Request) -> Result:
    fn, reference = request.fn, request.reference
    example = gather(fn, request.inputs, request.kwargs, request.mutates, reference)
    memory.require_room(memory.wide_bytes(example.tensors), example.device)
    places = [
        usable(UsersFunction(), device)
        for device in ([example.device] if request.devices is None else request.devices)
    ]
    dtypes = request.dtypes and [
        dtype_named(dtype_name(each) if isinstance(each, torch.dtype) else str(each))
        for each in request.dtypes
    ]
    with random_state_kept(places):
        return in_each(request, example.call(name_of(fn)), dtypes, places, partial(_judge, request, example))


def _replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)

    def make_task(call: Call) -> Task:
        with engine.session(UsersFunction(), call.device):
            example = saved.sample or Sample("output", call)
            return watched(UsersFunction(), example, task_for, fn, call, reference, saved.settings)

    try:
        return replay_saved(saved, UsersFunction(), reference is not None, make_task)
    except DeviceLost as lost:
        return fatal.of_lost_device(lost, saved.settings, None)
    except Random as unseeded:
        with random_state_kept([unseeded.pair.call.device]):
            return sampling.of_unseeded(unseeded.pair)


def _judge(request: Request, example: Example, call: Call, deadline: float) -> Result:
    settings, assume = request.settings, assumption(request.assume, call, partial(ask_predicate, call.device))

    def attempt(
        draws_apart: bool = False, share_constants: bool = False, writing: Sequence[Call] = ()
    ) -> tuple[Plan, Result]:
        asked = request.fn, call, request.reference, settings, example.wrt_is_default
        with engine.session(UsersFunction(), call.device):
            plan = watched(
                UsersFunction(),
                Sample("output", call),
                plan_for,
                *asked,
                draws_apart,
                share_constants,
                writing,
            )
        plan = replace(plan, task=replace(plan.task, assume=assume, deadline=deadline))
        result = engine.run(plan.task if writing else replace(plan.task, on_variant=plan.late_writes))
        if plan.late_writes.calls:
            return attempt(draws_apart, share_constants, plan.late_writes.calls)
        result.notes += plan.notes
        if plan.drawing_otherwise:
            result = sampling.in_distribution(plan, result)
        return plan, sampling.on_the_next_call(plan, result)

    try:
        plan, result = attempt()
        if result.status == "failed" and plan.reference and plan.reference.own_constants:
            # The constants may be all that differs. If not, the failure that is left says more.
            second = attempt(share_constants=True)
            if "output" not in second[1].failed_checks or "output" in result.failed_checks:
                plan, result = second
        if uses_draws_otherwise(plan, result) and (second := attempt(draws_apart=True))[1].status == "passed":
            plan, result = second
    except DeviceLost as lost:
        return fatal.of_lost_device(lost, settings, request.error_dir)
    except Random as unseeded:
        return sampling.of_unseeded(unseeded.pair)
    if result.status != "failed" and plan.unmatched:
        plan, result = with_unmatched_parameters(plan, result)
    if result.status != "failed":
        return _qualified(plan, result, settings, example)
    if result.finding:
        if not why_dead(plan.task.backend, call.device):
            with engine.session(plan.task.backend, call.device):
                result.remark(*advice(plan, result.finding))
        explain(plan.task, result, request.error_dir)
    return result


def _qualified(plan: Plan, result: Result, asked: Settings, example: Example) -> Result:
    """A result that did not fail, with all that it leaves unproven."""
    task = plan.task
    has_reference = bool(plan.reference or plan.drawing_otherwise or task.oracle.independent)
    if result.status == "passed":
        owe_shared(plan.shared, task, result)
    elif has_reference:
        with engine.session(task.backend, result.device):
            result.message += f"; {FORWARD_ONLY}" * is_forward_only(plan)
    for name in example.opaque if "gradient" in asked.checks else ():
        remedy = "pass those, and wrap them inside the function"
        task.ledger.owe(
            f"the gradient to {name}", remedy, "its class holds several tensors", asked, ("opaque", name)
        )
    # A parameter that an optimizer updates requires grad, but not of the step.
    wanted = [at for at in example.wrt if not asked.waives(gradient_name(task.call, at))]
    marked = not (example.wrt_is_default or set(wanted) <= set(task.call.mutates))
    return accounted_for(result, task, asked, has_reference, marked)
