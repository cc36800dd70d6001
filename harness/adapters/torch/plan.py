"""Choosing the oracle and the checks for a user's function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness.adapters import memory
from harness.adapters.accounting import owe_forward
from harness.adapters.tasks import new_task, op_oracle
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.late_writes import LateWrites
from harness.adapters.torch.oracles import reference_oracle, self_reference
from harness.adapters.torch.pair import Pair
from harness.adapters.torch.paths import STATE, label, positions_by_path
from harness.adapters.torch.probe import Probe
from harness.adapters.torch.references import unshared
from harness.adapters.torch.shared_kernels import SharedKernels, is_itself, is_same, shared_kernels
from harness.adapters.torch.whole_step import Step
from harness.judge.task import Context, Task
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.model.errors import UsageError
from harness.model.obligations import Ledger
from harness.model.settings import Settings
from harness.model.tree import slots_in
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Oracle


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
    share_constants: bool = False,
    writing: Sequence[Call] = (),
) -> Plan:
    """To be called inside a session.

    `draws_apart` sets a random reference aside. `lend_all` gives the reference even the function's constants.
    `writing` are variants on which either side changes more than on the example.
    """
    wants_gradients = settings.wants_gradients
    # A function is no evidence for itself, so finite differences judge its gradient.
    same = is_same(fn, reference)
    pair = Pair(
        fn, call, None if same and not settings.named else reference, settings, share_constants, writing
    )
    # Waiving gradcheck is how a caller accepts the kernels that both sides share.
    if same or ("gradcheck" not in settings.skip and is_itself(pair.candidate, pair.reference)):
        owe_forward(pair.ledger)
    outputs = [each for each in pair.candidate.outputs or () if torch.is_tensor(each)]
    size = sum(8 * array.size for array in call.arrays) + memory.wide_bytes(outputs)
    memory.require_room(size, call.device)
    if pair.candidate.outputs == []:
        raise UsageError(
            "the function returns no tensor; if it writes its result into an argument, name that in `mutates`"
        )
    pair.leave_out_waived_gradients()
    if wants_gradients:
        pair.leave_out_unreachable_parameters()
    if wrt_is_default:
        pair.choose_gradients()
    pair.allow_for_no_backward(wants_gradients, wrt_is_default)
    if wants_gradients:
        pair.owe_the_references_parameters()
        pair.owe_outputs_without_a_reference_gradient()
    pair.replay_random_numbers(settings.seed, draws_apart)
    oracle, call = _oracle(pair, wants_gradients), pair.call
    shared = shared_kernels(pair.candidate, pair.reference)
    if pair.tapes and isinstance(oracle, ImplementationOracle):
        pair.notes.append("its random numbers depend on the dtype, so it was checked on dense tensors alone")
        settings = replace(settings, checks=tuple(check for check in settings.checks if check != "layout"))
        call = call.with_arrays([array.copy() for array in call.arrays])
    candidate = pair.candidate.fn.replace(misnamed=pair.misnamed)
    reference = pair.reference.fn if pair.reference else None
    own = (
        [call.kwargs[STATE][name] for name in (*unshared(reference, call), *reference.own_constants)]
        if reference
        else []
    )
    task = new_task(
        call, UsersFunction(pair.tapes), candidate, oracle, settings, doubted=bool(shared.replaced)
    )
    task = replace(task, ledger=pair.ledger, unshared=tuple(slots_in(own)), finite_state=_finite_state(pair))
    if wants_gradients and (paths := pair.state_that_a_backward_changes()):
        task = replace(task, whole_step=_whole_step(task, pair, paths))
    return Plan(task, pair.notes, pair.drawing_otherwise, pair.unmatched, reference, shared, LateWrites(pair))


def _finite_state(pair: Pair) -> dict[int, str]:
    call, kept, count = pair.call, pair.candidate.fn.kept, len(pair.candidate.outputs or ())
    positions = positions_by_path(call) if kept else {}
    return {
        index: call.names[positions[path]]
        for index, path in enumerate(kept, count - len(kept))
        if path in positions and np.isfinite(widen(call.arrays[positions[path]])).all()
    }


def _whole_step(task: Task, pair: Pair, paths: list[str]) -> Task:
    """With no reference, what the forward has updated must stay as it left it."""
    candidate = Step(task.fn, paths, [label(path, task.call) for path in paths])
    reference = Step(pair.reference.fn, paths) if pair.reference else candidate.replace(backward=False)
    oracle = reference_oracle(Probe(reference, task.call), pair.tapes)
    oracle.exact = False
    settings = replace(task.settings, checks=("output",), skip=frozenset())
    return replace(task, fn=candidate, oracle=oracle, settings=settings, ledger=Ledger(), context=Context())


def _oracle(pair: Pair, wants_gradients: bool) -> Oracle:
    candidate, reference, call = pair.candidate, pair.reference, pair.call
    if pair.op:
        return op_oracle(pair.op, call)
    if reference is None:
        return self_reference(candidate, pair.tapes)
    oracle = reference_oracle(reference, pair.tapes)
    if not (wants_gradients and reference.fn.detached and any(candidate.tracked)):
        return oracle
    pair.notes.append("the reference gives no gradient, so finite differences of it were taken")
    own = self_reference(candidate if candidate.watched else Probe(candidate.fn, call), pair.tapes)
    return DifferencedOracle(oracle, own, candidate.tracked)
