"""One call of an ATen op: run as it is, and judged on what it was given and what it gave."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from harness.auditing import formulas
from harness.auditing.blocks import Block
from harness.auditing.case_file import Signatures
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import NOT_FINITE, Origins
from harness.auditing.places import Place
from harness.auditing.reading import Worst, address, copied, unobserved, unreadable, viewed, worst
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import Given, Schema, signature, tensors_in
from harness.auditing.tally import Entry
from harness.auditing.verdicts import OpCall, Verdict, allowed_precision, not_judged
from harness.model.dtypes import Array
from harness.model.tree import map_leaves

# An input this small is copied first, in case the kernel spoils it.
_SMALL = 1 << 18
# They move a NaN as they would any value.
_MOVING = formulas.EXACT | {"cat", "stack", "scatter", "gather", "index_copy", "index_select", "index_put"}


@dataclass(eq=False)
class _Part:
    """A call, or that of one tensor of a listwise call."""

    given: Given
    place: Place
    entry: Entry
    signature: Hashable
    due: bool
    # The worst value in what it reads and overwrites, beforehand.
    overwritten: Worst


class ObservedOp:
    """Made before the kernel runs; `finish` is called after it."""

    def __init__(self, judge: Judge, schema: Schema, given: Given, place: Place) -> None:
        self._judge, self._schema, self._given = judge, schema, given
        count = schema.length(given) if schema.listwise else 1
        self._parts = [self._part(place, at) for at in range(count)]
        self._copies: dict[int, Array] = {}
        self._problem = next(filter(None, map(unreadable, tensors_in(given))), None)
        if any(part.due for part in self._parts) and not self._problem:
            written = set(map(address, tensors_in([given.get(name) for name in schema.written])))
            for each in tensors_in(given):
                if each.numel() <= _SMALL or address(each) in written:
                    self._copies[id(each)] = copied(each)

    def _part(self, place: Place, index: int) -> _Part:
        schema, judge = self._schema, self._judge
        given = schema.element(self._given, index) if schema.listwise else self._given
        if place.phase == "optimizer":
            place = judge.places.updating(place, given, index)
        entry, key = judge.tally.count(place, schema.label), (schema.op, signature(given))
        overwritten = worst([given.get(name) for name in schema.written if name not in schema.unread])
        return _Part(given, place, entry, key, judge.is_due(entry, key), overwritten)

    def finish(self, returned: Any, origins: Origins, signatures: Signatures) -> None:
        with unobserved():
            for index, part in enumerate(self._parts):
                own = returned[index] if self._schema.listwise and returned else returned
                self._finish(part, returned, self._schema.results(part.given, own), origins, signatures)

    def _finish(
        self, part: _Part, returned: Any, results: list[Any], origins: Origins, signatures: Signatures
    ) -> None:
        schema, judge = self._schema, self._judge
        outputs = [results[at] for at in schema.compared(part.given, results)]
        read = [value for name, value in part.given.items() if name not in schema.unread]

        def held() -> Worst:
            kept = [v for k, v in part.given.items() if k not in schema.unread and k not in schema.written]
            return max(part.overwritten, worst(kept))

        # Whatever makes a NaN is judged, if its inputs are still there.
        if origins.follow(part.entry, part.place.lines, read, outputs, held) and not schema.written:
            part.due = part.due or judge.is_due(part.entry, (part.signature, "not finite"))
            judge.spend(part.entry, (part.signature, "not finite"))
        if not part.due:
            return
        if schema.base not in _MOVING and held() >= Worst.INFINITY:
            judge.record(part.entry, part.place, not_judged(NOT_FINITE))
            return
        judge.spend(part.entry, part.signature)
        if problem := self._problem or self._why_not(part.given, outputs):
            judge.record(part.entry, part.place, not_judged(problem))
            return
        call = self._call(part.given, results)
        if part.place.phase != "backward":
            signatures.add(schema, part.signature, call.whole.given, part.place.owner)
        verdict = judge.verdict(call.verdict)
        if not verdict.repeats and len(self._parts) > 1:
            verdict = self._of_whole_lists(returned) or verdict
        judge.record(part.entry, part.place, verdict)

    def _why_not(self, given: Given, outputs: list[Any]) -> str | None:
        if not outputs or not all(map(torch.is_tensor, outputs)):
            return "it gives no tensor"
        if given.get("dropout_p"):
            return "it applies a dropout mask that it does not show"
        return next(filter(None, map(unreadable, outputs)), None)

    def _call(self, given: Given, results: list[Any]) -> OpCall:
        def before(leaf: Any, _: str) -> Any:
            if isinstance(leaf, torch.Generator):
                return None
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return self._copies[id(leaf)] if id(leaf) in self._copies else viewed(leaf)

        positions = self._schema.compared(given, results)
        outputs = [results[at] for at in positions]
        block = Block(map_leaves(before, given), list(map(viewed, outputs)))
        devices = [each.device for each in tensors_in(given)]
        device = next(
            (each for each in (*devices, outputs[0].device) if each.type != "cpu"), outputs[0].device
        )
        elsewhere = tuple((at, str(each)) for at, each in enumerate(devices) if each != device)
        precision = (
            allowed_precision(self._schema, given, device)
            if any(each.dtype == torch.float32 for each in outputs)
            else None
        )
        return OpCall(self._schema, block, positions, Rerun(str(device), elsewhere), precision)

    def _of_whole_lists(self, returned: Any) -> Verdict | None:
        """A kernel that is right for one tensor alone may be wrong for its place in the list."""
        call = self._call(self._given, self._schema.results(self._given, returned))
        verdict = self._judge.verdict(call.verdict)
        return verdict if verdict.outcome.status == "failed" else None
