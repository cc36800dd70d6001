"""A torch reference, made to take the parameters and buffers of the function that it is the reference of."""

from contextlib import ExitStack
from typing import Any

import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.signatures import accepts
from harness.adapters.torch.caches import redo
from harness.adapters.torch.captures import CapturedTensor, Captures
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.matching import counterparts
from harness.adapters.torch.paths import STATE
from harness.adapters.torch.usage import used
from harness.judge.elements import same_bits
from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.oracles.native_run import NativeRun, own_tensors
from harness.oracles.widening import Widening


def adapt_reference(reference: Any, candidate: FlatFunction, call: Call) -> FlatFunction:
    own = {name: each[0] for name, each in candidate.substitutions.items()}
    captured = Captures(reference).tensors
    is_module = isinstance(reference, torch.nn.Module)
    shares = any(each.tensor is other.tensor for each in own.values() for other in captured)
    trailing = 0 if is_module else _trailing(reference, call, own, _is_module(candidate.fn) and not shares)
    substitutions = {}
    if own and not trailing:
        registered = (
            {id(each) for each in (*reference.parameters(), *reference.buffers())} if is_module else ()
        )
        by_position = _is_module(candidate.fn, method=True)
        substitutions = counterparts(
            own, [each for each in captured if id(each.tensor) in registered], by_position
        )
        if len(substitutions) < len(own):
            substitutions = counterparts(own, _in_use(reference, captured, call), by_position) | substitutions
    lent = [each for same in substitutions.values() for each in same]
    private = [each for each in captured if each.role == "buffer" and each not in lent]
    adapted = FlatFunction(reference, call, substitutions).replace(
        trailing=trailing, private=private, eager=True, forgets=True
    )
    return adapted.replace(plain=_works_on_plain_tensors(adapted, call))


def unshared(reference: FlatFunction, call: Call) -> list[str]:
    """The call's parameters and buffers that the reference is not given."""
    return [
        name
        for name in list(call.kwargs.get(STATE, ()))[reference.trailing :]
        if name not in reference.substitutions
    ]


def carries_state(reference: FlatFunction, call: Call) -> bool:
    """Whether what a module keeps in plain attributes, such as a count of steps, changes its next output."""

    def run() -> list[Array]:
        with random_state_kept([call.device]):
            return NativeRun(reference.replace(forgets=False), call.with_wrt(())).run().values

    if not reference.modules:
        return False
    with reference.caches.watched() as watch, ExitStack() as stack:
        watch.forgets, first = True, run()
        watch.undo()
        redo(stack, watch.undone)
        return bool(watch.undone) and not all(map(same_bits, first, run()))


def _is_module(fn: Any, method: bool = False) -> bool:
    return isinstance(getattr(fn, "__self__", fn) if method else fn, torch.nn.Module)


def _trailing(reference: Any, call: Call, own: dict[str, CapturedTensor], by_default: bool) -> int:
    """A plain function takes the parameters, and perhaps the buffers, after the inputs, in their order."""
    keywords = [key for key in call.kwargs if key != STATE]
    parameters = sum(each.role == "parameter" for each in own.values())
    counts = (0, len(own), parameters) if not by_default else (len(own), parameters, 0)
    fitting = (count for count in counts if accepts(reference, len(call.args) + count, keywords))
    return next(fitting, counts[0])


def _in_use(reference: Any, captured: list[CapturedTensor], call: Call) -> list[CapturedTensor]:
    def run() -> Any:
        args, kwargs = call.bind([each.clone() for each in own_tensors(call.with_wrt(()))])
        # Its own weights may have another dtype than the call.
        with Widening() if widened else torch.enable_grad():
            return reference(*args, **{key: value for key, value in kwargs.items() if key != STATE})

    for widened in (False, True) if captured else ():  # noqa: B007
        found, finished = used(reference, captured, run)
        if finished:
            return found
    return captured


def _works_on_plain_tensors(reference: FlatFunction, call: Call) -> bool:
    """A subclass may reroute ops to the very kernels under test, so the reference does without if it can."""
    kinds = objects.leaves((call.args, call.kwargs), type).values()
    has_subclass = any(issubclass(kind, torch.Tensor) for kind in kinds)
    return has_subclass and NativeRun(reference.replace(plain=True), call.with_wrt(())).run().error is None
