"""A torch reference, made to take the parameters and buffers of the function that it is the reference of."""

from contextlib import ExitStack, suppress
from typing import Any

import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.signatures import accepts
from harness.adapters.torch.arguments import STATE
from harness.adapters.torch.caches import redo
from harness.adapters.torch.captures import CapturedTensor, Captures
from harness.adapters.torch.flat_function import FlatFunction, own_tensors
from harness.adapters.torch.matching import counterparts
from harness.adapters.torch.usage import used
from harness.backends.device_array import in_place
from harness.judge.elements import same_bits
from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.oracles.torch_modes import Widening


def adapt_reference(reference: Any, ours: FlatFunction, call: Call) -> FlatFunction:
    own = {name: each[0] for name, each in ours.loans.items()}
    held = Captures(reference).tensors
    is_module = isinstance(reference, torch.nn.Module)
    shares = any(each.tensor is other.tensor for each in own.values() for other in held)
    trailing = 0 if is_module else _trailing(reference, call, own, _is_module(ours.fn) and not shares)
    loans = {}
    if own and not trailing:
        registered = (
            {id(each) for each in (*reference.parameters(), *reference.buffers())} if is_module else ()
        )
        by_position = _is_module(ours.fn, method=True)
        loans = counterparts(own, [each for each in held if id(each.tensor) in registered], by_position)
        if len(loans) < len(own):
            loans = counterparts(own, _in_use(reference, held, call), by_position) | loans
    lent = [each for same in loans.values() for each in same]
    private = [each for each in held if each.role == "buffer" and each not in lent]
    adapted = FlatFunction(reference, call, loans).replace(
        trailing=trailing, private=private, eager=True, forgets=True
    )
    return adapted.replace(plain=_works_on_plain_tensors(adapted, call))


def unshared(theirs: FlatFunction, call: Call) -> list[str]:
    """The call's parameters and buffers that the reference is not given."""
    return [name for name in list(call.kwargs.get(STATE, ()))[theirs.trailing :] if name not in theirs.loans]


def carries_state(theirs: FlatFunction, call: Call) -> bool:
    """Whether what a module keeps in plain attributes, such as a count of steps, changes its next output."""

    def run() -> list[Array]:
        with random_state_kept([call.device]):
            outputs = call.apply(theirs.replace(forgets=False), own_tensors(call.with_wrt(())))
        return [in_place(each).copy() for each in outputs]

    if not theirs.modules:
        return False
    with suppress(Exception), theirs.caches.watched() as watch, ExitStack() as stack:
        watch.forgets, first = True, run()
        watch.undo()
        redo(stack, watch.undone)
        return bool(watch.undone) and not all(map(same_bits, first, run()))
    return False


def _is_module(fn: Any, method: bool = False) -> bool:
    return isinstance(getattr(fn, "__self__", fn) if method else fn, torch.nn.Module)


def _trailing(reference: Any, call: Call, own: dict[str, CapturedTensor], by_default: bool) -> int:
    """A plain function takes the parameters, and perhaps the buffers, after the inputs, in their order."""
    keywords = [key for key in call.kwargs if key != STATE]
    parameters = sum(each.role == "parameter" for each in own.values())
    counts = (0, len(own), parameters) if not by_default else (len(own), parameters, 0)
    fitting = (count for count in counts if accepts(reference, len(call.args) + count, keywords))
    return next(fitting, counts[0])


def _in_use(reference: Any, held: list[CapturedTensor], call: Call) -> list[CapturedTensor]:
    def run() -> Any:
        args, kwargs = call.bind([each.clone() for each in own_tensors(call.with_wrt(()))])
        # Its own weights may have another dtype than the call.
        with Widening() if widened else torch.enable_grad():
            return reference(*args, **{key: value for key, value in kwargs.items() if key != STATE})

    for widened in (False, True) if held else ():  # noqa: B007
        found, finished = used(reference, held, run)
        if finished:
            return found
    return held


def _works_on_plain_tensors(theirs: FlatFunction, call: Call) -> bool:
    """A subclass may reroute ops to the very kernels under test, so the reference does without if it can."""
    kinds = objects.leaves((call.args, call.kwargs), type).values()
    if not any(issubclass(each, torch.Tensor) for each in kinds):
        return False
    try:
        call.apply(theirs.replace(plain=True), own_tensors(call.with_wrt(())))
    except Exception:
        return False
    return True
