"""The verdict on an `autograd.Function` or a custom op as a whole."""

import json
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from harness import engine, torch_private
from harness.auditing.recorded import NAME, RecordedUnit
from harness.auditing.schemas import tensors_in
from harness.auditing.verdicts import Verdict, not_judged, repeats
from harness.backends.protocol import Arrays
from harness.backends.torch_arrays import dtype_name
from harness.frontends.functions import own_tensors
from harness.frontends.randomness import generator_states, random_state_kept
from harness.frontends.running import UsersFunction
from harness.frontends.survey import Survey
from harness.frontends.tasks import Random, task_for
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.errors import UsageError
from harness.model.finding import Sample
from harness.model.op import Op
from harness.model.settings import Settings

GIVEN, OWN = "the given reference", "its own forward"
OTHER_DRAWS = "its reference draws other random numbers"
_ON_PURPOSE = "if it is on purpose not the derivative, give a reference, or leave it out with skip=[{!r}]"


class RandomState:
    """That of the global generators, as it is now."""

    def __init__(self, device: str) -> None:
        self._device, self._seen = device, generator_states(device)
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        module = torch.get_device_module(device)
        self._own = (
            module.get_rng_state(device) if device != "cpu" and hasattr(module, "get_rng_state") else None
        )

    @property
    def has_moved(self) -> bool:
        return self._seen != generator_states(self._device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._own is not None:
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)


class Unit(UsersFunction):
    name = NAME


@dataclass(frozen=True, eq=False)
class UnitKernel:
    """The unit as the step ran it: under the same autocast, and with the same random numbers."""

    fn: Callable[..., Any]
    device: str
    # The arguments that it overwrites, by position or keyword. They follow its outputs, if it returns none.
    written: Sequence[int | str] = ()
    autocast: torch.dtype | None = None
    drawing_from: RandomState | None = None

    @property
    def description(self) -> str:
        """How it was run, as a saved failure's `case` holds it."""
        return json.dumps(
            {"written": list(self.written), "autocast": self.autocast and dtype_name(self.autocast)}
        )

    @classmethod
    def described(cls, description: str, fn: Callable[..., Any], device: str) -> "UnitKernel":
        how = json.loads(description) if description.startswith("{") else {}
        autocast = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(how.get("autocast", ""))
        return cls(fn, device, how.get("written", ()), autocast)

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        if self.drawing_from:
            self.drawing_from.restore()
        given: dict[int | str, Any] = dict(enumerate(args)) | kwargs  # type: ignore[operator, assignment]
        # Autograd refuses a write into a leaf.
        given |= {k: given[k].clone() for k in self.written if getattr(given.get(k), "requires_grad", False)}
        kind = torch.device(self.device).type
        with torch.autocast(kind, self.autocast, cache_enabled=False) if self.autocast else nullcontext():
            returned = self.fn(*(given[at] for at in range(len(args))), **{k: given[k] for k in kwargs})
        return outputs_of(returned, [given.get(key) for key in self.written])


def outputs_of(returned: Any, written: Any) -> list[torch.Tensor]:
    return list(tensors_in(returned)) or list(tensors_in(written))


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
    return replace(task, case=kernel.description, backend=backend, autocast=bool(kernel.autocast))


@dataclass(eq=False)
class UnitCall:
    kernel: UnitKernel
    call: Call
    outputs: list[Array]
    reference: Any
    # What autocast let it compute in.
    precision: str | None = None

    def of_forward(self) -> Verdict:
        return self._verdict(Sample("output", self.call), ())

    def of_backward(self, cotangents: Arrays, gradients: Arrays) -> Verdict:
        return self._verdict(Sample("gradient", self.call, cotangents), gradients)

    def _verdict(self, sample: Sample, gradients: Arrays) -> Verdict:
        checks = ("output",) if sample.check == "output" else ("output", "gradient")
        settings = Settings(checks, precision=self.precision)
        recorded = RecordedUnit(self.call, self.outputs, sample.cotangents or (), gradients)
        with random_state_kept([self.call.device]):
            try:
                task = unit_task(self.kernel, self.call, self.reference, settings)
            except Random as which:
                return not_judged(f"{which} is random")
            except UsageError as error:
                return not_judged(str(error))
            judged, alone = replace(task, backend=recorded), not task.oracle.independent
            if alone and sample.check == "output":
                return not_judged(OTHER_DRAWS)
            # If its forward is another in a wider dtype, the gradient there says nothing about this one.
            forward = engine.recheck(judged, replace(sample, check="output")).status if alone else "passed"
            with engine.session(task.backend, self.call.device):
                if (
                    forward in ("failed", "inconclusive")
                    and Survey(task.fn, self.call, watched=False).varies()
                ):
                    return not_judged("it gives another output on each call")
            if forward == "failed":
                if self.kernel.drawing_from:
                    return not_judged("it draws other random numbers in a wider dtype")
                sample = replace(sample, check="output")
            outcome = engine.recheck(judged, sample)
            if outcome.status == "skipped" and not alone and "refuses" in outcome.message:
                raise UsageError(f"{self.call.op}: {outcome.message}")
            verdict = Verdict(outcome, OWN if alone else GIVEN)
            if outcome.status == "failed":
                verdict.task = task
                verdict.repeats = repeats(verdict)
                is_op = isinstance(self.kernel.fn, torch_private.OpOverload)
                name = f"torch.ops.{self.kernel.fn}" if is_op else f"{self.call.op}.apply"
                verdict.replayed_with = name + ", reference=..." * (not alone)
                verdict.lines += [_ON_PURPOSE.format(self.call.op)] * (alone and sample.check == "gradient")
            return verdict
