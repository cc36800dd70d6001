"""Checking and replaying a torch function or module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from harness import engine
from harness.adapters import fatal, memory
from harness.adapters.accounting import accounted_for, require_known_gradients
from harness.adapters.loop import in_each, replay_saved, usable
from harness.adapters.randomness import random_state_kept
from harness.adapters.request import Request
from harness.adapters.tasks import assumption
from harness.adapters.torch import sampling
from harness.adapters.torch.advice import FORWARD_ONLY, advice
from harness.adapters.torch.arguments import Example, gather
from harness.adapters.torch.attempt import Attempt
from harness.adapters.torch.backend import UsersFunction, ask_predicate
from harness.adapters.torch.caches import left_as_found
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.flat_function import name_of
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import Plan, plan_for, task_for
from harness.adapters.torch.probe import Probe
from harness.adapters.torch.shared_kernels import owe_shared
from harness.adapters.torch.waived import backwards_waived, suspects
from harness.backends.liveness import why_dead
from harness.backends.torch_arrays import dtype_name
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.waivers import Waivers
from harness.helpers.saving import PathLike
from harness.judge.crash_context import DeviceLost, watched
from harness.judge.observing import gradient_name
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError, listed, one_line
from harness.model.finding import Sample
from harness.model.result import Outcome, Result
from harness.model.settings import BACKWARD_OF, Settings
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
    example = gather(request.fn, request.inputs, request.kwargs, request.mutates, request.reference)
    memory.require_room(memory.wide_bytes(example.tensors), example.device)
    wanted = [example.device] if request.devices is None else request.devices
    devices = [usable(UsersFunction(), device) for device in wanted]
    names = (dtype_name(x) if isinstance(x, torch.dtype) else str(x) for x in request.dtypes or ())
    dtypes = request.dtypes and list(map(dtype_named, names))
    waived = backwards_waived(request.fn, request.reference, request.settings.waived_backwards)
    with random_state_kept(devices), waived:
        call = example.call(name_of(request.fn))
        return in_each(request, call, dtypes, devices, partial(_judge, request, example))


def _judge(request: Request, example: Example, call: Call, deadline: float) -> Result:
    """The verdict in one dtype on one device."""
    assume = assumption(request.assume, call, partial(ask_predicate, call.device))
    settings = request.settings
    attempt = Attempt(request.fn, call, request.reference, settings, assume, deadline, example.wrt_is_default)
    try:
        plan, result = _run_with_retries(attempt)
    except DeviceLost as lost:
        return fatal.of_lost_device(lost, settings, request.error_dir)
    except Random as unseeded:
        return sampling.of_unseeded(unseeded.pair)
    if result.status != "failed" and plan.unmatched:
        plan, result = _with_unmatched_parameters(plan, result)
    if result.status != "failed":
        return _qualified(plan, result, settings, example)
    require_known_gradients(plan.task, example.opaque)
    if result.finding:
        if not why_dead(plan.task.backend, call.device):
            with engine.session(plan.task.backend, call.device):
                result.remark(*advice(plan, result.finding))
        waivers = Waivers(partial(_task_with, attempt), partial(suspects, plan.task))
        explain(plan.task, result, request.error_dir, waivers=waivers)
    return result


@contextmanager
def _task_with(attempt: Attempt, names: list[str]) -> Iterator[Task]:
    with backwards_waived(attempt.fn, attempt.reference, Settings(skip=frozenset(names)).waived_backwards):
        settings = replace(attempt.settings, skip=attempt.settings.skip.union(names))
        yield plan_for(replace(attempt, settings=settings)).task


def _run_with_retries(attempt: Attempt) -> tuple[Plan, Result]:
    """A failure may only mean that the two sides hold other constants, or use random numbers otherwise."""
    plan, result = _run(attempt)
    if result.status == "failed" and plan.reference and plan.reference.own_constants:
        # The constants may be all that differs. If not, the failure that is left says more.
        second = _run(replace(attempt, share_constants=True))
        if "output" not in second[1].failed_checks or "output" in result.failed_checks:
            plan, result = second
    if sampling.uses_draws_otherwise(plan, result):
        second = _run(replace(attempt, draws_apart=True))
        if second[1].status == "passed":
            return second
    return plan, result


def _run(attempt: Attempt) -> tuple[Plan, Result]:
    plan = watched(UsersFunction(), Sample("output", attempt.call), plan_for, attempt)
    task = replace(plan.task, in_training=partial(_in_training, attempt))
    plan = replace(plan, task=task)
    result = engine.run(task if attempt.writing else replace(task, on_variant=plan.late_writes))
    if plan.late_writes.calls:
        return _run(replace(attempt, writing=plan.late_writes.calls))
    result.notes += plan.notes
    if plan.drawing_otherwise:
        result = sampling.in_distribution(plan, result)
    return plan, sampling.on_the_next_call(plan, result)


def _in_training(attempt: Attempt, call: Call) -> Outcome:
    """A reference that has no mode says nothing about training."""
    reference = attempt.reference if Captures(attempt.reference).modules else None
    checks = tuple(name for name in ("output", "gradient") if name in attempt.settings.checks)
    settings = replace(attempt.settings, checks=checks or ("output", "gradient"))
    attempt = replace(attempt, call=call, reference=reference, settings=settings, training=True)
    try:
        result = _run_with_retries(attempt)[1]
    except Random as unseeded:
        result = sampling.of_unseeded(unseeded.pair)
    except UsageError as error:
        return Outcome("skipped", one_line(error))
    if failed := result.failed_checks:
        return result.checks[failed[0]]
    return Outcome("passed") if result.status == "passed" else Outcome("skipped", result.message)


def _with_unmatched_parameters(plan: Plan, result: Result) -> tuple[Plan, Result]:
    """Gradients to parameters that the reference has in another form, such as two weights packed in one.

    They are checked as without a reference. If that fails, its plan and result are given instead.
    """
    task, call = plan.task, plan.task.call.with_wrt(plan.unmatched)
    lacking = f"the reference has no tensor for {listed([call.names[at] for at in call.wrt])}"
    if "gradcheck" not in task.settings.skip:
        settings = replace(task.settings, checks=("gradient",), named=False)
        alone = plan_for(Attempt(task.fn.fn, call, None, settings, task.assume, task.deadline))
        own = engine.run(alone.task)
        if own.status == "failed":
            own.remark(lacking)
            return alone, own
        if own.status == "passed" and not alone.task.ledger.open:
            result.notes.append(f"{lacking}, so finite differences confirmed the gradient to that")
            return plan, result
    for at in call.wrt:
        task.ledger.owe(gradient_name(call, at), "give a reference that has it", lacking, task.settings)
    return plan, result


def _qualified(plan: Plan, result: Result, asked: Settings, example: Example) -> Result:
    """A result that did not fail, with all that it leaves unproven."""
    task = plan.task
    has_reference = bool(plan.reference or plan.drawing_otherwise or task.oracle.independent)
    if result.status == "passed":
        owe_shared(plan.shared, task, result)
    elif has_reference:
        with engine.session(task.backend, result.device):
            if Probe(task.fn, task.call, watched=False).is_forward_only:
                result.message += f"; {FORWARD_ONLY}"
    for name in example.opaque if "gradient" in asked.checks else ():
        remedy, reason = "pass those, and wrap them inside the function", "its class holds several tensors"
        task.ledger.owe(f"the gradient to {name}", remedy, reason, asked, ("opaque", name))
    for name in asked.waived_backwards:
        task.ledger.owe(f"the {BACKWARD_OF}{name}", "", "it is waived", asked)
    # A parameter that an optimizer updates, or an average reads, requires grad, but not of the step.
    wanted = [at for at in example.wrt if not asked.waives(gradient_name(task.call, at))]
    marked = not (example.wrt_is_default or plan.is_step or set(wanted) <= set(task.call.mutates))
    result = accounted_for(result, task, asked, has_reference, marked)
    if result.status == "passed" and plan.reference and plan.reference.is_reweighted:
        said = "the reference has other weights, so its weights were taken from the function"
        result.message = "; ".join(filter(None, [result.message, said]))
    return result


def _replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)

    def make_task(call: Call) -> Task:
        example = saved.sample or Sample("output", call)
        task = watched(UsersFunction(), example, task_for, fn, call, reference, saved.settings)
        return replace(task, in_training=partial(_in_training, Attempt(fn, call, reference, saved.settings)))

    try:
        with backwards_waived(fn, reference, saved.settings.waived_backwards):
            return replay_saved(saved, UsersFunction(), reference is not None, make_task)
    except DeviceLost as lost:
        return fatal.of_lost_device(lost, saved.settings, None)
    except Random as unseeded:
        with random_state_kept([unseeded.pair.call.device]):
            return sampling.of_unseeded(unseeded.pair)
