"""Kernels that a function shares with its reference. Agreement says nothing about them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import torch

from harness import engine, torch_private
from harness.adapters.torch import compiling
from harness.adapters.torch.captures import Captures
from harness.adapters.torch.probe import Probe
from harness.judge.task import Task
from harness.model.errors import Refusal, listed
from harness.model.result import Result
from harness.oracles import autograd_graph
from harness.oracles.op_log import OpLog, is_stock, op_name

_REGISTRATION = re.compile(r"^(\w+)(?:\[alias\])?: registered at (.+?):\d+", re.MULTILINE)
_KEYS = re.compile(r"(Autograd)?(CPU|CUDA|XPU|MPS)?|Composite\w+")


@dataclass(frozen=True)
class SharedKernels:
    # ATen ops whose kernel is not PyTorch's own.
    replaced: Sequence[str] = ()
    # `autograd.Function`s and registered ops.
    custom: Sequence[str] = ()


def is_same(fn: Any, reference: Any) -> bool:
    # Each look at a method, such as `Op.apply`, makes a new object.
    return fn is reference or (hasattr(fn, "__self__") and fn == reference)


def is_itself(candidate: Probe, reference: Probe | None) -> bool:
    """Whether the reference runs the same ops as the function, by way of it or of its custom kernels."""
    if reference is None:
        return False
    fn = candidate.fn.fn
    calls_it = not isinstance(fn, BuiltinFunctionType) and Captures(reference.fn.fn).reaches(fn)
    # What a compiler makes of a function is other code.
    if reference.outputs is None or not (calls_it or _custom(reference)) or compiling.is_compiled(fn):
        return False
    candidate = Probe(candidate.fn, candidate.call)
    return _custom(candidate) == _custom(reference) and _arithmetic(candidate) == _arithmetic(reference)


def _custom(probe: Probe) -> set[Any]:
    registered = (op for op in probe.log.ops if not is_stock(op))
    return {*registered, *_custom_kinds(autograd_graph.nodes(probe.outputs))}


def _custom_kinds(nodes: list[Any]) -> set[type]:
    custom = filter(autograd_graph.is_custom, nodes)
    return {type(node) for node in custom if not autograd_graph.is_plumbing(node)}


def _arithmetic(probe: Probe) -> dict[Any, int]:
    ops = probe.log.ops.items()
    copies = ("_to_copy", "clone")
    return {op: count for op, count in ops if not getattr(op, "is_view", False) and op_name(op) not in copies}


def shared_kernels(candidate: Probe, reference: Probe | None) -> SharedKernels:
    if reference is None:
        return SharedKernels()
    kinds = {type(node) for node in autograd_graph.nodes(candidate.outputs)}
    common = [node for node in autograd_graph.nodes(reference.outputs) if type(node) in kinds]
    common = [node for node in common if node.next_functions]
    custom = {kind.__name__.removesuffix("Backward") for kind in _custom_kinds(common)}
    ops = _ops(reference) if common else set(reference.log.ops)
    if replaced := set(filter(_is_replaced, ops)):
        replaced &= _ops(Probe(candidate.fn, candidate.call))
    return SharedKernels(sorted(op.name() for op in replaced), sorted(custom))


def _ops(probe: Probe) -> set[Any]:
    with suppress(Refusal), OpLog() as log:
        autograd_graph.backward(probe.outputs, probe.tensors)
    return {*probe.log.ops, *log.ops}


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


def owe_shared(shared: SharedKernels, task: Task, result: Result) -> None:
    """For a result that passed."""
    for name in shared.replaced:
        reason = f"the function and the reference both run a replaced kernel for {name}"
        task.ledger.owe(f"the kernel {name}", "write the reference without it", reason, task.settings)
    if shared.custom:
        result.notes.append(f"both sides run {listed(shared.custom)}, so that forward had no reference")
    gradient = result.checks.get("gradient")
    if shared.custom and gradient and gradient.status == "passed" and "gradcheck" not in task.settings.skip:
        # It may be a straight-through estimator, so this is no failure.
        settings = replace(task.settings, checks=("gradcheck",), named=True)
        outcome = engine.run(replace(task, settings=settings)).checks["gradcheck"]
        if outcome.status != "passed":
            remedy = 'if it is on purpose not the derivative, say so with skip=["gradcheck"]'
            why = "both sides share the backward, and finite differences do not confirm it"
            why += f" ({outcome.headline})"
            task.ledger.require("shared backward", f"the backward of {listed(shared.custom)}", remedy, why)
