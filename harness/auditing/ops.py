"""One call of an ATen op: run as it is, and judged on what it was given and what it gave."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.auditing import dropout_masks, formulas, probes
from harness.auditing.blocks import OpCall
from harness.auditing.call_sites import CallSite
from harness.auditing.op_verdicts import judge, run_on
from harness.auditing.reading import Worst, address, copied, first_unreadable, special_layout, viewed, worst
from harness.auditing.recorded import Rerun
from harness.auditing.schemas import Given, Schema, signature, tensors_in
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import EMPTY, Verdict, not_finite, not_judged, proves_nothing
from harness.auditing.watchers import Watchers
from harness.model.dtypes import Array
from harness.model.tree import map_leaves

# An input this small is copied first, in case the kernel spoils it.
_SMALL = 1 << 18
# Attention may pad it with infinity, and no formula reads it.
_PADDED = "logsumexp"
# No reference knows these arguments of CUDA's attention and RNNs.
_UNKNOWN = ("alibi_slopes", "block_table", "q_descale", "k_descale", "v_descale", "proj_size")
# They move a NaN as they would any value, or say what becomes of one.
_DEFINED_AT_NAN = formulas.EXACT | set(
    "cat stack scatter gather index_copy index_select index_put where masked_fill nan_to_num nansum".split()
)


@dataclass(eq=False)
class _Part:
    """A call, or that of one tensor of a listwise call."""

    given: Given
    counted: CountedCall
    due: bool
    # The worst value in what it reads and overwrites, beforehand.
    overwritten: Worst


class ObservedOp:
    """Made before the kernel runs; `finish` is called after it."""

    def __init__(self, watchers: Watchers, schema: Schema, given: Given, site: CallSite) -> None:
        self._watchers, self._scheduler = watchers, watchers.scheduler
        self._schema, self._given = schema, given
        self._parts = [self._part(site, at, part) for at, part in enumerate(schema.elements(given))]
        self._problem = first_unreadable(given)
        self._hides_mask = dropout_masks.hides_mask(schema, given) and not self._problem
        self._forward = watchers.forwards.of(schema, given) if self._hides_mask else None
        self._copies: dict[int, Array] = {}
        if any(part.due for part in self._parts) and not self._problem:
            # The backward of cuDNN's RNN overwrites its `reserve`, though the schema does not admit it.
            written = set(map(address, tensors_in([schema.overwritten(given), given.get("reserve")])))
            for tensor in tensors_in(given):
                if tensor.numel() <= _SMALL or address(tensor) in written:
                    self._copies[id(tensor)] = copied(tensor)

    def _part(self, site: CallSite, index: int, given: Given) -> _Part:
        schema, scheduler = self._schema, self._scheduler
        site = scheduler.sites.by_parameter(site, given, index)
        counted = scheduler.count(site, schema.label, (schema.op, signature(given)))
        overwritten = worst([given.get(name) for name in schema.written if name not in schema.ignored(given)])
        return _Part(given, counted, scheduler.is_due(counted), overwritten)

    def finish(self, returned: Any) -> None:
        if self._forward and "out" not in self._given:
            self._watchers.forwards.add(self._forward, returned)
        for index, part in enumerate(self._parts):
            own = returned[index] if self._schema.listwise and returned else returned
            if verdict := self._of_part(part, returned, self._schema.results(part.given, own)):
                self._scheduler.record(part.counted, verdict)

    def _of_part(self, part: _Part, returned: Any, results: list[Any]) -> Verdict | None:
        schema, scheduler, given = self._schema, self._scheduler, part.given
        outputs = [results[at] for at in schema.compared(given, results)]
        left_out = (*schema.ignored(given), *schema.written, _PADDED)
        kept = [value for name, value in given.items() if name not in left_out]
        is_origin = self._watchers.origins.follow(
            part.counted, schema.read(given), outputs, lambda: max(part.overwritten, worst(kept))
        )
        # Whatever makes a NaN is judged, if its inputs are still there.
        if is_origin and not schema.written:
            making_nan = part.counted._replace(signature=(part.counted.signature, "not finite"))
            part.due = part.due or scheduler.is_due(making_nan)
            scheduler.spend(making_nan)
        if not part.due or not outputs:
            return None
        held = 0 if schema.base in _DEFINED_AT_NAN else max(part.overwritten, worst(list(tensors_in(kept))))
        after_nan = held >= Worst.INFINITY
        if after_nan and worst(outputs) >= Worst.INFINITY:
            return not_finite()
        if problem := self._problem or self._why_not(given, outputs):
            layout = next(filter(None, map(special_layout, tensors_in([self._given, outputs]))), None)
            return replace(not_judged(problem), waived_as=layout and f"{layout} tensors")
        call = self._call(given, results)
        if after_nan:
            # It absorbed the NaN or the infinity. Kernels may differ in how, so only agreement tells.
            verdict = scheduler.verdict(self._decide, call)
            return verdict if verdict.passed else not_finite()
        return self._of_finite(part.counted, call, returned)

    def _of_finite(self, counted: CountedCall, call: OpCall, returned: Any) -> Verdict | None:
        schema, scheduler = self._schema, self._scheduler
        if counted.site.phase != "backward":
            self._watchers.signatures.add(schema, counted.signature, call.given, counted.site.owner)
        verdict = scheduler.verdict(self._decide, call)
        if not verdict.repeats and len(self._parts) > 1:
            # A kernel that is right for one tensor alone may be wrong for its place in the list.
            whole = scheduler.verdict(judge, self._call(self._given, schema.results(self._given, returned)))
            verdict = whole if whole.failed else verdict
        if schema.base in formulas.EXACT and not (verdict.failed or any(y.size for y in call.outputs)):
            # A copy of nothing has only a shape and a dtype. Those were compared, so nothing is owed.
            counted.entry.add(proves_nothing(EMPTY))
            return None
        if probes.is_blank(call):
            return verdict if verdict.failed else self._of_blank(counted, call, verdict)
        if verdict.outcome.status == "inconclusive" and (given := probes.with_our_cotangent(call)):
            # The step's cotangent cancels, as in the gradient to a bias that a batch norm takes out again.
            verdict = self._probed(call, given).remarking(probes.OUR_COTANGENT)
        if verdict.passed or verdict.failed or verdict.final:
            scheduler.spend(counted)
        return verdict

    def _of_blank(self, counted: CountedCall, call: OpCall, own: Verdict) -> Verdict:
        """Zeros in and zeros out say little about a kernel, so it is run on values of ours too."""
        key = counted.site.phase, counted.signature
        if probes.is_empty(call):
            return proves_nothing(EMPTY)
        if key in self._watchers.probed or own.final or (given := probes.filled(call)) is None:
            return own
        if (verdict := self._probed(call, given)).passed:
            self._watchers.probed.add(key)
        return verdict.remarking(probes.FILLED)

    def _decide(self, call: OpCall) -> Verdict:
        return dropout_masks.verdict(call, self._forward) if self._hides_mask else judge(call)

    def _probed(self, call: OpCall, given: Given) -> Verdict:
        return self._scheduler.verdict(lambda: self._decide(run_on(call, given)))

    def _why_not(self, given: Given, outputs: list[Any]) -> str | None:
        between_layers = given.get("dropout") and given.get("train") and given.get("num_layers", 1) > 1
        if between_layers or (given.get("dropout_p") and not self._hides_mask):
            return "it applies a dropout mask that it does not show"
        if unknown := [name for name in _UNKNOWN if torch.is_tensor(given.get(name)) or given.get(name)]:
            return f"no reference for it takes {unknown[0]}"
        return first_unreadable(outputs)

    def _call(self, given: Given, results: list[Any]) -> OpCall:
        def before(leaf: Any, _: str) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self._copies[id(leaf)] if id(leaf) in self._copies else viewed(leaf)
            return None if isinstance(leaf, torch.Generator) else leaf

        positions = self._schema.compared(given, results)
        outputs = [results[at] for at in positions]
        arrays, backend = list(map(viewed, outputs)), Rerun.beside(list(tensors_in(given)), outputs[0])
        has_float32 = any(output.dtype == torch.float32 for output in outputs)
        precision = self._schema.allowed_precision(given, backend.device) if has_float32 else None
        return OpCall(self._schema, map_leaves(before, given), positions, arrays, backend, precision)
