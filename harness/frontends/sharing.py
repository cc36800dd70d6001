"""Kernels that a function shares with its reference. Agreement says nothing about them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from harness import engine, torch_private
from harness.frontends import tracing
from harness.frontends.survey import Survey
from harness.judge.task import Task
from harness.model.errors import listed
from harness.model.result import Result

_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.+?):\d+", re.MULTILINE)
_KEYS = re.compile(r"(Autograd)?(CPU|CUDA|XPU|MPS)?|Composite\w+")


@dataclass(frozen=True)
class SharedKernels:
    # ATen ops whose kernel is not PyTorch's own.
    replaced: list[str] = field(default_factory=list)
    # `autograd.Function`s and registered ops.
    custom: list[str] = field(default_factory=list)


def shared_kernels(ours: Survey, theirs: Survey | None) -> SharedKernels:
    if theirs is None:
        return SharedKernels()
    kinds = {type(node) for node in tracing.nodes(ours.outputs)}
    common = [node for node in tracing.nodes(theirs.outputs) if type(node) in kinds and node.next_functions]
    custom = {type(node).__name__.removesuffix("Backward") for node in common if tracing.is_custom(node)}
    ops = _ops(theirs) if common else theirs.trace.ops
    if replaced := set(filter(_is_replaced, ops)):
        replaced &= _ops(Survey(ours.fn, ours.call))
    return SharedKernels(sorted(op.name() for op in replaced), sorted(custom))


def _ops(survey: Survey) -> set[Any]:
    with suppress(Exception), tracing.Trace() as trace:
        tracing.backward(survey.outputs, survey.tensors)
    return survey.trace.ops | trace.ops


def _is_replaced(op: Any) -> bool:
    return getattr(op, "namespace", "") == "aten" and any(
        _KEYS.fullmatch(key) and not path.startswith(_torch_sources())
        for key, path in _REGISTRATION.findall(torch_private.dispatch_dump(op.name()))
    )


@cache
def _torch_sources() -> tuple[str, ...]:
    """Where torch is installed, and where it was built."""
    paths = dict(_REGISTRATION.findall(torch_private.dispatch_dump("aten::add.Tensor")))
    return os.path.dirname(torch.__file__), os.path.commonpath([paths["debug"], paths["Tracer"]])


def doubts(shared: SharedKernels, task: Task, result: Result) -> list[str]:
    """Warnings for a result that passed."""
    found = []
    if shared.replaced:
        found.append(
            f"the function and the reference both run a replaced kernel for {listed(shared.replaced)}, "
            "so their agreement says nothing about it"
        )
    gradient = result.checks.get("gradient")
    if shared.custom and gradient and gradient.status == "passed" and "gradcheck" not in task.settings.skip:
        # It may be a straight-through estimator, so this is no failure.
        settings = replace(task.settings, checks=("gradcheck",), named=True)
        outcome = engine.run(replace(task, settings=settings)).checks["gradcheck"]
        if outcome.status != "passed":
            found.append(
                f"the function and the reference share the backward of {listed(shared.custom)}, and finite "
                f"differences do not confirm it ({outcome.message.splitlines()[0]}). If it is on purpose "
                'not the derivative, say so with skip=["gradcheck"]'
            )
    return found
