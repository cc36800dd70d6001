"""The verdict on one call of the step, from the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from harness import engine
from harness.adapters import memory
from harness.adapters.randomness import random_state_kept
from harness.auditing import draws, formulas, references, screening
from harness.auditing.blocks import Block, blocks, corner, elements
from harness.auditing.recorded import NAME, Recorded, Rerun, call_of, compact
from harness.auditing.reshaping import assumption
from harness.auditing.schemas import Given, Schema
from harness.backends.torch_arrays import dtype_name
from harness.failures import store
from harness.failures.explain import explain
from harness.failures.record import finding_record, task_record
from harness.helpers.saving import PathLike
from harness.judge.task import DEFINED_OP
from harness.model.dtypes import FLOATS, Array, dtype_of
from harness.model.errors import one_line
from harness.model.failure import Failure
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.result import Outcome, Result
from harness.model.settings import Settings
from harness.oracles.catalogue import OpOracle

NOT_FINITE = "an input holds NaN or infinity already"
# The peak of judging a call, in bytes for each element that its reference holds.
_BYTES = 8 * 8


@dataclass
class Verdict:
    """ "passed", "failed", "inconclusive", or "skipped" for a call that was not judged."""

    outcome: Outcome
    reference: str = ""
    # For a failure: the task that was judged, and where in the call its tensors are. Without a task it is
    # neither diagnosed nor saved, as its inputs alone would not bring it back.
    task: engine.Task | None = None
    lines: list[str] = field(default_factory=list)
    # Whether running the kernel again shows the failure.
    repeats: bool = True
    # What follows the path in the call of `harness.replay`.
    replayed_with: str = "fn"
    # For a call that was not judged: whether no other call can make up for it, and whether a reference would.
    final: bool = False
    wants_reference: bool = False
    after_nan: bool = False
    # What `skip` knows such calls by, if the op's name would leave out too many others.
    waived_as: str | None = None


def not_judged(why: str, wants_reference: bool = False) -> Verdict:
    return Verdict(Outcome("skipped", why), final=True, wants_reference=wants_reference)


def proves_nothing(why: str) -> Verdict:
    """For a call whose values could show no fault. Another call of the op may."""
    return Verdict(Outcome("skipped", why))


def not_finite() -> Verdict:
    return Verdict(Outcome("skipped", NOT_FINITE), after_nan=True)


def against_formula(
    label: str, formula: Callable[..., Any], inputs: Any, outputs: Sequence[Array], name: str, **options: Any
) -> Verdict:
    """For results that no one kernel gave. `formula(inputs)` is in NumPy; `options` are those of an Op."""
    settings = Settings(("output",), precision=options.get("precision"), slack=options.get("slack", 1.0))
    call, op = call_of(label, [inputs], {}, ["x"]), Op(formula, label, FLOATS, options["exact"], False, ())
    dtype = dtype_of(outputs[0]).name
    task = engine.Task(
        label, label, dtype, call, Recorded(outputs), None, OpOracle(op, None), settings, DEFINED_OP
    )
    outcome = engine.recheck(task, Sample("output", call))
    return Verdict(outcome, name, final=outcome.status == "skipped")


@dataclass(frozen=True)
class OpKernel:
    """An op as a function that returns what is compared of all that it gives and overwrites."""

    schema: Schema
    op: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = self.schema.run(self.op, *args, **kwargs)
        return [results[at] for at in self.schema.compared(self.schema.given(args, kwargs), results)]


@dataclass(frozen=True, eq=False)
class OpCall:
    schema: Schema
    whole: Block
    positions: Sequence[int]
    backend: Rerun
    precision: str | None

    def verdict(self) -> Verdict:
        sample, parts = corner(self.schema, self.whole), list(blocks(self.schema, self.whole))
        if sample is self.whole:
            return self._of_blocks(parts)
        margins = [screening.cleared(self.schema, each) for each in parts]
        # The engine sees some of every call, since it alone checks the dtype and says what a pass proves.
        verdict = self._of_blocks(
            [each for each, margin in zip(parts, margins) if margin is None] or [sample]
        )
        if verdict.outcome.status == "inconclusive" and set(margins) != {None}:
            return self._of_blocks(parts)
        if verdict.outcome.status == "passed":
            verdict.outcome.margin = max(each or 0.0 for each in (verdict.outcome.margin, *margins))
        return verdict

    def _of_blocks(self, parts: Sequence[Block]) -> Verdict:
        total = Verdict(Outcome("passed"))
        for block in parts:
            verdict = self._of_block(block)
            if verdict.outcome.status == "failed":
                return self._traced(verdict, block)
            if verdict.outcome.status == "skipped":
                return verdict
            total = _joined(total, verdict) if total.reference else verdict
        return total

    def _of_block(self, block: Block) -> Verdict:
        needed = _BYTES * elements(self.schema, block)
        if needed > 1 << 28 and needed > memory.available_bytes():
            return not_judged("there is not enough memory to judge it")
        call = call_of(self.schema.label, *self.schema.arranged(block.given), self.schema.positional)
        kernel, backend = OpKernel(self.schema, self.schema.op), Recorded(block.outputs)
        settings = Settings(("output",), precision=self.precision)
        dtype = dtype_of(block.outputs[0]).name
        form, refusals = references.Form(self.schema, call, self.positions, block.outputs), []
        for name, oracle in references.oracles(form):
            task = engine.Task(
                call.op, str(self.schema.op), dtype, call, backend, kernel, oracle, settings, DEFINED_OP
            )
            outcome = engine.recheck(task, Sample("output", call))
            if outcome.status == "passed" and name == references.BY_PROPERTIES:
                outcome.sensitivity = draws.sensitivity(self.schema.base, block.outputs[-1], form.arguments)
            if outcome.status == "failed" and (doubt := references.doubt(form)):
                return not_judged(f"it differs from {name}, but {doubt}")
            if outcome.status != "skipped":
                return Verdict(outcome, name, task if outcome.status == "failed" else None)
            refusals.append(outcome.message)
            if error := next(iter(form.errors), None):
                # No lesser reference may cover for a formula: on another device there is none.
                if isinstance(error, formulas.NoAnswer):
                    return proves_nothing(str(error))
                return not_judged(f"the audit's own formula for it raised {one_line(error)}", True)
        return not_judged(refusals[0] if refusals else "it is random, and no properties are known for it")

    def _traced(self, verdict: Verdict, block: Block) -> Verdict:
        """The failure on the block alone or, if the kernel gets that right, on the whole call."""
        if formulas.KEPT in block.given:
            # Run again, it would draw another mask.
            return replace(verdict, task=None)
        verdict = self._rerun(verdict)
        if block is not self.whole:
            if not verdict.repeats and (whole := self._of_block(self.whole)).outcome.status == "failed":
                return self._rerun(whole)
            verdict.lines.append(f"this is the block {block.where} of shape {self.whole.outputs[0].shape}")
        return verdict

    def _rerun(self, verdict: Verdict) -> Verdict:
        assert verdict.task and verdict.outcome.finding
        call, finding = verdict.task.call, verdict.outcome.finding
        call = call.with_arrays(list(map(compact, call.arrays)))
        verdict.outcome.finding = replace(finding, sample=replace(finding.sample, call=call))
        verdict.task = replace(
            verdict.task, call=call, backend=self.backend, assume=assumption(self.schema, call)
        )
        verdict.repeats, verdict.replayed_with = repeats(verdict), f"torch.ops.{self.schema.op}"
        return verdict


def repeats(verdict: Verdict) -> bool:
    assert verdict.task and verdict.outcome.finding
    return engine.recheck(verdict.task, verdict.outcome.finding.sample).status == "failed"


def _joined(first: Verdict, second: Verdict) -> Verdict:
    """Two blocks of one call. One that proves nothing, such as rows of tiny values, spoils no other."""
    outcomes = [first.outcome, second.outcome]
    passed = [each for each in outcomes if each.status == "passed"] or outcomes
    sensitivities = [each.sensitivity for each in passed if each.sensitivity is not None]
    margin = max(each.margin or 0.0 for each in outcomes)
    outcome = replace(passed[0], margin=margin, sensitivity=min(sensitivities, default=None))
    outcome.allowances = sorted({name for each in outcomes for name in each.allowances})
    return Verdict(outcome, first.reference)


def explained(verdict: Verdict, heading: str, lines: Sequence[str], error_dir: PathLike | None) -> Result:
    """The usual message for a failure, under `heading`: diagnosed, shrunk and saved."""
    task, finding = verdict.task, verdict.outcome.finding
    failure = verdict.outcome.failure or Failure(verdict.outcome.message)
    failure = replace(failure, title=heading, place=lines, remarks=verdict.lines)
    if task is None or finding is None:
        return Result(heading, "", "", "", NAME, "", "failed", {"output": verdict.outcome}).fail(failure)
    if isinstance(task.backend, Rerun):
        task = replace(task, call=task.backend.placed(task.call))
    task = replace(task, id=heading)
    checks = {finding.sample.check: verdict.outcome}
    result = Result(heading, task.call.op, "", task.dtype, NAME, task.call.device, "failed", checks).fail(
        failure
    )
    if verdict.repeats:
        with random_state_kept([task.call.device]):
            explain(task, result, error_dir)
    else:
        result.remark("run again on the same inputs, it is right: a race, or state that the step left?")
        if error_dir is not None:
            record = task_record(task, result.message, None) | finding_record(finding)
            store.attach(record, result, Path(error_dir))
    if result.replay:
        command = result.replay.replace(", fn, reference=...)", f", {verdict.replayed_with})")
        result.replay = command
        result.amend(saved=command)
    return result


def allowed_precision(schema: Schema, given: Given, device: torch.device) -> str | None:
    """What an op with some float32 result may compute in. For a product, the user's own flags say."""
    base = schema.base
    if "rnn" in base and "input" in given and given["input"].element_size() == 2:
        # Its state goes from step to step in the input's dtype, whatever that of its gradients.
        return dtype_name(given["input"].dtype)
    cotangent = given.get("grad_out", given.get("grad_output"))
    if isinstance(cotangent, torch.Tensor) and cotangent.element_size() == 2:
        # As in `check`, a gradient is no finer than the cotangent that it comes from.
        return dtype_name(cotangent.dtype)
    kind = "conv" if "convolution" in base else "rnn" if "rnn" in base else "matmul"
    if kind == "matmul" and not base.endswith(("mm", "mv")) and "scaled_dot_product" not in base:
        return None
    backends: Any = torch.backends
    if device.type == "cuda":
        flags = [backends.cuda.matmul] if kind == "matmul" else [getattr(backends.cudnn, kind, None)]
        legacy = backends.cuda.matmul if kind == "matmul" else backends.cudnn
    else:
        flags, legacy = [getattr(backends.mkldnn, kind, None)] * (device.type in ("cpu", "xpu")), None
    chosen = getattr(flags[0], "fp32_precision", None) if flags else None
    if chosen is None and legacy is not None:
        chosen = "tf32" if legacy.allow_tf32 else None
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(chosen or "")
