"""`harness.check` and `harness.replay`: the engine for one function and one example."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from harness import engine
from harness.backends.torch_arrays import dtype_name
from harness.example import memory
from harness.example.arguments import gather, in_dtype, working_dtype
from harness.example.functions import name_of
from harness.example.merging import merged
from harness.example.randomness import random_state_kept
from harness.example.stock_kernels import excusing_stock_kernels
from harness.example.tasks import Random, UsersFunction, settings_for, task_for
from harness.failures import store
from harness.failures.explain import explain
from harness.helpers.saving import PathLike
from harness.model.call import Call
from harness.model.dtypes import dtype_named
from harness.model.errors import UsageError, VerificationError, unknown_name
from harness.model.result import Outcome, Result
from harness.model.settings import Settings


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | str | None = None,
    dtypes: Iterable[torch.dtype | str] | None = None,
    devices: Iterable[torch.device | str] | None = None,
    checks: Iterable[str] | None = None,
    skip: Iterable[str] = (),
    order: int = 1,
    mutates: Iterable[int | str] = (),
    precision: str | None = None,
    slack: float = 1.0,
    seed: int = 0,
    error_dir: PathLike | None = None,
) -> Result:
    """Check the outputs and gradients of `fn(*inputs, **kwargs)`, and of variants of that example.

    Raises VerificationError if something is wrong, and warns if nothing could be proven.
    docs/check.md describes each argument.
    """
    __tracebackhide__ = True
    reference = _resolved(fn, reference)
    named = None if checks is None else _listed(checks)
    settings = settings_for(named, _listed(skip), order, seed=seed, precision=precision, slack=slack)
    example = gather(fn, inputs, kwargs or {}, _listed(mutates), reference)
    memory.require_room(memory.wide_bytes(example.tensors))
    places = _usable([example.device] if devices is None else [str(each) for each in _listed(devices)])
    own = example.call(name_of(fn))
    calls = [own] if dtypes is None else [_cast(own, each) for each in _listed(dtypes)]
    if not (calls and places):
        raise UsageError("dtypes and devices must not be empty; leave them out to use the example's own")
    results = []
    with random_state_kept(places):
        for call in (replace(each, device=place) for place in places for each in calls):
            results.append(_judge(fn, call, reference, settings, example.wrt_is_default, error_dir))
            if results[-1].status == "failed":
                break
    return _delivered(merged(results))


def replay(
    path: PathLike, fn: Callable[..., Any], *, reference: Callable[..., Any] | str | None = None
) -> Result:
    """Ask a saved failure's question again. Raises VerificationError while it still fails."""
    __tracebackhide__ = True
    from harness.failures.replaying import replay_task

    reference, saved = _resolved(fn, reference), store.load(path)
    # A failure from a GPU is replayed on the CPU where there is none.
    device = "cpu" if UsersFunction().device_problem(saved.device) else saved.device
    call = replace(saved.call, device=device)
    with random_state_kept([device]):
        try:
            with engine.session(UsersFunction(), device):
                task = task_for(fn, call, reference, saved.settings)
        except Random as which:
            return _delivered(_of_random(call, saved.settings, str(which)))
        result = replay_task(task, saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    return _delivered(merged([result]))


def _resolved(fn: Any, reference: Any) -> Any:
    if not callable(fn):
        raise UsageError(
            f"the first argument must be the function or module to check, not a {type(fn).__name__}"
        )
    if isinstance(reference, str):
        from harness.reference import catalogue_ops

        if reference not in catalogue_ops():
            raise unknown_name("op", reference, catalogue_ops())
        return catalogue_ops()[reference]
    if reference is not None and not callable(reference):
        raise UsageError(
            f"reference must be a function, a module or a catalogue op, not a {type(reference).__name__}"
        )
    return reference


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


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


def _judge(
    fn: Any, call: Call, reference: Any, settings: Settings, wrt_is_default: bool, error_dir: PathLike | None
) -> Result:
    try:
        with engine.session(UsersFunction(), call.device):
            task = task_for(fn, call, reference, settings, wrt_is_default)
    except Random as which:
        return _of_random(call, settings, str(which))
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


def _delivered(result: Result) -> Result:
    __tracebackhide__ = True
    if result.status == "failed":
        raise VerificationError(result.message, result)
    if result.status == "inconclusive":
        warnings.warn(f"{result.id} is inconclusive: {result.message}", stacklevel=3)
    return result
