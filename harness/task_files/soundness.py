"""What a task's own model does, and whether agreeing with it would prove anything."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import torch_private
from harness.adapters import memory
from harness.adapters.torch.flat_function import numbers_in
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.judge.elements import same_bits
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError
from harness.model.layouts import copy_with_layout
from harness.task_files import loading, values
from harness.task_files.backward import reached
from harness.task_files.outputs import Label, labelled
from harness.task_files.problem import STATE, Problem
from harness.task_files.solution import Ops

# A float64 result moves by less than this share if only its rounding has changed.
_NOISE = 1e-11


class Habits(NamedTuple):
    ops: set[str]
    labels: list[Label]
    # By position, what the forward leaves in each input, parameter and buffer that it writes to.
    written: dict[int, Array]

    def state(self, call: Call) -> list[int]:
        """The parameters and buffers among them."""
        return [at for at in self.written if at in call.pinned]


def habits(problem: Problem, call: Call, evaluating: bool = False) -> Habits:
    call, backend = call.with_wrt(()), TorchBackend()
    tensors = backend.tensors(call.with_arrays(list(map(copy_with_layout, call.arrays))))
    versions = list(map(torch_private.version_of, tensors))
    inputs, keywords = call.bind(tensors)
    fails = f"the Model of {problem.path} fails on its own inputs"
    with loading.blaming(fails, problem.path), torch.no_grad(), memory.Meter(call.device), Ops() as ops:
        result = problem.forward(inputs, keywords[STATE], evaluating)
    after = [*tensors[: len(tensors) - len(call.pinned)], *keywords[STATE].values()]
    # By the count of writes too, as an in-place ReLU leaves the task's own inputs as they were.
    written = {
        at: to_array(now).copy()
        for at, (now, given) in enumerate(zip(after, tensors))
        if torch_private.version_of(given) != versions[at] or not same_bits(to_array(now), call.arrays[at])
    }
    problem.writable |= {call.names[at] for at in written if at in call.pinned}
    with loading.blaming(fails, problem.path), torch.no_grad():
        again = backend.apply(problem.reference(evaluating=evaluating), call, backend.tensors(call))
    if not all(map(_alike, numbers_in(result), numbers_in(again))):
        why = "is random" if ops.draw else "gives another output each time"
        advice = "--eval turns dropout off" if ops.draw else "keep its state in buffers"
        raise UsageError(f"the Model of {problem.path} {why}, so no output can be compared; {advice}")
    return Habits(ops.names, [label for label, _ in labelled(result)], written)


def _alike(first: Any, second: Any) -> bool:
    """Noise from the order of a sum does not count."""
    return _same(widen(to_array(first)) * 1.0, widen(to_array(second)) * 1.0, 1e-3)


class Gradients(NamedTuple):
    # The positions for which the model may be asked for a gradient, and those that then get one.
    allowed: list[int]
    reached: list[int]


def gradients(problem: Problem) -> Gradients:
    def attempt(wrt: Sequence[int]) -> list[int]:
        with memory.Meter(problem.call.device):
            return reached(TorchBackend(), problem.reference(), problem.call.with_wrt(wrt))

    with suppress(RuntimeError):
        return Gradients(list(problem.call.wrt), attempt(problem.call.wrt))
    # Some input, such as a loss's weights, has no derivative.
    found = Gradients([], [])
    for at in problem.call.wrt:
        with suppress(RuntimeError):
            found.reached.extend(attempt([at]))
            found.allowed.append(at)
    return found


def require_meaning(problem: Problem, task: Task, states: Sequence[Call]) -> None:
    """With the parameters of any one of `states`. The task's outputs must not include its buffers."""

    def exact(call: Call) -> list[Array]:
        outputs = task.oracle.evaluate(call.with_wrt(()), list(map(widen, call.arrays))).outputs
        return [to_array(each) * 1.0 for each in outputs]

    for call in states:
        first, is_zero, is_constant = exact(call), True, True
        samples = values.samples(problem, replace(task, call=call))
        for other in itertools.chain([call], (sample.call for sample in samples)):
            outputs = first if other is call else exact(other)
            rounded = values.outputs_on_host(problem.reference(call.mutates), other)
            is_zero = is_zero and all(map(_is_zero, outputs, rounded))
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
