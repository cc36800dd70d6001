"""What a function does to its arguments, buffers and caches, and which of that is compared as output."""

import re
from dataclasses import dataclass, field, replace

import torch

from harness.backends.device_array import in_place
from harness.frontends.arguments import STATE
from harness.frontends.functions import Adapted, own_tensors, positions_by_path, tensors_by_path
from harness.frontends.recipes import unwrapped
from harness.frontends.references import unshared
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError, listed
from harness.model.tree import Packed, is_packed, map_leaves, slots_in


@dataclass
class Effects:
    # Paths of the tensors that it writes into, and of those that it puts into an argument.
    written: list[str] = field(default_factory=list)
    rebound: list[str] = field(default_factory=list)
    # Those of either kind that it also returns.
    returned: list[str] = field(default_factory=list)
    returns: bool = True
    # The shapes of what it returns.
    shapes: list[tuple[int, ...]] = field(default_factory=list)


def effects_of(fn: Adapted, call: Call) -> Effects:
    for wide in (False, True):
        attempt = call.with_arrays([widen(array) for array in call.arrays]) if wide else call
        args, kwargs = call.bind(own_tensors(attempt.with_wrt(())))
        given = tensors_by_path(args, kwargs)
        before = {path: in_place(unwrapped(each)[0]).copy() for path, each in given.items()}
        try:
            outputs = fn.but(eager=True).returned(args, kwargs)
        except Exception:
            continue
        after = tensors_by_path(args, kwargs)
        rebound = [path for path, each in after.items() if given.get(path) is not each]
        written = [path for path, each in given.items() if not _holds(each, before[path])]
        returned = [path for path in (*written, *rebound) if any(after.get(path) is each for each in outputs)]
        shapes = [tuple(getattr(each, "shape", ())) for each in outputs]
        return Effects(written, rebound, returned, bool(outputs), shapes)
    return Effects()


def _holds(tensor: torch.Tensor, values: Array) -> bool:
    return same_bits(in_place(unwrapped(tensor)[0]), values)


def with_effects(
    ours: Adapted, theirs: Adapted | None, call: Call, alone: bool, warnings: list[str]
) -> tuple[Adapted, Adapted | None, Call]:
    """Both sides, with what they change as further outputs. `theirs` is None too for a catalogue op."""
    packed = _packed_in(call)
    other = effects_of(theirs, call) if theirs else Effects()
    if not (call.mutates or packed or other.written):
        return ours, theirs, call
    positions, state = positions_by_path(call), set(slots_in(call.kwargs.get(STATE, {})))
    mine = effects_of(ours, call)
    # What both sides overwrite is meant to be overwritten.
    agreed = {positions[path] for path in other.written if path in mine.written} - set(slots_in(packed))
    shown = {positions[path] for path in other.written if path in mine.returned and path in other.returned}
    compared = {*call.mutates, *(agreed - shown)} - state
    declared = [path for path, at in positions.items() if at in compared]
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
    # A buffer or a cache is there to be written to. Anything else needs `mutates`, or the reference's word.
    stateful = state | set(call.pinned if alone else slots_in(packed))

    def changes(effects: Effects) -> list[str]:
        updated = [path for path in effects.written if positions[path] in stateful]
        return [path for path in (*updated, *effects.rebound) if path not in (*declared, *effects.returned)]

    lacking = {_state_path(name) for name in unshared(theirs, call)} if theirs else set()
    lent = {_state_path(name) for name in theirs.loans} if theirs else set()
    kept = [path for path in changes(other) if path not in lacking]
    kept = list(dict.fromkeys([*kept, *(path for path in changes(mine) if path in lent)]))
    if left := [label(path, call) for path in changes(mine) if path not in (*kept, *other.returned)]:
        warnings.append(f"the function updates {listed(left)}, and the reference does not: not compared")
    overwritten = {positions[path] for path in other.written if positions[path] in stateful - state}
    filled = not written_too and other.shapes == [call.arrays[positions[path]].shape for path in written]
    return (
        ours.but(written=written, kept=kept),
        theirs and theirs.but(written=written_too, kept=kept, fills=written if filled else ()),
        replace(call, mutates=tuple(sorted({*call.mutates, *overwritten}))),
    )


def _packed_in(call: Call) -> list[Packed]:
    found: list[Packed] = []
    map_leaves(
        lambda leaf, _: found.extend([leaf] * is_packed(leaf)), (call.args, call.kwargs), "", is_packed
    )
    return found


def _state_path(name: str) -> str:
    return f"[1][{STATE!r}][{name!r}]"


def label(path: str, call: Call) -> str:
    """A path as the caller would write it."""
    if (position := positions_by_path(call).get(path)) is not None:
        return call.names[position]
    path = re.sub(r"^\[1\]\['(\w+)'\]", r"\1", path)
    return re.sub(r"^\[0\]\[(\d+)\]", r"argument \1", path)
