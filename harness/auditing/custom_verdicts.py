"""The verdict on custom code as a whole: an `autograd.Function`, a custom op or a compiled region."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from harness import engine, torch_private
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import task_for
from harness.adapters.torch.probe import Probe
from harness.auditing import probes
from harness.auditing.custom_kernel import CustomKernel
from harness.auditing.effects import Effects
from harness.auditing.recorded import CustomBackend, RecordedCustom
from harness.auditing.scheduler import Scheduler
from harness.auditing.state import State
from harness.auditing.tally import CountedCall
from harness.auditing.verdicts import Verdict, merged, not_judged, proves_nothing
from harness.backends.protocol import Arrays
from harness.judge.observing import draw_cotangents
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.settings import Settings
from harness.oracles.native_run import own_tensors

GIVEN, OWN = "the given reference", "its own forward"
Decide = Callable[["CustomCall"], Verdict]
_ON_PURPOSE = "if it is on purpose not the derivative, give a reference, or leave it out with skip=[{!r}]"


@dataclass(frozen=True, eq=False)
class _Reference:
    kernel: CustomKernel
    # Under autocast, the kernel is free to choose these.
    dtypes: Sequence[torch.dtype]

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        outputs = self.kernel(*args, **kwargs)
        if len(outputs) != len(self.dtypes):
            return outputs
        return [y.to(dtype) if y.is_floating_point() else y for y, dtype in zip(outputs, self.dtypes)]


def custom_task(kernel: CustomKernel, call: Call, reference: Any, settings: Settings) -> engine.Task:
    """Its oracle is not independent if there is no reference, or if that draws other random numbers."""
    with engine.session(CustomBackend(), call.device):
        if reference is not None and not isinstance(reference, Op):
            dtypes = [y.dtype for y in call.apply(kernel, own_tensors(call))] if kernel.autocast else []
            reference = _Reference(replace(kernel, fn=reference, autocast=None), dtypes)
        task = task_for(kernel, call, reference, settings)
    backend = CustomBackend(getattr(task.backend, "tapes", None))
    return replace(task, backend=backend, autocast=bool(kernel.autocast))


@dataclass(frozen=True, eq=False)
class Backward:
    """One backward of custom code in the step."""

    # For each output, None if the step sent it none.
    cotangents: Arrays
    # By position in the call. Those that were not seen are left out, as all are if the cotangents are zero.
    gradients: Mapping[int, Array | None] = field(default_factory=dict)
    # Whether it recorded a graph, for a second derivative.
    differentiated: bool = False


@dataclass(eq=False)
class CustomCall:
    kernel: CustomKernel
    call: Call
    outputs: list[Array]
    reference: Any
    state: State
    # They say what autocast, or the user's flags, let it compute in.
    effects: Effects
    # As the report names the reference.
    against: str = GIVEN
    # Whether the call's arrays are all that a replay needs.
    replayable: bool = False
    # By position in the call, the leaves that take a gradient.
    parameters: Mapping[int, torch.Tensor] = field(default_factory=dict)

    def run_reference(self) -> None:
        if not isinstance(self.reference, Op):
            call = self.call.with_wrt(())
            call.apply(replace(self.kernel, fn=self.reference), own_tensors(call))

    def of_forward(self) -> Verdict:
        # With no gradient asked for, nothing runs a backward whose effects are still unknown.
        call = self.call.with_wrt(())
        if isinstance(task := self._task(call, ("output",)), Verdict):
            return task
        if not task.oracle.independent:
            return proves_nothing("its reference draws other random numbers")
        recorded = RecordedCustom(call, self.outputs)
        verdict = self._verdict(task, Sample("output", call), recorded)
        is_blank = not verdict.failed and all(map(probes.is_zero, self.outputs))
        if is_blank and (filled := probes.filled_call(call, range(len(call.arrays)))):
            return self._verdict(task, Sample("output", filled), recorded, probes.FILLED)
        return verdict

    def of_backward(self, step: Backward) -> Verdict:
        if isinstance(task := self._task(self.call, ("output", "gradient")), Verdict):
            return task
        plain = RecordedCustom(self.call, self.outputs)
        if not task.oracle.independent and (problem := self._without_reference(task, plain)):
            return problem
        verdicts = []
        for verdict in self._of_gradients(task, step, plain):
            if verdict.failed:
                return verdict
            verdicts.append(verdict)
        if step.differentiated and not (second := verdicts.pop()).passed:
            why = f"its second derivative was not confirmed: {second.outcome.headline}"
            return replace(not_judged(why), final=second.final)
        if refused := next((verdict for verdict in verdicts if verdict.final), None):
            return refused
        # One cotangent that proves the gradient is enough, since the code could be given them all.
        return merged([verdict for verdict in verdicts if verdict.passed] or verdicts[:1])

    def _of_gradients(self, task: engine.Task, step: Backward, plain: RecordedCustom) -> Iterator[Verdict]:
        call, drawn, sent = self.call, draw_cotangents(self.outputs, None, seed=0), list(step.cotangents)
        for at, like in enumerate(drawn):
            if sent[at] is None and like is not None:
                # Autograd gives the backward zeros for an output that nothing used.
                sent[at] = drawn[at] = np.zeros_like(like)
        if step.gradients:
            seen = call.with_wrt(list(step.gradients))
            recorded = RecordedCustom(seen, self.outputs, sent, list(step.gradients.values()))
            yield self._verdict(task, Sample("gradient", seen, sent), recorded)
        # The step's cotangent may be zero, or the 1 that a loss gets, which a backward can ignore.
        yield self._verdict(task, Sample("gradient", call, drawn), plain, probes.OUR_COTANGENT)
        # A factor that starts at zero hides the gradients of the others, and a square hides its own.
        if filled := probes.filled_call(call, call.wrt):
            call = filled
            yield self._verdict(task, Sample("gradient", call, drawn), plain, probes.FILLED)
        # So does a gain of ones that the backward leaves out.
        if trained := probes.trained_call(call, self.parameters):
            yield self._verdict(task, Sample("gradient", trained, drawn), plain, probes.TRAINED)
        if step.differentiated:
            remark = "the step differentiates its backward"
            yield self._verdict(task, Sample("second-order", call, drawn), plain, remark)

    def _task(self, call: Call, checks: tuple[str, ...]) -> engine.Task | Verdict:
        settings = Settings(checks, precision=self.effects.precision(bool(self.kernel.autocast)))
        try:
            return custom_task(self.kernel, call, self.reference, settings)
        except Random as which:
            return not_judged(f"{which} is random")
        except UsageError as error:
            return not_judged(str(error))

    def _without_reference(self, task: engine.Task, recorded: RecordedCustom) -> Verdict | None:
        """If its forward is another in a wider dtype, the gradient there says nothing about this one."""
        sample = Sample("output", self.call)
        forward = engine.recheck(replace(task, backend=recorded), sample).status
        with engine.session(task.backend, self.call.device):
            if forward in ("failed", "inconclusive") and Probe(task.fn, self.call, watched=False).varies():
                return not_judged("it gives another output on each call")
        if forward != "failed":
            return None
        if self.kernel.drawing_from:
            return not_judged("it draws other random numbers in a wider dtype")
        return self._verdict(task, sample, recorded)

    def _verdict(self, task: engine.Task, sample: Sample, recorded: RecordedCustom, *remarks: str) -> Verdict:
        alone, call = not task.oracle.independent, sample.call
        outcome = engine.recheck(replace(task, backend=recorded), sample)
        is_steps_own = call.arrays is self.call.arrays
        if outcome.status == "skipped" and not alone and self.against == GIVEN and is_steps_own:
            # It is the user's mistake if their reference cannot take the step's own inputs.
            try:
                with engine.session(task.backend, call.device):
                    task.oracle.evaluate(call, list(map(widen, call.arrays)))
            except Exception:
                raise UsageError(f"{call.op}: {outcome.message}") from None
        verdict = Verdict(outcome, OWN if alone else self.against, remarks=list(remarks))
        verdict.final = outcome.status not in ("passed", "failed", "inconclusive")
        if alone and sample.check == "gradient":
            verdict.remarks.append(_ON_PURPOSE.format(call.op))
        if not (verdict.failed and self.replayable):
            return verdict
        is_op = isinstance(self.kernel.fn, torch_private.OpOverload)
        name = f"torch.ops.{self.kernel.fn}" if is_op else f"{call.op}.apply"
        task = replace(task, case=self.kernel.description)
        return verdict.rerun(task, name if alone else f"{name}, reference=...")


def settle(
    scheduler: Scheduler, call: CustomCall | Verdict, counted: CountedCall, decide: Decide, scope: Hashable
) -> Verdict:
    """Judge a call and record it. In place of one that cannot be judged stands its verdict."""
    if isinstance(call, Verdict):
        # An empty call computes nothing, so any other call will do.
        scheduler.record(counted, call, scope if call.after_nan else None)
        return call
    # Judging and explaining both run the code again, so the step gets its state back afterwards.
    with call.state.kept():
        scheduler.record(counted, verdict := scheduler.verdict(decide, call), scope)
    return verdict
