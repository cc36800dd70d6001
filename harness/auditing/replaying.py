"""Replaying a failure that an audit saved."""

from dataclasses import replace
from typing import Any

import torch

from harness.adapters.loop import merged
from harness.adapters.randomness import random_state_kept
from harness.auditing import clean_process
from harness.auditing.blocks import OpCall
from harness.auditing.custom_kernel import CustomKernel
from harness.auditing.custom_verdicts import custom_task
from harness.auditing.op_verdicts import tasks
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import Schema, schema_of
from harness.backends.torch_arrays import to_array
from harness.failures import store
from harness.failures.record import SavedFailure
from harness.failures.replaying import NotReplayable, replay_task
from harness.helpers.saving import PathLike
from harness.model.errors import UsageError
from harness.model.result import Result


def replay(path: PathLike, fn: Any, reference: Any) -> Result:
    """For an ATen op, `fn` is the op or any kernel for it, and the reference may be left to the audit."""
    saved = store.load(path)
    # A failure from a GPU is replayed on the CPU where there is none.
    device = "cpu" if Rerun("cpu").device_problem(saved.device) else saved.device
    with random_state_kept([device]):
        if _is_op(saved) and reference is None:
            result = _of_op(saved, fn, device)
        else:
            fn = fn.apply if isinstance(fn, type) and issubclass(fn, torch.autograd.Function) else fn
            kernel = CustomKernel.described(saved.case, fn, device)
            task = custom_task(kernel, replace(saved.call, device=device), reference, saved.settings)
            result = replay_task(replace(task, id=saved.id, case=saved.case), saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    return merged([result])


def replay_op(saved: SavedFailure, device: str | None) -> Result:
    """For `harness replay`, with the kernel that this process has for the op."""
    if not _is_op(saved):
        raise NotReplayable(f'only Python has {saved.op}: harness.replay("FILE", fn, reference=...)')
    device = device or saved.device
    if problem := Rerun("cpu").device_problem(device):
        raise NotReplayable(f"device {device} cannot be used, as {problem}: name another with --device")
    result = _of_op(saved, _schema(saved).op, device)
    if result.status == "passed" and device == "cpu" and not clean_process.has_overrides():
        result.message = f"{result.id}: with stock PyTorch's kernel, since none is overridden in this process"
        # To pass there is not to be fixed, so the file must not be pruned.
        result.backend = "torch"
    return result


def _is_op(saved: SavedFailure) -> bool:
    return saved.case.startswith("aten.")


def _schema(saved: SavedFailure) -> Schema:
    try:
        _, packet, overload = saved.case.split(".")
        return schema_of(getattr(getattr(torch.ops.aten, packet), overload))
    except (AttributeError, ValueError):
        raise UsageError(f"torch {torch.__version__} has no op {saved.case}") from None


def _of_op(saved: SavedFailure, fn: Any, device: str) -> Result:
    schema, backend = _schema(saved), Rerun(device, saved.call.elsewhere)
    saved = replace(saved, call=replace(saved.call, device="cpu"))
    call = saved.call
    scratch = call.with_arrays([array.copy() for array in call.arrays])
    args, kwargs = call.bind(backend.tensors(backend.placed(scratch)))
    results = schema.run(fn, *args, **kwargs)
    positions = schema.compared(schema.given(args, kwargs), results)
    given, outputs = schema.given(*call.bind(call.arrays)), [to_array(results[at]) for at in positions]
    result = None
    for _, task in tasks(OpCall(schema, given, positions, outputs, backend), backend, fn, saved.settings):
        if (result := replay_task(replace(task, id=saved.id, dtype=saved.dtype), saved)).status != "skipped":
            break
    if result is None:
        raise UsageError(f"there is no reference for {saved.op}")
    return replace(result, device=device)
