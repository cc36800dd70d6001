"""What a task's own model does, and whether agreeing with it would prove anything."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import torch_private
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.frontends import memory
from harness.frontends.task_files import loading, values
from harness.frontends.task_files.problem import Problem
from harness.frontends.task_files.solution import Ops, reached
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError
from harness.model.layouts import copy_with_layout

# A float64 result moves by less than this share if only its rounding has changed.
_NOISE = 1e-11


class Habits(NamedTuple):
    ops: set[str]
    # The inputs that the model overwrites, as the solution then may.
    mutates: tuple[int, ...]
    # The positions that its backward gives a gradient.
    wrt: list[int]


def habits(problem: Problem) -> Habits:
    call, backend = problem.call.with_wrt(()), TorchBackend()
    tensors = backend.tensors(call.with_arrays(list(map(copy_with_layout, call.arrays))))
    versions = list(map(torch_private.version_of, tensors))
    fails = f"the Model of {problem.path} fails on its own inputs"
    with loading.blaming(fails, problem.path), torch.no_grad(), memory.Meter(call.device), Ops() as ops:
        outputs = backend.apply(problem.forward, call, tensors)
    if ops.draw and not all(
        map(_alike, outputs, backend.apply(problem.reference, call, backend.tensors(call)))
    ):
        raise UsageError(
            f"the Model of {problem.path} is random, so no output can be compared; --eval turns dropout off"
        )
    # By the count of writes too, as an in-place ReLU leaves the task's own inputs as they were.
    changed = (
        torch_private.version_of(now) != version or to_array(now).tobytes() != before.tobytes()
        for now, version, before in zip(tensors, versions, call.arrays)
    )
    mutates = tuple(at for at, each in enumerate(changed) if each and at not in call.pinned)
    return Habits(ops.names, mutates, _differentiable(problem))


def _alike(first: Any, second: Any) -> bool:
    """Noise from the order of a sum does not count."""
    return _same(widen(to_array(first)) * 1.0, widen(to_array(second)) * 1.0, 1e-3)


def _differentiable(problem: Problem) -> list[int]:
    def attempt(wrt: Sequence[int]) -> list[int]:
        with memory.Meter(problem.call.device):
            return reached(TorchBackend(), problem.reference, problem.call.with_wrt(wrt))

    with suppress(RuntimeError):
        return attempt(problem.call.wrt)
    # Some input, such as a loss's weights, has no derivative.
    found: list[int] = []
    for at in problem.call.wrt:
        with suppress(RuntimeError):
            found += attempt([at])
    return found


def require_meaning(problem: Problem, task: Task) -> None:
    def exact(call: Call) -> list[Array]:
        outputs = task.oracle.evaluate(call.with_wrt(()), list(map(widen, call.arrays))).outputs
        return [to_array(each) * 1.0 for each in outputs]

    call, first = task.call, exact(task.call)
    is_zero, is_constant = True, True
    for other in itertools.chain([call], (each.call for each in values.samples(problem, call))):
        outputs = first if other is call else exact(other)
        is_zero = is_zero and all(map(_is_zero, outputs, values.outputs_on_host(problem, other)))
        is_constant = is_constant and all(map(_same, outputs, first))
        if not (is_zero or is_constant):
            return
    why = "is zero" if is_zero else "does not depend on its inputs"
    raise UsageError(f"the task proves nothing: the output of the Model of {problem.path} {why}")


def _is_zero(exact: Array, rounded: Array) -> bool:
    """What is left of terms that cancel is far smaller in float64 than in the task's own dtype."""
    return bool(np.abs(exact).max(initial=0) <= 1e-6 * np.abs(rounded - exact).max(initial=0))


def _same(first: Array, second: Array, share: float = _NOISE) -> bool:
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, share * size, equal_nan=True)
