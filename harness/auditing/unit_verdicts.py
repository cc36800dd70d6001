"""The verdict on an `autograd.Function` or a custom op as a whole."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness import engine
from harness.auditing.recorded import NAME, RecordedUnit
from harness.auditing.schemas import tensors_in
from harness.auditing.verdicts import Verdict, not_judged, repeats
from harness.backends.protocol import Arrays
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import dtype_name
from harness.frontends.randomness import random_state_kept
from harness.frontends.tasks import Random, task_for
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.errors import UsageError
from harness.model.finding import Sample
from harness.model.layouts import copy_with_layout
from harness.model.op import Op
from harness.model.settings import Settings

GIVEN, OWN = "the given reference", "its own forward"
# The states of the CPU's generator and of the device's.
RandomState = tuple[torch.Tensor, ...]


def random_state(device: str) -> RandomState:
    module = None if device == "cpu" else torch.get_device_module(device)
    states = [module.get_rng_state(device)] if module and hasattr(module, "get_rng_state") else []
    return torch.get_rng_state(), *states


class Unit(TorchBackend):
    name = NAME


@dataclass(frozen=True, eq=False)
class UnitKernel:
    """The unit as the step ran it: under the same autocast, and with the same random numbers."""

    fn: Callable[..., Any]
    device: str
    # The arguments that it overwrites, by position or keyword. They follow its outputs, if it returns none.
    written: Sequence[int | str] = ()
    autocast: torch.dtype | None = None
    drawing_from: RandomState = ()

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
        return cls(fn, device, how.get("written", ()), autocast, random_state(device))

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        if self.drawing_from:
            torch.set_rng_state(self.drawing_from[0])
            for state in self.drawing_from[1:]:
                torch.get_device_module(self.device).set_rng_state(state, self.device)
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
    fn: Callable[..., Any]
    written: Sequence[int | str]
    # Under autocast, the kernel is free to choose these.
    dtypes: Sequence[torch.dtype]

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        outputs = UnitKernel(self.fn, "cpu", self.written)(*args, **kwargs)
        if len(outputs) != len(self.dtypes):
            return outputs
        return [each.to(to) if each.is_floating_point() else each for each, to in zip(outputs, self.dtypes)]


def unit_task(kernel: UnitKernel, call: Call, reference: Any, settings: Settings) -> engine.Task:
    with engine.session(Unit(), call.device):
        if reference is not None and not isinstance(reference, Op):
            own = call.with_arrays(list(map(copy_with_layout, call.arrays)))
            outputs = own.apply(kernel, Unit().tensors(own)) if kernel.autocast else []
            reference = _Reference(reference, kernel.written, [each.dtype for each in outputs])
        return replace(task_for(kernel, call, reference, settings), case=kernel.description, backend=Unit())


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
            judged = replace(task, backend=recorded)
            if (
                self.reference is None
                and engine.recheck(judged, replace(sample, check="output")).status == "failed"
            ):
                # Without that, its gradient in a wider dtype says nothing about this one.
                if self.kernel.drawing_from:
                    return not_judged("it draws other random numbers in a wider dtype")
                sample = replace(sample, check="output")
            outcome = engine.recheck(judged, sample)
            if outcome.status == "skipped" and self.reference is not None and "refuses" in outcome.message:
                raise UsageError(f"{self.call.op}: {outcome.message}")
            verdict = Verdict(outcome, OWN if self.reference is None else GIVEN)
            if outcome.status == "failed":
                verdict.task = task
                verdict.repeats = repeats(verdict)
                is_op = isinstance(self.kernel.fn, torch._ops.OpOverload)
                name = f"torch.ops.{self.kernel.fn}" if is_op else f"{self.call.op}.apply"
                verdict.replayed_with = name + ", reference=..." * (self.reference is not None)
            return verdict
