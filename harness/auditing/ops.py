"""One call of an ATen op: run as it is, and judged on what it was given and what it gave."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from harness.auditing import dropout_masks, formulas, probes
from harness.auditing.blocks import Block
from harness.auditing.case_file import Signatures
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import Origins
from harness.auditing.places import Place
from harness.auditing.reading import (
    Worst,
    address,
    copied,
    special_layout,
    unobserved,
    unreadable,
    viewed,
    worst,
)
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import Given, Schema, signature, tensors_in
from harness.auditing.tally import Entry
from harness.auditing.verdicts import (
    OpCall,
    Verdict,
    allowed_precision,
    not_finite,
    not_judged,
    proves_nothing,
)
from harness.model.dtypes import Array
from harness.model.tree import map_leaves

# An input this small is copied first, in case the kernel spoils it.
_SMALL = 1 << 18
# Attention may pad it with infinity, and no formula reads it.
_PADDED = "logsumexp"
_EMPTY = "its tensors are empty"
# They move a NaN as they would any value, or say what becomes of one.
_DEFINED_AT_NAN = formulas.EXACT | set(
    "cat stack scatter gather index_copy index_select index_put where masked_fill nan_to_num nansum".split()
)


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

    def __init__(
        self, judge: Judge, schema: Schema, given: Given, place: Place, forwards: dropout_masks.Forwards
    ) -> None:
        self._judge, self._schema, self._given, self._forwards = judge, schema, given, forwards
        count = schema.length(given) if schema.listwise else 1
        self._parts = [self._part(place, at) for at in range(count)]
        self._copies: dict[int, Array] = {}
        self._problem = next(filter(None, map(unreadable, tensors_in(given))), None)
        self._hides_mask = dropout_masks.hides_mask(schema, given) and not self._problem
        self._forward: dropout_masks.Forward | None = None
        if self._hides_mask:
            self._forward = (
                forwards.of_backward(given) if "out" in given else dropout_masks.Forward(schema, given)
            )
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
        overwritten = worst([given.get(name) for name in schema.written if name not in schema.ignored(given)])
        return _Part(given, place, entry, key, judge.is_due(entry, key), overwritten)

    def finish(self, returned: Any, origins: Origins, signatures: Signatures) -> None:
        with unobserved():
            if self._forward and "out" not in self._given:
                self._forwards.add(self._forward, returned)
            for index, part in enumerate(self._parts):
                own = returned[index] if self._schema.listwise and returned else returned
                self._finish(part, returned, self._schema.results(part.given, own), origins, signatures)

    def _finish(
        self, part: _Part, returned: Any, results: list[Any], origins: Origins, signatures: Signatures
    ) -> None:
        schema, judge = self._schema, self._judge
        outputs = [results[at] for at in schema.compared(part.given, results)]
        read = [value for name, value in part.given.items() if name not in schema.unread]

        def held(numbers: bool = True) -> Worst:
            left_out = (*schema.ignored(part.given), *schema.written, _PADDED)
            kept = [value for name, value in part.given.items() if name not in left_out]
            return max(part.overwritten, worst(kept if numbers else list(tensors_in(kept))))

        # Whatever makes a NaN is judged, if its inputs are still there.
        if origins.follow(part.entry, part.place.lines, read, outputs, held) and not schema.written:
            part.due = part.due or judge.is_due(part.entry, (part.signature, "not finite"))
            judge.spend(part.entry, (part.signature, "not finite"))
        if not part.due or not outputs:
            return
        after_nan = schema.base not in _DEFINED_AT_NAN and held(numbers=False) >= Worst.INFINITY
        if after_nan and worst(outputs) >= Worst.INFINITY:
            judge.record(part.entry, part.place, not_finite())
            return
        if problem := self._problem or self._why_not(part.given, outputs):
            layout = next(filter(None, map(special_layout, tensors_in([self._given, outputs]))), None)
            verdict = replace(not_judged(problem), waived_as=layout and f"{layout} tensors")
            judge.record(part.entry, part.place, verdict)
            return
        call = self._call(part.given, results)
        if after_nan:
            # It absorbed the NaN or the infinity. Kernels may differ in how, so only agreement tells.
            verdict = self._verdict(call)
            judge.record(
                part.entry, part.place, verdict if verdict.outcome.status == "passed" else not_finite()
            )
            return
        if part.place.phase != "backward":
            signatures.add(schema, part.signature, call.whole.given, part.place.owner)
        verdict = self._verdict(call)
        if not verdict.repeats and len(self._parts) > 1:
            verdict = self._of_whole_lists(returned) or verdict
        copies_nothing = schema.base in formulas.EXACT and not any(each.numel() for each in outputs)
        if copies_nothing and verdict.outcome.status != "failed":
            # A copy of nothing has only a shape and a dtype, and those were compared.
            part.entry.add(proves_nothing(_EMPTY))
            return
        if probes.is_blank(call):
            verdict = verdict if verdict.outcome.status == "failed" else self._of_blank(part, call, verdict)
        else:
            if verdict.outcome.status == "inconclusive" and (given := probes.with_our_cotangent(call)):
                # The step's cancels, as in the gradient to a bias that a batch norm takes out again.
                verdict = self._probed(call, given, probes.OUR_COTANGENT)
            if verdict.outcome.status in ("passed", "failed") or verdict.final:
                judge.spend(part.entry, part.signature)
        judge.record(part.entry, part.place, verdict)

    def _decide(self, call: OpCall) -> Verdict:
        return dropout_masks.verdict(call, self._forward) if self._hides_mask else call.verdict()

    def _verdict(self, call: OpCall) -> Verdict:
        return self._judge.verdict(partial(self._decide, call))

    def _of_blank(self, part: _Part, call: OpCall, own: Verdict) -> Verdict:
        """Zeros in and zeros out say little about a kernel, so it is run on values of ours too."""
        judge, key = self._judge, (part.place.phase, part.signature)
        if probes.is_empty(call):
            return proves_nothing(_EMPTY)
        if key in judge.probed or own.final or (given := probes.filled(call)) is None:
            return own
        verdict = self._probed(call, given, probes.FILLED)
        if verdict.outcome.status == "passed":
            judge.probed.add(key)
        return verdict

    def _probed(self, call: OpCall, given: Given, how: str) -> Verdict:
        verdict = self._judge.verdict(lambda: self._decide(probes.run(call, given)))
        verdict.lines.append(how)
        return verdict

    def _why_not(self, given: Given, outputs: list[Any]) -> str | None:
        if given.get("dropout_p") and not self._hides_mask:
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
