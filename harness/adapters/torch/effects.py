"""Which of the arguments, buffers and caches that either side changes are compared as further outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.adapters.torch.captures import CapturedTensor
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import STATE, label, positions_by_path, state_path, value_name
from harness.adapters.torch.probe import Effects, effects_of
from harness.adapters.torch.references import unshared
from harness.backends.torch_arrays import snapshot
from harness.model.call import Call
from harness.model.errors import UsageError, listed
from harness.model.settings import Settings
from harness.model.tree import Packed, Slot, is_packed, map_leaves, slots_in

# Owes a subject, given how to supply it and why it is not compared.
Owe = Callable[[str, str, str], None]
# It only counts calls, and few fused norms keep it.
_COUNTER = "num_batches_tracked"


def with_effects(
    candidate: FlatFunction,
    reference: FlatFunction | None,
    call: Call,
    alone: bool,
    settings: Settings,
    owe: Owe,
    writing: Sequence[Call],
) -> tuple[FlatFunction, FlatFunction | None, Call]:
    """Both sides, with what they change as further outputs. `reference` is None too for a catalogue op.

    `writing` are variants on which they change more than on the example.
    """
    for name in _own_updates(reference, call) if reference else ():
        owe(value_name(name), "give the function that buffer", "only the reference has and updates it")
    expected = _effects_on_any(reference, call, writing) if reference else Effects()
    counters = [path for path in expected.counted if not settings.waives(value_name(label(path, call)))]
    if not (call.mutates or _packed_in(call) or expected.changed or counters):
        return candidate, reference, call
    writes = _Writes(call, _effects_on_any(candidate, call, writing), expected, alone, settings, owe)
    written, written_too = writes.arguments()
    kept = writes.state(candidate, reference)
    shapes = [call.arrays[writes.positions[path]].shape for path in written]
    fills = written if not written_too and expected.shapes == shapes else ()
    return (
        candidate.replace(written=written, kept=kept, counters=counters),
        reference and reference.replace(written=written_too, kept=kept, counters=counters, fills=fills),
        replace(call, mutates=tuple(sorted(writes.mutates))),
    )


class _Writes:
    """The candidate's `actual` effects beside the reference's."""

    def __init__(
        self, call: Call, actual: Effects, expected: Effects, alone: bool, settings: Settings, owe: Owe
    ) -> None:
        self._call, self._alone, self._owe = call, alone, owe
        self._actual, self._expected = actual, actual if alone else expected
        positions = self.positions = positions_by_path(call)
        state, packed = set(slots_in(call.kwargs.get(STATE, {}))), set(slots_in(_packed_in(call)))
        # Buffers and caches are there to be written to. All else needs `mutates`, or the reference's word.
        self._stateful = state | (set(call.pinned) if alone else packed)
        self._waived = {path for path, at in positions.items() if settings.waives(value_name(call.names[at]))}
        # What the reference overwrites is meant to be overwritten.
        meant = [path for path in expected.written if path in actual.written or self._is_meant(path)]
        agreed = {positions[path] for path in meant if positions[path] not in state or path in actual.written}
        agreed -= packed
        both_return = (
            path for path in expected.written if path in actual.returned and path in expected.returned
        )
        compared = {*call.mutates, *(agreed - {positions[path] for path in both_return})} - state
        self._declared = [
            path for path, at in positions.items() if at in compared and path not in self._waived
        ]
        overwritten = {positions[path] for path in self._expected.written} & (self._stateful - state)
        self.mutates = {*call.mutates, *agreed, *overwritten}

    def _is_meant(self, path: str) -> bool:
        """For an argument that only the reference writes into."""
        if path in self._waived:
            return False
        if self._actual.written or path not in self._expected.returned:
            return True
        # It may be the same function, written out of place.
        if self.positions[path] not in (*self._call.mutates, *self._stateful):
            reason = "the reference returns its result there, and the function leaves it as it was"
            remedy = "name it in `mutates` if it is meant to change"
            self._owe(value_name(label(path, self._call)), remedy, reason)
        return False

    def arguments(self) -> tuple[list[str], list[str]]:
        """Paths of the arguments that are read after the candidate's call, and after the reference's."""
        actual, expected, declared = self._actual, self._expected, self._declared
        if self._alone:
            return declared, declared
        if written_too := [path for path in declared if path in expected.changed]:
            return written_too, written_too
        if expected.shapes == []:
            if declared and actual.shapes == [] and not expected.written:
                raise UsageError(
                    "the reference returns no tensor, and changes no argument that `mutates` names"
                )
            return [], []
        # Against a reference that writes nothing, a function that returns nothing answers in its arguments.
        # So does one that returns fewer results than the reference, by just as many as it updates.
        fewer = len(expected.shapes or ()) == len(actual.shapes or ()) + len(declared)
        return declared if actual.shapes == [] or fewer else [], []

    def state(self, candidate: FlatFunction, reference: FlatFunction | None) -> list[str]:
        """Paths of the buffers and caches that are read after both calls. The candidate's others are owed."""
        lacking = set(map(state_path, unshared(reference, self._call) if reference else ()))
        shared = set(map(state_path, reference.substitutions if reference else ()))
        updated = self._updated(self._actual)
        kept = [path for path in self._updated(self._expected) if path not in lacking]
        kept = list(dict.fromkeys([*kept, *(path for path in updated if path in shared)]))
        scratch = [state_path(name) for name, own in candidate.substitutions.items() if not _is_state(own[0])]
        left = [
            label(path, self._call)
            for path in updated
            if path not in (*kept, *self._expected.returned, *scratch)
        ]
        for name in left:
            reason = f"the function updates {listed(left)}, and the reference does not"
            self._owe(value_name(name), "give a reference that does", reason)
        return kept

    def _updated(self, effects: Effects) -> list[str]:
        written = [path for path in effects.written if self.positions[path] in self._stateful]
        elsewhere = (*self._declared, *self._waived, *effects.returned)
        return [path for path in (*written, *effects.rebound) if path not in elsewhere]


def _effects_on_any(fn: FlatFunction, call: Call, others: Sequence[Call]) -> Effects:
    total = effects_of(fn, call)
    for effects in (effects_of(fn, other) for other in others):
        total.written = list(dict.fromkeys([*total.written, *effects.written]))
        total.rebound = list(dict.fromkeys([*total.rebound, *effects.rebound]))
    return total


def _is_state(captured: CapturedTensor) -> bool:
    return captured.persistent and not captured.name.endswith(_COUNTER)


def _own_updates(reference: FlatFunction, call: Call) -> list[str]:
    """The reference's buffers that it updates, and that the function has nothing for."""
    own = {f"{buffer.name}'": buffer for buffer in reference.private if _is_state(buffer)}
    if not own:
        return []
    slots = {name: Slot(at) for at, name in enumerate(own, len(call.arrays))}
    extended = replace(
        call,
        kwargs=call.kwargs | {STATE: call.kwargs.get(STATE, {}) | slots},
        arrays=[*call.arrays, *(snapshot(buffer.tensor) for buffer in own.values())],
    )
    private = [buffer for buffer in reference.private if buffer not in own.values()]
    substitutions = {**reference.substitutions, **{name: [buffer] for name, buffer in own.items()}}
    effects = effects_of(reference.replace(substitutions=substitutions, private=private), extended)
    return [buffer.name for name, buffer in own.items() if state_path(name) in effects.changed]


def _packed_in(call: Call) -> list[Packed]:
    leaves: list[Packed] = []
    map_leaves(lambda leaf, _: leaves.append(leaf), (call.args, call.kwargs), "", is_packed)
    return list(filter(is_packed, leaves))
