"""What a function keeps beside its weights: state, and tensors that may have been derived from them."""

from collections import Counter
from functools import partial
from types import FunctionType
from typing import Any

import torch

from harness.adapters.torch.captures import CapturedTensor, storage_id
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import STATE
from harness.adapters.torch.probe import run_forward
from harness.model import objects
from harness.model.call import Call
from harness.model.tree import slots_in
from harness.oracles.op_log import is_inexact
from harness.torch_private import version_of
from harness.variants.histories import Session, entering, living, overrides_train


def as_found_each_time(fn: FlatFunction, call: Call, training: bool) -> FlatFunction:
    """Each call starts from the module as it was handed over, or from that put in training mode.

    A sound cache cannot know that its weights were swapped, and no verdict may depend on earlier variants.
    """
    modules = fn.captures.modules
    if not (modules or fn.substitutions):
        return fn
    fn = fn.replace(forgets=True)
    is_caching = any(held.role == "constant" or not held.persistent for held in fn.captures.tensors)
    if training:
        fn.histories.append(entering(True))
    elif is_caching and overrides_train(modules) and not all(module.training for module in modules):
        # What it has folded for inference is folded again, from the call's own weights.
        fn.histories.append(entering(None))
    return fn.replace(overwritten=_overwritten(fn, call)) if fn.captures.plain_attributes else fn


def keeps_state(reference: FlatFunction, call: Call) -> bool:
    """Whether one that is no module changes what it holds in every call, as an optimizer object does."""
    captures, moves = reference.captures, []
    is_object = type(reference.fn) not in (FunctionType, partial) and bool(captures.tables)
    holds_dicts = any(isinstance(value, dict) for ref in captures.tables for value in ref.get().values())
    if captures.modules or not (is_object or holds_dicts or captures.constants):
        return False

    def history(session: Session) -> list[Any]:
        session.call(call.with_wrt(()))
        stored, marks = session.stored, session.marks
        outputs = session.judged()
        # A function may count its calls for other ends.
        has_tensors = captures.constants or objects.leaves(stored, torch.Tensor)
        moves.append(session.marks != marks and (is_object or has_tensors))
        return outputs

    with living(history, reference):
        run_forward(reference, call, keeps_state=True)
    return any(moves)


def _overwritten(fn: FlatFunction, call: Call) -> list[CapturedTensor]:
    found: list[CapturedTensor] = []

    def history(session: Session) -> list[Any]:
        before = [(held, held.current(), version_of(held.current())) for held in fn.copied_in_history]
        outputs = session.judged()
        found.extend(held for held, x, version in before if version_of(x) != version or _differs(x, held))
        return outputs

    with living(history, fn):
        run_forward(fn, call)
    return found


def _differs(copy: Any, held: CapturedTensor) -> bool:
    return not bool(((copy == held.tensor) | (copy != copy)).all())


def fixed_positions(candidate: FlatFunction, reference: FlatFunction | None, call: Call) -> tuple[int, ...]:
    """Of the parameters and buffers that would lose touch with another tensor if their values changed."""
    names = [*reference.unshared(call), *reference.own_constants] if reference else []
    sides = [candidate, *filter(None, [reference])]
    for side in sides:
        owners = Counter(storage_id(held.tensor) for held in side.captures.tensors)
        names += [
            name
            for name, tied in side.substitutions.items()
            if owners[storage_id(tied[0].tensor)] > len(tied)
        ]
    state, written = call.kwargs[STATE], candidate.updated_buffers
    folds = reference is not None and _own_tables(candidate, reference) != _own_tables(reference, candidate)
    for name, held in candidate.captured.items():
        is_frozen = held not in written and not set(slots_in(state[name])) & set(call.wrt)
        # What no checkpoint keeps is part of the code.
        if is_frozen and (folds or not held.persistent):
            names.append(name)
    return tuple(sorted(set(slots_in([state[name] for name in names]))))


def _own_tables(side: FlatFunction, other: FlatFunction) -> set[str]:
    """The floating tensors of a side's modules that are no weights, and that the other side is not given."""
    given = {*other.substitutions, *list(side.substitutions)[: other.trailing]}
    shared = {id(held.tensor) for name in given for held in side.substitutions.get(name, ())}
    buffers = [held for held in side.captures.tensors if held.role == "buffer"]
    own = (held for held in (*buffers, *side.captures.plain_attributes) if id(held.tensor) not in shared)
    return {held.local for held in own if is_inexact(held.tensor)}
