"""Choosing the oracle and the checks for a user's function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness import engine
from harness.adapters import memory
from harness.adapters.accounting import owe_forward
from harness.adapters.torch.arguments import STATE, working_dtype
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.effects import label
from harness.adapters.torch.flat_function import positions_by_path
from harness.adapters.torch.late_writes import LateWrites
from harness.adapters.torch.oracles import reference_oracle, self_reference
from harness.adapters.torch.pair import Pair, Random
from harness.adapters.torch.probe import Probe
from harness.adapters.torch.references import unshared
from harness.adapters.torch.shared_kernels import SharedKernels, is_itself, is_same, shared_kernels
from harness.adapters.torch.whole_step import Step
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of, widen
from harness.model.errors import UsageError, unknown_name
from harness.model.obligations import Ledger
from harness.model.settings import CHECKS, Settings
from harness.model.tree import slots_in
from harness.oracles.catalogue import OpOracle
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle

__all__ = ["Plan", "Random", "UsersFunction", "plan_for", "settings_for", "task_for"]


@dataclass(frozen=True, eq=False)
class Plan:
    """A task, and what its result will have to say besides the verdict."""

    task: Task
    notes: list[str]
    # The reference, if it was set aside for drawing other random numbers.
    drawing_otherwise: Any
    # Positions of the parameters that the reference has nothing for.
    unmatched: tuple[int, ...]
    # The reference as it is called. None for a catalogue op too.
    reference: Any
    shared: SharedKernels
    late_writes: LateWrites


def settings_for(checks: list[str] | None, skip: list[str], order: int, **options: Any) -> Settings:
    if order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, not {order!r}")
    if checks == []:
        raise UsageError("checks is empty; leave it out to run every check that applies")
    variants = (
        [name for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ())]
        if skip
        else []
    )
    for name in skip:
        # The names of tensors are known only once both sides have run.
        if name not in CHECKS and name not in variants and " " not in str(name):
            raise UsageError(f"skip: {unknown_name('check or variant', name, [*CHECKS, *variants])}")
    left_out = ("torch-gradcheck", "errors", "forms", "second-order")
    wanted = [
        *(checks or (each for each in CHECKS if each not in left_out)),
        *["second-order"] * (order == 2),
    ]
    kept = tuple(each for each in dict.fromkeys(wanted) if each not in skip)
    return Settings(kept, named=checks is not None, skip=frozenset(skip), **options)


def task_for(fn: Any, call: Call, reference: Any, settings: Settings, wrt_is_default: bool = False) -> Task:
    """To be called inside a session."""
    return plan_for(fn, call, reference, settings, wrt_is_default).task


def plan_for(
    fn: Any,
    call: Call,
    reference: Any,
    settings: Settings,
    wrt_is_default: bool = False,
    draws_apart: bool = False,
    lend_all: bool = False,
    writing: Sequence[Call] = (),
) -> Plan:
    """To be called inside a session.

    `draws_apart` sets a random reference aside. `lend_all` gives the reference even the function's constants.
    `writing` are variants on which either side changes more than on the example.
    """
    wants_gradients = "gradient" not in settings.skip and settings.checks != ("output",)
    # A function is no evidence for itself, so finite differences judge its gradient.
    same = is_same(fn, reference)
    sides = Pair(fn, call, None if same and not settings.named else reference, settings, lend_all, writing)
    # Waiving gradcheck is how a caller accepts the kernels that both sides share.
    if same or ("gradcheck" not in settings.skip and is_itself(sides.ours, sides.theirs)):
        owe_forward(sides.ledger)
    outputs = [each for each in sides.ours.outputs or () if torch.is_tensor(each)]
    size = sum(8 * array.size for array in call.arrays) + memory.wide_bytes(outputs)
    memory.require_room(size, call.device)
    if sides.ours.outputs == []:
        raise UsageError(
            "the function returns no tensor; if it writes its result into an argument, name that in `mutates`"
        )
    sides.leave_out_waived_gradients()
    if wants_gradients:
        sides.leave_out_unreachable_parameters()
    if wrt_is_default:
        sides.choose_gradients()
    sides.allow_for_no_backward(wants_gradients, wrt_is_default)
    if wants_gradients:
        sides.owe_the_references_parameters()
        sides.owe_outputs_without_a_reference_gradient()
    sides.replay_random_numbers(settings.seed, draws_apart)
    oracle, call = _oracle(sides, wants_gradients), sides.call
    shared = shared_kernels(sides.ours, sides.theirs)
    checks = settings.checks
    if oracle.independent and not settings.named:
        checks = tuple(each for each in checks if each != "gradcheck")
    doubted = shared.replaced or not oracle.independent
    if doubted and "gradient" in checks and "gradcheck" not in (*checks, *settings.skip):
        checks += ("gradcheck",)
    if sides.tapes and isinstance(oracle, ImplementationOracle):
        sides.notes.append("its random numbers depend on the dtype, so it was checked on dense tensors alone")
        checks = tuple(each for each in checks if each != "layout")
        call = call.with_arrays([array.copy() for array in call.arrays])
    dtype = working_dtype(call).name
    name, backend = f"{call.op}-{dtype}-{call.device}", UsersFunction(sides.tapes)
    settings, ours = replace(settings, checks=checks), sides.ours.fn.replace(misnamed=sides.misnamed)
    theirs = sides.theirs.fn if sides.theirs else None
    own = [call.kwargs[STATE][name] for name in (*unshared(theirs, call), *theirs.unlent)] if theirs else []
    task = Task(name, "", dtype, call, backend, ours, oracle, settings, ledger=sides.ledger)
    task = replace(task, unshared=tuple(slots_in(own)), finite_state=_finite_state(sides))
    if wants_gradients and (paths := sides.state_that_a_backward_changes()):
        task = replace(task, whole_step=_whole_step(task, sides, paths))
    return Plan(
        task, sides.notes, sides.drawing_otherwise, sides.unmatched, theirs, shared, LateWrites(sides)
    )


def _finite_state(sides: Pair) -> dict[int, str]:
    call, kept, count = sides.call, sides.ours.fn.kept, len(sides.ours.outputs or ())
    positions = positions_by_path(call) if kept else {}
    return {
        index: call.names[positions[path]]
        for index, path in enumerate(kept, count - len(kept))
        if path in positions and np.isfinite(widen(call.arrays[positions[path]])).all()
    }


def _whole_step(task: Task, sides: Pair, paths: list[str]) -> Task:
    """With no reference, what the forward has updated must stay as it left it."""
    ours = Step(task.fn, paths, [label(path, task.call) for path in paths])
    theirs = Step(sides.theirs.fn, paths) if sides.theirs else ours.replace(backward=False)
    oracle = reference_oracle(Probe(theirs, task.call), sides.tapes)
    oracle.exact = False
    settings = replace(task.settings, checks=("output",), skip=frozenset())
    return replace(task, fn=ours, oracle=oracle, settings=settings, ledger=Ledger())


def _oracle(sides: Pair, wants_gradients: bool) -> Oracle:
    ours, theirs, call = sides.ours, sides.theirs, sides.call
    if sides.op:
        mixed = len({dtype_of(array).roundoff for array in call.arrays} - {0.0}) > 1
        return OpOracle(sides.op, None if mixed else working_dtype(call))
    if theirs is None:
        return self_reference(ours, sides.tapes)
    oracle = reference_oracle(theirs, sides.tapes)
    if not (wants_gradients and theirs.fn.detached and any(ours.tracked)):
        return oracle
    sides.notes.append("the reference gives no gradient, so finite differences of it were taken")
    own = self_reference(ours if ours.watched else Probe(ours.fn, call), sides.tapes)
    return DifferencedOracle(oracle, own, ours.tracked)
