"""Which of the arguments, buffers and caches that either side changes are compared as further outputs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from harness.adapters.torch.attempt import Attempt
from harness.adapters.torch.captures import CapturedTensor
from harness.adapters.torch.flat_function import FlatFunction
from harness.adapters.torch.paths import (
    STATE,
    label,
    numbers_by_path,
    positions_by_path,
    state_path,
    tensors_by_path,
    value_name,
)
from harness.adapters.torch.probe import Effects, Probe, effects_of, run_forward
from harness.adapters.torch.recipes import unwrapped
from harness.backends.torch_arrays import snapshot
from harness.judge.elements import identical
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.errors import UsageError, listed
from harness.model.tree import Slot, slots_in
from harness.oracles.native_run import NativeRun
from harness.variants.arguments import packed_in, plain_arguments, with_arguments
from harness.variants.histories import Session, living

# Owes a subject, given how to supply it and why it is not compared.
Owe = Callable[[str, str, str], None]
# It only counts calls, and few fused norms keep it.
_COUNTER = "num_batches_tracked"
# The ops with which Python code branches on a tensor's values.
_READING = ("_local_scalar_dense", "is_nonzero", "equal")


def with_effects(
    candidate: FlatFunction, reference: FlatFunction | None, attempt: Attempt, owe: Owe
) -> tuple[FlatFunction, FlatFunction | None, Call]:
    """Both sides, with what they change as further outputs. `reference` is None too for a catalogue op."""
    call, settings = attempt.call, attempt.settings
    for name in _own_updates(reference, call) if reference else ():
        owe(value_name(name), "give the function that buffer", "only the reference has and updates it")
    expected = _effects_on_any(reference, attempt) if reference else Effects()
    counters = [path for path in expected.counted if not settings.waives(value_name(label(path, call)))]
    if not (call.mutates or packed_in(call) or expected.changed or counters):
        return candidate, reference, call
    writes = _Writes(attempt, _effects_on_any(candidate, attempt), expected, owe)
    written, written_too = writes.arguments()
    kept = writes.state(candidate, reference)
    shapes = [call.arrays[writes.positions[path]].shape for path in written]
    fills = written if not written_too and expected.shapes == shapes else ()
    candidate = candidate.replace(written=written, kept=kept, counters=counters)
    reference = reference and reference.replace(
        written=written_too, kept=kept, counters=counters, fills=fills
    )
    call = replace(call, mutates=tuple(sorted(writes.mutates)))
    if reference and (kept or written_too) and not run_forward(reference, call, owns_its_state=True).error:
        return candidate.replace(owns_its_state=True), reference.replace(owns_its_state=True), call
    return candidate, reference, call


class _Writes:
    """The candidate's `actual` effects beside the reference's."""

    def __init__(self, attempt: Attempt, actual: Effects, expected: Effects, owe: Owe) -> None:
        call, settings, alone = attempt.call, attempt.settings, attempt.reference is None
        self._call, self._alone, self._owe = call, alone, owe
        self._actual, self._expected = actual, actual if alone else expected
        positions = self.positions = positions_by_path(call)
        state, packed = set(slots_in(call.kwargs.get(STATE, {}))), set(slots_in(packed_in(call)))
        # Buffers and caches are there to be written to. All else needs `mutates`, or the reference's word.
        self._stateful = state | (set(call.pinned) if alone else packed)
        self._waived = {path for path, at in positions.items() if settings.waives(value_name(call.names[at]))}
        # What the reference overwrites is meant to be overwritten.
        meant = [path for path in expected.written if path in actual.written or self._is_meant(path)]
        agreed = {positions[path] for path in meant if positions[path] not in state or path in actual.written}
        agreed -= packed
        both_return = set(expected.written) & set(actual.returned) & set(expected.returned)
        compared = {*call.mutates, *(agreed - {positions[path] for path in both_return})} - state
        unwaived = [path for path in positions if path not in self._waived]
        self._declared = [path for path in unwaived if positions[path] in compared]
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
        lacking = set(map(state_path, reference.unshared(self._call) if reference else ()))
        shared = set(map(state_path, reference.substitutions if reference else ()))
        updated = self._updated(self._actual)
        kept = [path for path in self._updated(self._expected) if path not in lacking]
        kept = list(dict.fromkeys([*kept, *(path for path in updated if path in shared)]))
        scratch = [state_path(name) for name, own in candidate.captured.items() if not _is_state(own)]
        settled = {*kept, *self._expected.returned, *scratch}
        left = [label(path, self._call) for path in updated if path not in settled]
        for name in left:
            reason = f"the function updates {listed(left)}, and the reference does not"
            self._owe(value_name(name), "give a reference that does", reason)
        return kept

    def _updated(self, effects: Effects) -> list[str]:
        written = [path for path in effects.written if self.positions[path] in self._stateful]
        elsewhere = (*self._declared, *self._waived, *effects.returned)
        return [path for path in (*written, *effects.rebound) if path not in elsewhere]


def advanced(fn: FlatFunction, call: Call) -> tuple[Sequence[Array], Call | None]:
    """Its outputs, and the call with the state that it leaves. None if a Call cannot hold all of that."""
    stored: list[object] = []

    def history(session: Session) -> list[Any]:
        outputs = session.judged()
        stored.extend(session.stored)
        return outputs

    with living(history, fn) if fn.forgets else nullcontext():
        run = NativeRun(fn, call.with_wrt(())).run()
    # A plain number may mirror a buffer.
    if run.outputs is None or any(isinstance(value, int | float) for value in stored):
        return run.values, None
    after, arrays = tensors_by_path(run.args, run.kwargs), list(call.arrays)
    for path, at in positions_by_path(call).items():
        if at in call.mutates and path in after:
            arrays[at] = snapshot(unwrapped(after[path])[0])
    if identical(arrays, call.arrays) or any(
        (a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(arrays, call.arrays)
    ):
        return run.values, None
    numbers = numbers_by_path(run.args, run.kwargs)
    counters = {label(path, call): numbers[path] for path in fn.counters if path in numbers}
    if counters.keys() - plain_arguments(call).keys():
        return run.values, None
    return run.values, with_arguments(call.with_arrays(arrays), counters)


class LateWrites:
    """Finds the variants on which a side changes more than on the example, as a running maximum may."""

    def __init__(self, candidate: Probe, reference: Probe | None) -> None:
        self.calls: list[Call] = []
        self._example = candidate.call
        # For each side that is watched, the paths that it is known to change.
        self._known: dict[FlatFunction, set[str] | None] = {}
        if reference is None:
            return
        # A count of calls may say when a step writes.
        may_branch = bool(plain_arguments(candidate.call, [bool, int] if candidate.fn.written else [bool]))
        if any(captured.role == "buffer" for captured in reference.fn.captured.values()):
            self._known = {reference.fn: None, candidate.fn: None}
        elif may_branch or not reference.log.names.isdisjoint(_READING):
            # A write of the function's alone into an input is a failure already.
            self._known = {reference.fn: None}

    def __call__(self, call: Call) -> None:
        for fn, known in self._known.items():
            known = set(effects_of(fn, self._example).changed) if known is None else known
            self._known[fn] = known.union(effects_of(fn, call).changed)
            if self._known[fn] != known:
                self.calls.append(call)


def _effects_on_any(fn: FlatFunction, attempt: Attempt) -> Effects:
    total = effects_of(fn, attempt.call)
    for effects in (effects_of(fn, variant) for variant in attempt.writing):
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
    arrays = [*call.arrays, *(snapshot(buffer.tensor) for buffer in own.values())]
    extended = replace(call, kwargs=call.kwargs | {STATE: call.kwargs.get(STATE, {}) | slots}, arrays=arrays)
    private = [buffer for buffer in reference.private if buffer not in own.values()]
    substitutions = {**reference.substitutions, **{name: [buffer] for name, buffer in own.items()}}
    effects = effects_of(reference.replace(substitutions=substitutions, private=private), extended)
    return [buffer.name for name, buffer in own.items() if state_path(name) in effects.changed]
