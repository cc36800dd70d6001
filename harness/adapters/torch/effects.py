"""What a function does to its arguments, buffers and caches, and which of that is compared as output."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from harness.adapters.torch.arguments import STATE
from harness.adapters.torch.captures import CapturedTensor
from harness.adapters.torch.flat_function import (
    FlatFunction,
    numbers_by_path,
    own_tensors,
    positions_by_path,
    state_path,
    tensors_by_path,
)
from harness.adapters.torch.recipes import unwrapped
from harness.adapters.torch.references import unshared
from harness.backends.device_array import in_place
from harness.backends.torch_arrays import snapshot
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError, listed
from harness.model.settings import Settings
from harness.model.tree import Packed, Slot, is_packed, map_leaves, slots_in
from harness.torch_private import version_of

# Owes a subject, given how to supply it and why it is not compared.
Owe = Callable[[str, str, str], None]
# It only counts calls, and few fused norms keep it.
_COUNTER = "num_batches_tracked"


@dataclass
class Effects:
    # Paths of the tensors that it writes into, and of those that it puts into an argument.
    written: list[str] = field(default_factory=list)
    rebound: list[str] = field(default_factory=list)
    # Those of either kind that it also returns.
    returned: list[str] = field(default_factory=list)
    # Paths of the plain numbers that it changes inside an argument.
    counted: list[str] = field(default_factory=list)
    returns: bool = True
    # The shapes of what it returns.
    shapes: list[tuple[int, ...]] = field(default_factory=list)


def effects_of(fn: FlatFunction, call: Call) -> Effects:
    for wide in (False, True):
        attempt = call.with_arrays([widen(array) for array in call.arrays]) if wide else call
        args, kwargs = call.bind(own_tensors(attempt.with_wrt(())))
        given = tensors_by_path(args, kwargs)
        before = {path: in_place(unwrapped(each)[0]).copy() for path, each in given.items()}
        versions = {path: version_of(each) for path, each in given.items()}
        numbers = numbers_by_path(args, kwargs)
        try:
            outputs = fn.replace(eager=True).returned(args, kwargs)
        except Exception:
            continue
        after = tensors_by_path(args, kwargs)
        unlent = set(map(state_path, fn.unlent))
        rebound = [path for path, each in after.items() if given.get(path) is not each and path not in unlent]
        # A write may leave the example's values as they were, as a running maximum's often does.
        written = [
            path
            for path, each in given.items()
            if version_of(each) != versions[path] or not _holds(each, before[path])
        ]
        returned = [path for path in (*written, *rebound) if any(after.get(path) is each for each in outputs)]
        shapes = [tuple(getattr(each, "shape", ())) for each in outputs]
        counted = [
            path for path, new in numbers_by_path(args, kwargs).items() if numbers.get(path, new) != new
        ]
        return Effects(written, rebound, returned, counted, bool(outputs), shapes)
    return Effects()


def _effects_on_any(fn: FlatFunction, call: Call, others: Sequence[Call]) -> Effects:
    total = effects_of(fn, call)
    for effects in (effects_of(fn, other) for other in others):
        total.written = list(dict.fromkeys([*total.written, *effects.written]))
        total.rebound = list(dict.fromkeys([*total.rebound, *effects.rebound]))
    return total


def _holds(tensor: torch.Tensor, values: Array) -> bool:
    return same_bits(in_place(unwrapped(tensor)[0]), values)


def with_effects(
    ours: FlatFunction,
    theirs: FlatFunction | None,
    call: Call,
    alone: bool,
    settings: Settings,
    owe: Owe,
    writing: Sequence[Call],
) -> tuple[FlatFunction, FlatFunction | None, Call]:
    """Both sides, with what they change as further outputs. `theirs` is None too for a catalogue op.

    `writing` are variants on which they change more than on the example.
    """
    packed = _packed_in(call)
    for name in _own_updates(theirs, call) if theirs else ():
        owe(value_name(name), "give the function that buffer", "only the reference has and updates it")
    other = _effects_on_any(theirs, call, writing) if theirs else Effects()
    counters = [path for path in other.counted if not settings.waives(value_name(label(path, call)))]
    if not (call.mutates or packed or other.written or other.rebound or counters):
        return ours, theirs, call
    positions, state = positions_by_path(call), set(slots_in(call.kwargs.get(STATE, {})))
    mine = _effects_on_any(ours, call, writing)
    stateful = state | set(call.pinned if alone else slots_in(packed))
    waived = {path for path, at in positions.items() if settings.waives(value_name(call.names[at]))}
    meant = [path for path in other.written if path not in waived]
    if not mine.written:
        # It may be the same function, written out of place.
        for path in (each for each in meant if each in other.returned):
            meant = [each for each in meant if each != path]
            if positions[path] not in (*call.mutates, *stateful):
                reason = "the reference returns its result there, and the function leaves it as it was"
                owe(value_name(label(path, call)), "name it in `mutates` if it is meant to change", reason)
    # What the reference overwrites is meant to be overwritten.
    meant += [path for path in other.written if path in mine.written]
    agreed = {positions[path] for path in meant if positions[path] not in state or path in mine.written}
    agreed -= set(slots_in(packed))
    shown = {positions[path] for path in other.written if path in mine.returned and path in other.returned}
    compared = {*call.mutates, *(agreed - shown)} - state
    declared = [path for path, at in positions.items() if at in compared and path not in waived]
    call = replace(call, mutates=tuple(sorted({*call.mutates, *agreed})))
    other = mine if alone else other
    if alone:
        written = written_too = declared
    else:
        written_too = [path for path in declared if path in (*other.written, *other.rebound)]
        # Against a reference that writes nothing, a function that returns nothing answers in its arguments.
        only_updates = other.written and not other.returns
        written = written_too if written_too or mine.returns or only_updates else declared
        # So does one that returns fewer results than the reference, by just as many as it updates.
        if not written and other.returns and len(other.shapes) == len(mine.shapes) + len(declared):
            written = declared
        if written and not (written_too or other.returns):
            raise UsageError("the reference returns no tensor, and changes no argument that `mutates` names")

    def changes(effects: Effects) -> list[str]:
        # A buffer or a cache is there to be written to. All else needs `mutates`, or the reference's word.
        updated = [path for path in effects.written if positions[path] in stateful]
        return [
            path
            for path in (*updated, *effects.rebound)
            if path not in (*declared, *waived, *effects.returned)
        ]

    lacking = {state_path(name) for name in unshared(theirs, call)} if theirs else set()
    lent = {state_path(name) for name in theirs.loans} if theirs else set()
    kept = [path for path in changes(other) if path not in lacking]
    kept = list(dict.fromkeys([*kept, *(path for path in changes(mine) if path in lent)]))
    scratch = {state_path(name) for name, each in ours.loans.items() if not _is_state(each[0])}
    left = [label(path, call) for path in changes(mine) if path not in (*kept, *other.returned, *scratch)]
    for name in left if not alone else ():
        reason = f"the function updates {listed(left)}, and the reference does not"
        owe(value_name(name), "give a reference that does", reason)
    overwritten = {positions[path] for path in other.written if positions[path] in stateful - state}
    filled = not written_too and other.shapes == [call.arrays[positions[path]].shape for path in written]
    return (
        ours.replace(written=written, kept=kept, counters=counters),
        theirs
        and theirs.replace(
            written=written_too, kept=kept, counters=counters, fills=written if filled else ()
        ),
        replace(call, mutates=tuple(sorted({*call.mutates, *overwritten}))),
    )


def value_name(name: str) -> str:
    return f"the value of {name}"


def _is_state(held: CapturedTensor) -> bool:
    return held.persistent and not held.name.endswith(_COUNTER)


def _own_updates(theirs: FlatFunction, call: Call) -> list[str]:
    """The reference's buffers that it updates, and that the function has nothing for."""
    own = {f"{each.name}'": each for each in theirs.private if _is_state(each)}
    if not own:
        return []
    slots = {name: Slot(at) for at, name in enumerate(own, len(call.arrays))}
    extended = replace(
        call,
        kwargs=call.kwargs | {STATE: call.kwargs.get(STATE, {}) | slots},
        arrays=[*call.arrays, *(snapshot(each.tensor) for each in own.values())],
    )
    private = [each for each in theirs.private if each not in own.values()]
    loans = {**theirs.loans, **{name: [each] for name, each in own.items()}}
    effects = effects_of(theirs.replace(loans=loans, private=private), extended)
    return [
        each.name for name, each in own.items() if state_path(name) in (*effects.written, *effects.rebound)
    ]


def _packed_in(call: Call) -> list[Packed]:
    found: list[Packed] = []
    map_leaves(
        lambda leaf, _: found.extend([leaf] * is_packed(leaf)), (call.args, call.kwargs), "", is_packed
    )
    return found


def label(path: str, call: Call) -> str:
    """A path as the caller would write it."""
    if (position := positions_by_path(call).get(path)) is not None:
        return call.names[position]
    path = re.sub(r"^\[1\]\['(\w+)'\]", r"\1", path)
    return re.sub(r"^\[0\]\[(\d+)\]", r"argument \1", path)
