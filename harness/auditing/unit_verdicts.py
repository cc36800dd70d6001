"""The verdict on custom code as a whole: an `autograd.Function`, a custom op or a compiled region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from harness import engine, torch_private
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.pair import Random
from harness.adapters.torch.plan import task_for
from harness.adapters.torch.probe import Probe
from harness.auditing import probes
from harness.auditing.recorded import NAME, RecordedUnit
from harness.auditing.unit_kernel import UnitKernel
from harness.auditing.verdicts import Verdict, not_judged, proves_nothing, repeats
from harness.backends.protocol import Arrays
from harness.judge.observing import draw_cotangents
from harness.model.call import Call
from harness.model.dtypes import Array, widen
from harness.model.errors import UsageError
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.oracles.native_run import own_tensors

GIVEN, OWN = "the given reference", "its own forward"
OTHER_DRAWS = "its reference draws other random numbers"
_ON_PURPOSE = "if it is on purpose not the derivative, give a reference, or leave it out with skip=[{!r}]"
_DIFFERENTIATED = "the step differentiates its backward"


class Unit(UsersFunction):
    name = NAME


@dataclass(frozen=True, eq=False)
class _Reference:
    kernel: UnitKernel
    # Under autocast, the kernel is free to choose these.
    dtypes: Sequence[torch.dtype]

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        outputs = self.kernel(*args, **kwargs)
        if len(outputs) != len(self.dtypes):
            return outputs
        return [each.to(to) if each.is_floating_point() else each for each, to in zip(outputs, self.dtypes)]


def unit_task(kernel: UnitKernel, call: Call, reference: Any, settings: Settings) -> engine.Task:
    """Its oracle is not independent if there is no reference, or if that draws other random numbers."""
    with engine.session(Unit(), call.device):
        if reference is not None and not isinstance(reference, Op):
            outputs = call.apply(kernel, own_tensors(call)) if kernel.autocast else []
            reference = _Reference(
                replace(kernel, fn=reference, autocast=None), [each.dtype for each in outputs]
            )
        task = task_for(kernel, call, reference, settings)
    backend = Unit(getattr(task.backend, "tapes", None))
    return replace(task, backend=backend, autocast=bool(kernel.autocast))


@dataclass(frozen=True, eq=False)
class Backward:
    """One backward of a unit in the step."""

    # For each output, None if the step sent it none.
    cotangents: Arrays
    # By position in the call. Those that were not seen are left out, as all are if the cotangents are zero.
    gradients: Mapping[int, Array | None] = field(default_factory=dict)
    # Whether it recorded a graph, for a second derivative.
    differentiated: bool = False


@dataclass(eq=False)
class UnitCall:
    kernel: UnitKernel
    call: Call
    outputs: list[Array]
    reference: Any
    # What autocast, or the user's flags, let it compute in.
    precision: str | None = None
    # As the report names the reference.
    against: str = GIVEN
    # Whether the call's arrays are all that a replay needs.
    replayable: bool = True
    # Positions of the leaves that take a gradient.
    parameters: Sequence[int] = ()

    def run_reference(self) -> None:
        if not isinstance(self.reference, Op):
            call = self.call.with_wrt(())
            call.apply(replace(self.kernel, fn=self.reference), own_tensors(call))

    def of_forward(self) -> Verdict:
        # With no gradient asked for, nothing runs a backward whose effects are still unknown.
        call = self.call.with_wrt(())
        task = self._task(call, ("output",))
        if isinstance(task, Verdict):
            return task
        if not task.oracle.independent:
            return proves_nothing(OTHER_DRAWS)
        recorded = RecordedUnit(call, self.outputs, (), ())
        verdict = self._verdict(task, Sample("output", call), recorded)
        if verdict.outcome.status == "failed" or not all(map(probes.is_zero, self.outputs)):
            return verdict
        if (filled := probes.filled_call(call, range(len(call.arrays)))) is None:
            return verdict
        verdict = self._verdict(task, Sample("output", filled), recorded)
        verdict.lines.insert(0, probes.FILLED)
        return verdict

    def of_backward(self, step: Backward) -> Verdict:
        task = self._task(self.call, ("output", "gradient"))
        if isinstance(task, Verdict):
            return task
        plain = RecordedUnit(self.call, self.outputs, (), ())
        if not task.oracle.independent and (objection := self._without_reference(task, plain)):
            return objection
        verdicts = []
        for sample, lines, recorded in self._questions(step, plain):
            verdicts.append(verdict := self._verdict(task, sample, recorded))
            if verdict.outcome.status == "failed":
                verdict.lines[:0] = lines
                return verdict
        return _together(verdicts, step.differentiated)

    def _questions(self, step: Backward, plain: RecordedUnit) -> list[tuple[Sample, list[str], RecordedUnit]]:
        call, drawn = self.call, draw_cotangents(self.outputs, None, seed=0)
        # Autograd gives the backward zeros for an output that nothing used.
        given, ours = (
            [
                np.zeros_like(like) if sent is None and like is not None else chosen
                for chosen, sent, like in zip(each, step.cotangents, drawn)
            ]
            for each in (step.cotangents, drawn)
        )
        questions = []
        if step.gradients:
            seen = call.with_wrt(list(step.gradients))
            recorded = RecordedUnit(seen, self.outputs, given, list(step.gradients.values()))
            questions.append((Sample("gradient", seen, given), list[str](), recorded))
        # The step's may be zero, or the 1 that a loss gets, which a backward can ignore.
        questions.append((Sample("gradient", call, ours), [probes.OUR_COTANGENT], plain))
        # A factor that starts at zero hides the gradients of the others, and a square hides its own.
        if filled := probes.filled_call(call, call.wrt):
            call = filled
            questions.append((Sample("gradient", call, ours), [probes.FILLED], plain))
        # So does a gain of ones that the backward leaves out.
        if trained := probes.trained_call(call, self.parameters):
            questions.append((Sample("gradient", trained, ours), [probes.TRAINED], plain))
        if step.differentiated:
            questions.append((Sample("second-order", call, ours), [_DIFFERENTIATED], plain))
        return questions

    def _task(self, call: Call, checks: tuple[str, ...]) -> engine.Task | Verdict:
        try:
            return unit_task(self.kernel, call, self.reference, Settings(checks, precision=self.precision))
        except Random as which:
            return not_judged(f"{which} is random")
        except UsageError as error:
            return not_judged(str(error))

    def _without_reference(self, task: engine.Task, recorded: RecordedUnit) -> Verdict | None:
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

    def _verdict(self, task: engine.Task, sample: Sample, recorded: RecordedUnit) -> Verdict:
        alone = not task.oracle.independent
        outcome = engine.recheck(replace(task, backend=recorded), sample)
        if outcome.status == "skipped" and not alone and sample.call.arrays is self.call.arrays:
            self._require_usable_reference(task, sample.call, outcome)
        verdict = Verdict(outcome, OWN if alone else self.against)
        verdict.final = outcome.status not in ("passed", "failed", "inconclusive")
        if outcome.status != "failed":
            return verdict
        verdict.lines += [_ON_PURPOSE.format(self.call.op)] * (alone and sample.check == "gradient")
        if self.replayable:
            verdict.task = replace(task, case=self.kernel.description)
            verdict.repeats = repeats(verdict)
            is_op = isinstance(self.kernel.fn, torch_private.OpOverload)
            name = f"torch.ops.{self.kernel.fn}" if is_op else f"{self.call.op}.apply"
            verdict.replayed_with = name + ", reference=..." * (not alone)
        return verdict

    def _require_usable_reference(self, task: engine.Task, call: Call, outcome: Outcome) -> None:
        if self.against == GIVEN:
            try:
                with engine.session(task.backend, call.device):
                    task.oracle.evaluate(call, list(map(widen, call.arrays)))
            except Exception:
                raise UsageError(f"{call.op}: {outcome.message}") from None


def _together(verdicts: Sequence[Verdict], second_order: bool) -> Verdict:
    """None failed. One cotangent that proves the gradient is enough, if the unit could be given them all."""
    if second_order and (outcome := verdicts[-1].outcome).status != "passed":
        why = outcome.headline
        return replace(
            not_judged(f"its second derivative was not confirmed: {why}"), final=verdicts[-1].final
        )
    if refused := next((each for each in verdicts if each.final), None):
        return refused
    passed = [each for each in verdicts[: len(verdicts) - second_order] if each.outcome.status == "passed"]
    if not passed:
        return verdicts[0]
    outcomes = [each.outcome for each in passed]
    sensitivity = min((each.sensitivity for each in outcomes if each.sensitivity is not None), default=None)
    margin = max(each.margin or 0.0 for each in outcomes)
    return replace(passed[0], outcome=replace(outcomes[0], margin=margin, sensitivity=sensitivity))
