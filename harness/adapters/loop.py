"""The loop over dtypes and devices, and the replay of a saved failure, for a function of any framework."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from harness.adapters.accounting import accounted_for
from harness.adapters.randomness import random_state_kept
from harness.adapters.request import Request
from harness.backends.protocol import Backend
from harness.backends.torch import TorchBackend
from harness.failures.record import SavedFailure
from harness.failures.replaying import replay_task
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, DType, counterpart, dtype_of, round_to, widen
from harness.model.errors import UsageError
from harness.model.layouts import is_plain, storage_of, view_into
from harness.model.obligations import Ledger
from harness.model.result import Outcome, Result

_WORST_FIRST = ("failed", "inconclusive", "passed", "unsupported", "skipped")


def in_each(
    request: Request,
    example: Call,
    dtypes: Sequence[DType] | None,
    devices: Sequence[str],
    judge: Callable[[Call, float], Result],
) -> Result:
    """`judge(call, deadline)` in each dtype on each device, up to the first failure."""
    calls = [example] if dtypes is None else [_cast(example, dtype) for dtype in dtypes]
    if not (calls and devices):
        raise UsageError("dtypes and devices must not be empty; leave them out to use the example's own")
    results, budget = [], request.settings.budget
    deadline = math.inf if budget is None else time.monotonic() + budget
    for device, call in product(devices, calls):
        results.append(judge(replace(call, device=device), deadline))
        if results[-1].status == "failed":
            break
    return merged(results)


def usable(backend: Backend, device: str) -> str:
    if device != "cpu" and (problem := backend.device_problem(device)):
        raise UsageError(f"device {device} cannot be used: {problem}")
    return device


def replay_saved(
    saved: SavedFailure, backend: Backend, has_reference: bool, make_task: Callable[[Call], Task]
) -> Result:
    """Only the saved check is rerun, and no other is owed. Where its GPU is missing, the CPU is used."""
    device = "cpu" if backend.device_problem(saved.device) else saved.device
    with random_state_kept([device] if isinstance(backend, TorchBackend) else []):
        task = make_task(replace(saved.call, device=device))
        result = replay_task(task, saved)
    if device != saved.device:
        result.notes.append(f"it failed on {saved.device}, which this machine does not have")
    if result.status != "failed":
        task = replace(task, ledger=Ledger(), settings=replace(task.settings, checks=(), skip=frozenset()))
        result = accounted_for(result, task, task.settings, has_reference, False)
    return merged([result])


def _cast(call: Call, dtype: DType) -> Call:
    """The tensors of the working precision cast, in their layouts. Those kept in another stay so."""
    working = call.working_dtype
    if dtype is working:
        return call
    if not (dtype.inexact and working.inexact):
        raise UsageError(f"dtypes casts between floating dtypes, not from {working.name} to {dtype.name}")

    def cast(array: Array) -> Array:
        own = dtype_of(array)
        if own.roundoff != working.roundoff and (own.roundoff >= dtype.roundoff or not own.inexact):
            return array
        wanted = counterpart(dtype, complex=own.complex or dtype.complex)
        if is_plain(array):
            return round_to(widen(array), wanted)
        storage, strides, offset = storage_of(array)
        return view_into(round_to(widen(storage), wanted), array.shape, strides, offset)

    with np.errstate(all="ignore"):
        return replace(call, arrays=[cast(array) for array in call.arrays])


def merged(results: Sequence[Result]) -> Result:
    """Its status is "failed", "inconclusive" or "passed". A refused dtype gets a warning."""
    worst = min(results, key=_rank)
    status = worst.status if worst.status in ("failed", "passed") else "inconclusive"
    if len(results) == 1 or status == "failed":
        return replace(worst, status=status)
    warnings = [warning for result in results for warning in result.warnings]
    outcomes: dict[str, dict[str, Outcome]] = {name: {} for result in results for name in result.checks}
    for label, result in {f"{result.dtype} on {result.device}": result for result in results}.items():
        if result.status != "passed" and result is not worst:
            remedy = "leave it out of dtypes or devices"
            warnings.append(f"{label} is {result.status}: {result.message}; {remedy}")
        for name, outcome in result.checks.items():
            outcomes[name][label] = outcome
    dtype = ",".join(dict.fromkeys(result.dtype for result in results))
    device = ",".join(dict.fromkeys(result.device for result in results))
    total = replace(worst, id=f"{worst.op}-{dtype}-{device}", dtype=dtype, device=device, status=status)
    total.checks = {name: _merged_outcome(by_label) for name, by_label in outcomes.items()}
    total.notes = list(dict.fromkeys(note for result in results for note in result.notes))
    total.warnings = list(dict.fromkeys(warnings))
    return total


def _rank(verdict: Result | Outcome) -> int:
    return _WORST_FIRST.index(verdict.status)


def _merged_outcome(outcomes: dict[str, Outcome]) -> Outcome:
    worst = min(outcomes.values(), key=_rank)
    total = Outcome(worst.status, worst.message)
    for figure in ("margin", "sensitivity", "blind_share"):
        values = [getattr(outcome, figure) for outcome in outcomes.values()]
        setattr(total, figure, max((value for value in values if value is not None), default=None))
    for label, outcome in outcomes.items():
        total.include(outcome, f", in {label}")
        if outcome.status != worst.status and outcome.status in ("unsupported", "skipped"):
            (total.refused if outcome.status == "unsupported" else total.not_checked)[label] = outcome.message
    return total
