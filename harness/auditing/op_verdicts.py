"""The verdict on one call of an ATen op, block by block, against the first reference that takes it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness import engine
from harness.adapters import memory
from harness.auditing import bindings, draws, formulas, references
from harness.auditing.blocks import OpCall, blocks, corner
from harness.auditing.recorded import Recorded
from harness.auditing.schemas import Given, Schema, flat
from harness.auditing.verdicts import Verdict, largest, merged, not_judged, proves_nothing
from harness.judge.task import DEFINED_OP
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of
from harness.model.errors import one_line
from harness.model.finding import Sample
from harness.model.layouts import copy_with_layout, is_plain, view_into
from harness.model.settings import Settings

# The peak of judging a call, in bytes for each element that its reference holds.
_BYTES = 8 * 8


@dataclass(frozen=True)
class OpKernel:
    """An op as a function that returns what is compared of all that it gives and overwrites."""

    schema: Schema
    op: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = self.schema.run(self.op, *args, **kwargs)
        return [results[at] for at in self.schema.compared(self.schema.given(args, kwargs), results)]


def judge(call: OpCall) -> Verdict:
    parts = list(blocks(call))
    if (sample := corner(parts[0])) is call:
        return _of_blocks(call, parts)
    margins = list(map(references.screened, parts))
    doubtful = [block for block, margin in zip(parts, margins) if margin is None]
    # The engine sees some of every call, since it alone checks the dtype and says what a pass proves.
    verdict = _of_blocks(call, doubtful or [sample])
    if verdict.outcome.status == "inconclusive" and len(doubtful) < len(parts):
        return _of_blocks(call, parts)
    if verdict.passed:
        verdict.outcome.margin = largest(verdict.outcome.margin, *margins)
    return verdict


def run_on(call: OpCall, given: Given) -> OpCall:
    """The call that its kernel makes of other arguments."""
    flattened = replace(call, given=given).flattened
    scratch = flattened.with_arrays(list(map(copy_with_layout, flattened.arrays)))
    outputs = call.backend.forward(OpKernel(call.schema, call.schema.op), scratch).outputs
    return replace(call, given=given, outputs=list(map(np.asarray, outputs)))


def tasks(call: OpCall, backend: Any, fn: Any, settings: Settings) -> Iterator[tuple[str, engine.Task]]:
    """A task for each reference of the op, best first, with the reference's name."""
    names, kernel = (call.schema.label, str(call.schema.op), call.dtype.name), OpKernel(call.schema, fn)
    for name, oracle in references.oracles(call):
        yield name, engine.Task(*names, call.flattened, backend, kernel, oracle, settings, DEFINED_OP)


def _of_blocks(whole: OpCall, parts: Sequence[OpCall]) -> Verdict:
    verdicts = []
    for block in parts:
        verdicts.append(verdict := _of_block(block))
        if verdict.failed:
            return _traced(verdict, block, whole)
        if verdict.outcome.status == "skipped":
            return verdict
    return merged(verdicts)


def _of_block(block: OpCall) -> Verdict:
    schema, needed = block.schema, _BYTES * block.size
    if needed > 1 << 28 and needed > memory.available_bytes():
        return not_judged("there is not enough memory to judge it")
    settings, refusals = Settings(("output",), precision=block.precision), []
    for name, task in tasks(block, Recorded(block.outputs), schema.op, settings):
        outcome = engine.recheck(task, Sample("output", task.call))
        if outcome.status == "passed" and name == references.BY_PROPERTIES:
            outcome.sensitivity = draws.sensitivity(block)
        if outcome.status == "failed" and (doubt := references.doubt(block)):
            return not_judged(f"it differs from {name}, but {doubt}")
        if outcome.status != "skipped":
            return Verdict(outcome, name, task if outcome.status == "failed" else None)
        refusals.append(outcome.message)
        # No lesser reference may cover for a formula: on another device there is none.
        for error in block.errors:
            if isinstance(error, formulas.NoAnswer):
                return proves_nothing(str(error))
            return not_judged(f"the audit's own formula for it raised {one_line(error)}", True)
    return not_judged(refusals[0] if refusals else "it is random, and no properties are known for it")


def _traced(verdict: Verdict, block: OpCall, whole: OpCall) -> Verdict:
    """The failure on the block alone or, if the kernel gets that right, on the whole call."""
    if formulas.KEPT in block.given:
        # Run again, it would draw another mask.
        return replace(verdict, task=None)
    verdict = _rerun(verdict, block)
    if block is whole:
        return verdict
    if not verdict.repeats and (of_whole := _of_block(whole)).failed:
        return _rerun(of_whole, whole)
    where = ", ".join(f"{first}:{first + size}" for first, size in zip(block.start, block.outputs[0].shape))
    return verdict.remarking(f"this is the block [{where}] of shape {whole.outputs[0].shape}")


def _rerun(verdict: Verdict, block: OpCall) -> Verdict:
    task, finding = verdict.task, verdict.outcome.finding
    assert task and finding
    call = task.call.with_arrays(list(map(_compact, task.call.arrays)))
    verdict.outcome.finding = replace(finding, sample=replace(finding.sample, call=call))
    task = replace(task, call=call, backend=block.backend, assume=_assumption(block.schema, call))
    return verdict.rerun(task, f"torch.ops.{block.schema.op}")


def _compact(array: Array) -> Array:
    """A slice of a large tensor in a buffer of its own, with its axes in the same order."""
    base = array.base
    if is_plain(array) or (isinstance(base, np.ndarray) and base.ndim == 1 and base.size < 1 << 18):
        return array
    strides = [stride // array.itemsize for stride in np.empty_like(array).strides]
    view = view_into(np.empty(array.size, array.dtype), array.shape, strides, 0)
    view[...] = array
    return view


def _assumption(schema: Schema, example: Call) -> Callable[[Call], bool] | None:
    """Which inputs an op may be run on while its failure is shrunk. None if its reference refuses bad ones.

    Many ATen ops trust their caller, and read out of bounds if shapes do not fit. That must not take the
    user's process down.
    """
    given = schema.given(*example.bind(example.arrays))
    if torch.Tag.pointwise in schema.op.tags or bindings.bound(schema, schema.arguments(given)):
        return None
    # An integer tensor may be an index or a workspace, which fits only the tensors that it was made for.
    # cuDNN's RNN reads its weights from `weight_buf`, and so from another array than its reference does.
    opaque = [at for at, x in enumerate(example.arrays) if x.dtype.kind in "iu" or "weight_buf" in given]
    named = {size for size in flat(list(given.values())) if type(size) is int and size > 1}
    before = [size for array in example.arrays for size in array.shape]

    def holds(call: Call) -> bool:
        pairs = list(zip(example.arrays, call.arrays, strict=True))
        if (call.args, call.kwargs) != (example.args, example.kwargs):
            return False
        if opaque:
            alike = all((old.shape, dtype_of(old)) == (new.shape, dtype_of(new)) for old, new in pairs)
            return alike and all(np.array_equal(*pairs[at]) for at in opaque)
        if any(old.ndim != new.ndim for old, new in pairs):
            return False
        changes = set(zip(before, (size for array in call.arrays for size in array.shape)))
        return len(changes) == len(set(before)) and all(old == new for old, new in changes if old in named)

    return holds
