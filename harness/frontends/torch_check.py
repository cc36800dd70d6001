"""Checking and replaying a torch function or module."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from harness import engine
from harness.backends.torch_arrays import dtype_name
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.replaying import replay_task
from harness.frontends import memory
from harness.frontends.arguments import gather, in_dtype, working_dtype
from harness.frontends.assuming import assumption
from harness.frontends.functions import name_of
from harness.frontends.merging import merged
from harness.frontends.randomness import random_state_kept
from harness.frontends.request import Request
from harness.frontends.stock_kernels import excusing_stock_kernels
from harness.frontends.tasks import Random, UsersFunction, task_for
from harness.helpers.saving import PathLike
from harness.model.call import Call
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError
from harness.model.result import Outcome, Result
from harness.model.settings import Settings


def check(request: Request) -> Result:
    fn, reference = request.fn, request.reference
    example = gather(fn, request.inputs, request.kwargs, request.mutates, reference)
    memory.require_room(memory.wide_bytes(example.tensors))
    places = _usable([example.device] if request.devices is None else request.devices)
    own = example.call(name_of(fn))
    calls = [own] if request.dtypes is None else [_cast(own, each) for each in request.dtypes]
    if not (calls and places):
        raise UsageError("dtypes and devices must not be empty; leave them out to use the example's own")
    results, budget = [], request.settings.budget
    deadline = math.inf if budget is None else time.monotonic() + budget
    with random_state_kept(places):
        for call in (replace(each, device=place) for place in places for each in calls):
            results.append(_judge(request, call, example.wrt_is_default, deadline))
            if results[-1].status == "failed":
                break
    return merged(results)


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    saved = store.load(path)
    # A failure from a GPU is replayed on the CPU where there is none.
    device = "cpu" if UsersFunction().device_problem(saved.device) else saved.device
    call = replace(saved.call, device=device)
    with random_state_kept([device]):
        try:
            with engine.session(UsersFunction(), device):
                task = task_for(fn, call, reference, saved.settings)
        except Random as which:
            return _of_random(call, saved.settings, str(which))
        result = replay_task(task, saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    return merged([result])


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
    fn, reference, settings, error_dir = request.fn, request.reference, request.settings, request.error_dir
    assume = assumption(request.assume, call)
    try:
        with engine.session(UsersFunction(), call.device):
            task = task_for(fn, call, reference, settings, wrt_is_default)
    except Random as which:
        return _of_random(call, settings, str(which))
    task = replace(task, assume=assume, deadline=deadline)
    result = engine.run(task)
    if result.status == "failed":
        result = excusing_stock_kernels(task, result)
    if result.status == "failed":
        explain(task, result, error_dir)
    return result


def _of_random(call: Call, settings: Settings, which: str) -> Result:
    why = (
        f"{which} is random, so two runs cannot be compared. Pass the mask or the noise in as an input, "
        "seed it inside the function, or put the module in eval mode"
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
