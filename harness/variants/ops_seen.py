"""What the ops of either side say about it. A side that is not torch's shows none."""

import math
import re
from typing import Any

from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.finding import Sample
from harness.oracles.op_log import OpLog, TensorInfo, is_inexact
from harness.variants import torch_contexts
from harness.variants.arguments import parameter_of, plain_arguments, with_arguments

_EXTREMES = re.compile("(a|adaptive_|cum)?(max|min)|clamp|relu|hardtanh")
_COMPARING = ("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max")
_SELECTING = ("topk", "sort", "argmax", "argmin", "kthvalue")
_SIGNED, _KEEPING_SIGNS = ("abs", "sign", "sgn", "atan2", "remainder"), ("_to_copy", "clone", "mul", "div")


def of_the_reference(task: Task, call: Call) -> set[str]:
    """In its forward, without views and casts."""
    log = task.oracle.log_of(call) if task.oracle.independent else OpLog()
    return {entry.name for entry in log.entries if not entry.is_view} - {"_to_copy", "clone"}


def of_the_function(task: Task, sample: Sample) -> set[str]:
    """With those of the backward, if the sample has cotangents."""
    log = OpLog()
    if torch_contexts.can_look_inside(task):
        observe(torch_contexts.inside(task, log, forward=True), sample)
    return log.names


def only_takes_extremes(task: Task, call: Call) -> bool:
    names = of_the_reference(task, call)
    return bool(names) and all(map(_EXTREMES.match, names))


def selects(task: Task, call: Call) -> bool:
    return not of_the_reference(task, call).isdisjoint(_SELECTING)


def of_the_example(task: Task) -> set[str]:
    """For `Task.once`."""
    return of_the_reference(task, task.call)


def may_exponentiate(task: Task) -> bool:
    """Positions ignore a shift just as logits do, but nothing takes their exponential."""
    names = task.once(of_the_example)
    return not names or any(re.search("exp|softmax|attention", name) for name in names)


def expecting_both_signs(task: Task) -> set[int]:
    """The inputs whose signs the reference tells apart. A clamp or a test for 0 may only guard a domain."""
    run = task.oracle.run_natively(task.call, log := OpLog())
    origins = {tensor.memory: at for at, tensor in enumerate(run.inputs if run else ())}
    # The floor of a coordinate is an index, which need not be meant to wrap.
    indexes = log.names & {"index", "gather", "index_select"} and "remainder" not in log.names
    telling = _SIGNED if indexes else (*_SIGNED, "floor")
    found: set[int] = set()
    for entry in (entry for entry in log.entries if not entry.is_view):
        operands = entry.operands if entry.name == "atan2" else entry.operands[:1]
        sources = [origins[operand.memory] for operand in operands if operand.memory in origins]
        found.update(sources if entry.name in telling else ())
        for result in entry.results:
            origins.pop(result.memory, None)
            if sources and len(entry.operands) == 1 and entry.name in _KEEPING_SIGNS:
                origins[result.memory] = sources[0]
    return found


def _forward(task: Task) -> tuple[list[TensorInfo], OpLog]:
    """The function's inputs on the example, and the ops of its forward."""
    inputs: list[TensorInfo] = []
    log = OpLog()

    def way(fn: torch_contexts.Function, _: Call, tensors: torch_contexts.Tensors) -> list[Any]:
        inputs.extend(map(TensorInfo.of, tensors))
        with log:
            return fn(tensors)

    if torch_contexts.can_look_inside(task):
        Observation(torch_contexts.calling(task, way), task.call.with_wrt(()))
    return inputs, log


def sorted_by_the_function(task: Task) -> set[int]:
    """The inputs that it sorts, and so does not take to be in order."""
    inputs, log = task.once(_forward)
    memories = {entry.operands[0].memory for entry in log.entries if entry.name in ("sort", "_unique2")}
    return {at for at, tensor in enumerate(inputs) if tensor.memory in memories}


def guarded_below_zero(task: Task) -> set[int]:
    """The floating inputs from which the function makes indices that it tests for being negative."""
    inputs, log = task.once(_forward)
    origins = {tensor.memory: {at} for at, tensor in enumerate(inputs) if is_inexact(tensor)}
    found: set[int] = set()
    for entry in (entry for entry in log.entries if not entry.is_view):
        sources = {at for operand in entry.operands for at in origins.get(operand.memory, ())}
        if entry.name in ("ge", "lt") and entry.args[1] == 0 and not is_inexact(entry.operands[0]):
            found |= sources if len(sources) == 1 else set()
        # What a comparison or a search gives is no coordinate.
        is_arithmetic = entry.name in (*_KEEPING_SIGNS, "add", "sub", "floor", "trunc", "stack")
        origins |= {result.memory: sources if is_arithmetic else set() for result in entry.results}
    return found


def expects_non_finite(task: Task) -> bool:
    """Whether the reference looks for infinity or NaN, as a step that is skipped on overflow does."""
    log = task.oracle.log_of(task.call) if task.oracle.independent else OpLog()
    tests = (entry for entry in log.entries if entry.name == "ne" and entry.args[1] == math.inf)
    return any(tests) or not log.names.isdisjoint(["isinf", "isnan", "nansum"])


def thresholds(task: Task, sample: Sample) -> list[float]:
    """The numbers that the function compares with, or clamps to."""
    log = OpLog()
    if torch_contexts.can_look_inside(task):
        observe(torch_contexts.inside(task, log, forward=True), sample)
    comparing = (entry for entry in log.entries if entry.name in _COMPARING and is_inexact(entry.operands[0]))
    numbers = (float(n) for entry in comparing for n in entry.args if type(n) in (int, float))
    return [n for n in dict.fromkeys(numbers) if 1e-6 < abs(n) < 1e4]


def norm_orders(task: Task) -> set[str]:
    """The arguments that the reference takes for the order of a norm."""

    def reaches(path: str, order: float) -> bool:
        log = task.oracle.log_of(with_arguments(task.call, {path: order}))
        return any(entry.name == "linalg_vector_norm" and order in entry.args[1:2] for entry in log.entries)

    numbers = plain_arguments(task.call, [int, float])
    named = {path for path in numbers if parameter_of(task, path) in ("norm_type", "ord")}
    if "linalg_vector_norm" not in task.once(of_the_example):
        return named
    return named | {path for path, n in numbers.items() if reaches(path, n) and reaches(path, n + 1)}
