"""A torch reference, made to take the function's parameters and buffers, and what it keeps in attributes."""

from contextlib import ExitStack
from typing import Any

import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.signatures import accepts
from harness.adapters.torch.caches import redo, watching
from harness.adapters.torch.captures import CapturedTensor, Captures, registered
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.matching import counterparts
from harness.adapters.torch.paths import without_state
from harness.adapters.torch.probe import run_forward
from harness.adapters.torch.recipes import shape_of
from harness.adapters.torch.usage import Trial
from harness.judge.elements import same_bits
from harness.model import objects
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.oracles.native_run import own_tensors


def adapt_reference(reference: Any, candidate: FlatFunction, call: Call) -> FlatFunction:
    own, captured = candidate.captured, Captures(reference).tensors
    trailing = _trailing(reference, captured, candidate, call)
    substitutions = {}
    if own and not trailing:
        by_position = isinstance(getattr(candidate.fn, "__self__", candidate.fn), torch.nn.Module)
        substitutions = counterparts(own, registered(reference, captured), by_position)
        if len(substitutions) < len(own):
            substitutions = counterparts(own, _in_use(reference, captured, call), by_position) | substitutions
    replaced = [held for tied in substitutions.values() for held in tied]
    private = [held for held in captured if held.role == "buffer" and held not in replaced]
    adapted = FlatFunction(reference, call, substitutions)
    adapted = adapted.replace(trailing=trailing, private=private, eager=True, forgets=True)
    # A subclass may reroute ops to the very kernels under test, so the reference does without if it can.
    kinds = objects.leaves((call.args, call.kwargs), type).values()
    has_subclass = any(issubclass(kind, torch.Tensor) for kind in kinds)
    return adapted.replace(plain=has_subclass and run_forward(adapted, call, plain=True).error is None)


def _trailing(reference: Any, captured: list[CapturedTensor], candidate: FlatFunction, call: Call) -> int:
    """A plain function takes the parameters, and perhaps the buffers, after the inputs, in their order."""
    if isinstance(reference, torch.nn.Module):
        return 0
    own, keywords = candidate.captured.values(), list(without_state(call.kwargs))
    shares = any(mine.tensor is held.tensor for mine in own for held in captured)
    counts = len(own), sum(held.role == "parameter" for held in own)
    preferred = (*counts, 0) if isinstance(candidate.fn, torch.nn.Module) and not shares else (0, *counts)
    fitting = (count for count in preferred if accepts(reference, len(call.args) + count, keywords))
    return next(fitting, preferred[0])


def _in_use(reference: Any, captured: list[CapturedTensor], call: Call) -> list[CapturedTensor]:
    # Its own weights may have another dtype than the call, and then it runs only if they are widened.
    for widened in (False, True) if captured else ():
        args, kwargs = call.bind([tensor.clone() for tensor in own_tensors(call.with_wrt(()))])
        if (trial := Trial(reference, captured, (args, without_state(kwargs)), widened)).finished:
            return trial.used
    return captured


def carries_state(reference: FlatFunction, call: Call) -> bool:
    """Whether what a module keeps in plain attributes, such as a count of steps, changes its next output."""

    def run() -> list[Array]:
        with random_state_kept([call.device]):
            return run_forward(reference, call, forgets=False).values

    if not reference.modules:
        return False
    with watching(reference.captures) as watch, ExitStack() as stack:
        first = run()
        watch.undo()
        redo(stack, watch.undone)
        return bool(watch.undone) and not all(map(same_bits, first, run()))


def with_stored_results(
    candidate: FlatFunction, reference: FlatFunction, call: Call
) -> tuple[FlatFunction, FlatFunction, list[str]]:
    """Both sides, with what each stores under one name as further outputs; and what is left unpaired."""
    expected = _stored(reference, call) if reference.modules else {}
    found = _stored(candidate, call) if expected else {}
    shared = [name for name in expected if _shapes(expected[name]) == _shapes(found.get(name, []))]
    candidate = candidate.replace(stored=[held for name in shared for held in found[name]])
    reference = reference.replace(stored=[held for name in shared for held in expected[name]])
    return candidate, reference, [name for name in expected if name not in shared]


def _shapes(stored: list[CapturedTensor]) -> list[tuple[int, ...] | None]:
    return [shape_of(captured.tensor) for captured in stored]


def _stored(fn: FlatFunction, call: Call) -> dict[str, list[CapturedTensor]]:
    """By attribute name, the public tensors that every call replaces, such as an auxiliary loss."""
    with watching(fn.captures), random_state_kept([call.device]):
        after = Captures(fn.fn).tensors
        # Twice, since a cache is filled only once.
        for _ in range(2):
            before = {id(captured.tensor): captured for captured in after}
            if run_forward(fn, call, forgets=False).error:
                return {}
            after = Captures(fn.fn).tensors
            if not (new := [captured for captured in after if id(captured.tensor) not in before]):
                break
    stored: dict[str, list[CapturedTensor]] = {}
    for captured in new:
        name = captured.name.rpartition(".")[2]
        if name.isidentifier() and not name.startswith("_") and captured.role != "buffer":
            stored.setdefault(name, []).append(captured)
    return stored
