"""What the Task of a user's function is in any framework: its checks, its name, its oracle and `assume`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from harness.adapters.signatures import taken_by
from harness.backends.protocol import Backend
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import dtype_of, widen
from harness.model.errors import Refusal, UsageError, users_code
from harness.model.op import Op
from harness.model.settings import Settings
from harness.model.structure import Structure
from harness.oracles.catalogue import OpOracle
from harness.oracles.protocol import Evaluation, Oracle
from harness.variants.contract import example_contract
from harness.variants.matrices import Diagonal, OfSquares, Symmetric, Triangle, is_square
from harness.variants.traits import has


def new_task(
    call: Call, backend: Backend, fn: Any, oracle: Oracle, settings: Settings, doubted: bool = False
) -> Task:
    """Finite differences are taken where no reference, or only a `doubted` one, vouches for the gradient."""
    if oracle.independent and not settings.named:
        settings = without_check(settings, "gradcheck")
    unconfirmed = "gradient" in settings.checks and (doubted or not oracle.independent)
    if unconfirmed and "gradcheck" not in (*settings.checks, *settings.skip):
        settings = replace(settings, checks=(*settings.checks, "gradcheck"))
    dtype = call.working_dtype.name
    name = f"{call.op}-{dtype}-{call.device}"
    return Task(name, "", dtype, call, backend, fn, oracle, settings, structure=_structure)


def _structure(task: Task, call: Call, position: int) -> Structure:
    """The symmetry, triangle and fixed diagonal that the example shows, and that the call still has."""
    traits = example_contract(task).traits[position] if is_square(array := call.arrays[position]) else ()
    if not has(traits, OfSquares):
        return Structure()
    below, x = np.tri(array.shape[-1], k=-1, dtype=bool), widen(array)
    free, fixed, mirror = np.ones_like(below), np.zeros_like(below), 0
    for trait in traits:
        if isinstance(trait, Symmetric) and trait.holds(x):
            free, mirror = ~below.T, -1 if trait.skew else 1
        elif isinstance(trait, Triangle) and trait.holds(x):
            fixed |= below.T if trait.upper else below
        elif isinstance(trait, Diagonal) and trait.value is not None and trait.holds(x):
            fixed |= np.eye(len(below), dtype=bool)
    # A multiple of the identity shows them all, and must still move.
    free = free & ~fixed if (free & ~fixed).any() else free
    return Structure() if free.all() else Structure(free, mirror)


def without_check(settings: Settings, name: str) -> Settings:
    return replace(settings, checks=tuple(check for check in settings.checks if check != name))


def try_oracle(oracle: Oracle, call: Call, backward: bool = True) -> Evaluation | None:
    """Its evaluation of the example, or None if it refuses that or its backward."""
    with suppress(Refusal):
        outputs, pullback, _ = evaluation = oracle.evaluate(call, [widen(array) for array in call.arrays])
        if backward:
            pullback([np.ones_like(output) if output.dtype.kind in "fc" else None for output in outputs])
        return evaluation
    return None


def coarsest_roundoff(call: Call) -> float:
    return max((dtype_of(array).roundoff for array in call.arrays), default=0.0)


def op_oracle(op: Op, call: Call) -> Oracle:
    return OpOracle(op, None if call.has_mixed_precision else call.working_dtype)


def assumption(
    predicate: Any, example: Call, ask: Callable[[Callable[..., Any], Call], Any]
) -> Callable[[Call], bool] | None:
    """The caller's `assume`, which the example must satisfy. `ask` calls it on the framework's tensors."""
    if predicate is None:
        return None
    if not callable(predicate):
        raise UsageError(f"assume must be a function of the inputs, not a {type(predicate).__name__}")

    def answering(*args: Any, **kwargs: Any) -> Any:
        if (answer := predicate(*args, **taken_by(predicate, kwargs))) is None:
            raise TypeError("it returned None, not True or False")
        return answer

    def holds(call: Call) -> bool:
        with users_code():
            return bool(ask(answering, call))

    try:
        satisfied = holds(example)
    except Refusal as refusal:
        raise UsageError(f"assume fails on the example: {refusal}") from refusal.error
    if not satisfied:
        raise UsageError("the example itself does not satisfy assume")
    return holds
