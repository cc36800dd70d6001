"""Choosing the oracle and the checks for a user's function."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness import engine
from harness.adapters import memory
from harness.adapters.accounting import NO_REFERENCE_GRADIENT, owe_forward
from harness.adapters.tasks import new_task, op_oracle, without_check
from harness.adapters.torch.attempt import Attempt
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.derived import fixed_positions
from harness.adapters.torch.effects import LateWrites, advanced
from harness.adapters.torch.oracles import reference_oracle, self_reference
from harness.adapters.torch.pair import Pair
from harness.adapters.torch.paths import STATE, positions_by_path
from harness.adapters.torch.probe import Probe
from harness.adapters.torch.shared_kernels import SharedKernels, is_itself, is_same, shared_kernels
from harness.adapters.torch.waived import namesakes
from harness.adapters.torch.whole_step import whole_step
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.model.errors import UsageError
from harness.model.settings import Settings
from harness.oracles import autograd_graph
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.draws import REJECTION_SAMPLERS
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import OpLog, op_name
from harness.oracles.protocol import Oracle

# Older releases divide by the number of heads, and so die of SIGFPE if there are none.
EMPTY_ATTENTION_CRASHES = torch.__version__ < "2.13"
_NO_NAMESAKE = "the reference lacks the waived submodule, so finite differences judged the gradients"


@dataclass(frozen=True, eq=False)
class Plan:
    """A task, and what its result will have to say besides. Unlike a Pair, it keeps no run in memory."""

    task: Task
    notes: list[str]
    # These two are as in Pair.
    drawing_otherwise: Any
    unmatched: tuple[int, ...]
    # The reference as it is called. None for a catalogue op too.
    reference: Any
    shared: SharedKernels
    late_writes: LateWrites
    # Whether both sides only update their arguments, and record no graph of that.
    is_step: bool


def task_for(fn: Any, call: Call, reference: Any, settings: Settings) -> Task:
    return plan_for(Attempt(fn, call, reference, settings)).task


def plan_for(attempt: Attempt) -> Plan:
    with engine.session(UsersFunction(), attempt.call.device):
        pair = _pair_for(attempt)
        pair.choose_gradients()
        pair.replay_random_numbers()
        oracle = _oracle(pair, attempt)
        shared = shared_kernels(pair.candidate, pair.reference)
        task = _task(pair, oracle, doubted=bool(shared.replaced))
    task = replace(task, assume=attempt.assume, deadline=attempt.deadline)
    reference = pair.reference and pair.reference.fn
    late_writes = LateWrites(pair.candidate, pair.reference)
    return Plan(
        task, pair.notes, pair.drawing_otherwise, pair.unmatched, reference, shared, late_writes, pair.is_step
    )


def _pair_for(attempt: Attempt) -> Pair:
    """Raises UsageError if there is too much to check, or nothing."""
    call, settings = attempt.call, attempt.settings
    # A function is no evidence for itself, so finite differences judge its gradient.
    same = is_same(attempt.fn, attempt.reference)
    pair = Pair(replace(attempt, reference=None) if same and not settings.named else attempt)
    # Waiving gradcheck is how a caller accepts the kernels that both sides share.
    if same or ("gradcheck" not in settings.skip and is_itself(pair.candidate, pair.reference)):
        owe_forward(pair.ledger)
    output_bytes = memory.wide_bytes(list(filter(torch.is_tensor, pair.candidate.outputs or ())))
    memory.require_room(sum(8 * array.size for array in call.arrays) + output_bytes, call.device)
    if pair.candidate.outputs == []:
        raise UsageError(
            "the function returns no tensor; if it writes its result into an argument, name that in `mutates`"
        )
    return pair


def _oracle(pair: Pair, attempt: Attempt) -> Oracle:
    candidate, reference, call = pair.candidate, pair.reference, pair.call
    if pair.op:
        oracle = op_oracle(pair.op, call)
    elif reference:
        oracle = reference_oracle(reference, pair.tapes)
    else:
        return self_reference(candidate, pair.tapes)
    unpaired = None in namesakes(attempt.fn, attempt.reference, pair.settings.waived_backwards).values()
    detached = reference and reference.fn.detached
    if not (pair.settings.wants_gradients and (unpaired or detached) and any(candidate.tracked)):
        return oracle
    pair.notes.append(_NO_NAMESAKE if unpaired else NO_REFERENCE_GRADIENT)
    own = self_reference(candidate if candidate.watched else Probe(candidate.fn, call), pair.tapes)
    return DifferencedOracle(oracle, own, candidate.tracked)


def _task(pair: Pair, oracle: Oracle, doubted: bool) -> Task:
    call, settings = pair.call, pair.settings
    reference = pair.reference.fn if pair.reference else None
    if pair.tapes and isinstance(oracle, ImplementationOracle):
        pair.notes.append("its random numbers depend on the dtype, so it was checked on dense tensors alone")
        settings = without_check(settings, "layout")
        call = call.with_arrays([array.copy() for array in call.arrays])
    if EMPTY_ATTENTION_CRASHES and any(side and side.attends for side in (pair.candidate, pair.reference)):
        pair.notes.append("size-0 was not tried, as attention with no heads crashes torch before 2.13")
        settings = replace(settings, skip=settings.skip | {"size-0"})
    candidate = pair.candidate.fn.replace(misnamed=pair.misnamed)
    task = new_task(call, UsersFunction(pair.tapes), candidate, oracle, settings, doubted)
    unshared = fixed_positions(candidate, reference, call) if STATE in call.kwargs else ()
    task = replace(task, ledger=pair.ledger, unshared=unshared, finite_state=_finite_state(pair))
    task = replace(task, advance=partial(advanced, candidate))
    task = replace(task, has_own_backward=_has_own_backward(pair.candidate))
    task = task if oracle.independent else replace(task, sampled=_sampled(pair))
    return replace(task, whole_step=whole_step(task, pair)) if pair.settings.wants_gradients else task


def _has_own_backward(probe: Probe) -> bool:
    nodes = list(autograd_graph.nodes(probe.outputs or ()))
    # One stock op by itself is what is under test.
    alone = sum(not hasattr(node, "variable") for node in nodes) <= 1
    return alone or any(autograd_graph.is_custom(node) or "CppNode" in node.name() for node in nodes)


def _sampled(pair: Pair) -> tuple[int, ...]:
    if (pair.reference or pair.candidate).log.names.isdisjoint(REJECTION_SAMPLERS):
        return ()
    floating = [at for at, dtype in enumerate(pair.call.dtypes) if dtype.inexact]
    log = OpLog(lambda op, args, _: args[0] if op_name(op) in REJECTION_SAMPLERS else None)
    run = NativeRun(pair.candidate.fn, pair.call.with_wrt(floating)).run(log)
    reached = set(map(id, (*log.notes, *autograd_graph.leaves(log.notes))))
    return tuple(at for at in floating if id(run.tensors[at]) in reached)


def _finite_state(pair: Pair) -> dict[int, str]:
    call, kept, count = pair.call, pair.candidate.fn.kept, len(pair.candidate.outputs or ())
    positions = positions_by_path(call) if kept else {}
    return {
        index: call.names[positions[path]]
        for index, path in enumerate(kept, count - len(kept))
        if path in positions and np.isfinite(widen(call.arrays[positions[path]])).all()
    }
