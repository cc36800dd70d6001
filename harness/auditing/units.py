"""One call of an `autograd.Function` or a custom op, followed from its forward to its backward."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.auditing.effects import Effects
from harness.auditing.judge import Judge
from harness.auditing.nonfinite import NOT_FINITE, Origins
from harness.auditing.places import Place
from harness.auditing.reading import Worst, copied, unobserved, unreadable, worst
from harness.auditing.recorded import call_of
from harness.auditing.schemas import signature, tensors_in
from harness.auditing.unit_verdicts import RandomState, UnitCall, UnitKernel, outputs_of
from harness.auditing.verdicts import not_judged
from harness.model.call import Call
from harness.model.errors import one_line
from harness.model.tree import map_leaves
from harness.torch_private import version_of

NO_REFERENCE = "it has no reference; `references` can give one"


class ObservedUnit:
    """`function` is None for a custom op. `watching` lists the effects of all units that are running."""

    def __init__(
        self,
        judge: Judge,
        origins: Origins,
        watching: list[Effects],
        label: str,
        function: type | None,
        place: Place,
    ) -> None:
        self._judge, self._origins, self._watching = judge, origins, watching
        self._label, self._function, self._place = label, function, place
        self._reference = judge.choices.reference(label, function)
        self._unit: UnitCall | None = None
        self._problem: str | None = None
        self._cotangents: list[Any] = []

    def forward(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
        names: Sequence[str],
        written: Sequence[int | str] = (),
        differentiable: bool = False,
    ) -> Any:
        """`run()`, which is the step's own `fn(*args, **kwargs)`."""
        judge, place, given = self._judge, self._place, dict(enumerate(args)) | kwargs
        with unobserved():
            tensors = list(tensors_in(given))
            # A Function gives gradients only to the tensors among its arguments, and none to those in lists.
            linked = [each for each in args if torch.is_tensor(each)] if self._function else tensors
            self._wanted = [differentiable and each.requires_grad for each in linked]
            self._effects, held = Effects(tensors), worst([*args, *kwargs.values()])
            if place.phase == "optimizer":
                place = self._place = judge.places.updating(place, given, 0)
            entry = judge.tally.count(place, self._label)
            key = signature(given), tuple(self._wanted), place.recomputed
            due = judge.is_due(entry, key, self._function)
            device = next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))
            call = self._call(args, kwargs, names, linked, held) if due else None
            state = RandomState(str(device)) if call else None
            versions = {at: _version(value) for at, value in given.items()}
        self._watching.append(self._effects)
        try:
            returned = run()
        finally:
            self._watching.remove(self._effects)
        with unobserved():
            written = [
                *written,
                *(at for at in given if _version(given[at]) != versions[at] and at not in written),
            ]
            outputs = outputs_of(returned, [given.get(at) for at in written])
            self._origins.follow(entry, place.lines, tensors, outputs, lambda: held)
            self._problem = self._problem or self._effects.obstacle or _first_unreadable(outputs)
            if not outputs:
                self._problem = "it gives no tensor"
            if call and not self._problem:
                drew = state and state.has_moved
                kernel = UnitKernel(fn, str(device), written, _autocast(device), state if drew else None)
                self._unit = UnitCall(kernel, call, list(map(copied, outputs)), self._reference)
            if due:
                judge.spend(entry, key)
                self._judge_forward(entry)
        return returned

    def _call(
        self, args: Any, kwargs: Any, names: Sequence[str], linked: list[Any], held: Worst
    ) -> Call | None:
        tensors: list[torch.Tensor] = []

        def private(leaf: Any, _: str) -> Any:
            if isinstance(leaf, torch.Tensor):
                tensors.append(leaf)
                return copied(leaf)
            if isinstance(leaf, torch.nn.Module | np.ndarray):
                raise TypeError(f"it is a {type(leaf).__name__}")
            return copy.deepcopy(leaf)

        self._problem = _first_unreadable([args, kwargs])
        if held >= Worst.INFINITY:
            self._problem = NOT_FINITE
        if self._problem:
            return None
        try:
            args, kwargs = map_leaves(private, (list(args), kwargs))
            call = call_of(self._label, args, kwargs, names)
        except Exception as error:
            self._problem = f"an argument cannot be copied ({one_line(error)})"
            return None
        positions = iter(range(len(tensors)))
        slots = [next(at for at in positions if tensors[at] is each) for each in linked]
        devices = [str(each.device) for each in tensors]
        device = next((each for each in devices if each != "cpu"), "cpu")
        return replace(
            call,
            wrt=tuple(at for at, wanted in zip(slots, self._wanted) if wanted),
            device=device,
            elsewhere=tuple((at, each) for at, each in enumerate(devices) if each != device),
        )

    def _judge_forward(self, entry: Any) -> None:
        unit = self._unit
        if unit is None or unit.reference is None:
            verdict = not_judged(self._problem or NO_REFERENCE)
        else:
            unit.precision = self._effects.half if unit.kernel.autocast else None
            verdict = self._judge.verdict(unit.of_forward)
        self._judge.record(entry, self._place, verdict)

    def await_backward(self, returned: Any) -> None:
        """To be called once autograd has given the outputs their node."""
        outputs = list(tensors_in(returned))
        nodes: list[Any] = [each.grad_fn for each in outputs if hasattr(each.grad_fn, "_forward_cls")]
        if not nodes:
            if any(each.requires_grad for each in outputs) and any(self._wanted):
                self.lose_backward("it overwrites a view, so autograd hides its backward")
            return
        self._output_numbers = [each.output_nr if each.grad_fn is nodes[0] else None for each in outputs]
        nodes[0].register_prehook(self._before_backward)
        nodes[0].register_hook(self._after_backward)

    def lose_backward(self, why: str) -> None:
        place = replace(self._place, phase="backward")
        self._judge.record(self._judge.tally.count(place, self._label), place, not_judged(why))

    def _before_backward(self, cotangents: Sequence[torch.Tensor | None]) -> None:
        if self._judge.closed:
            return
        with unobserved():
            # The backward may overwrite them.
            self._held = worst(list(cotangents))
            self._problem = self._problem or (_first_unreadable(cotangents) if self._unit else None)
            if self._unit and not self._problem:
                self._cotangents = [
                    None
                    if at is None
                    else np.zeros_like(output)
                    if cotangents[at] is None
                    else copied(cotangents[at])  # type: ignore[arg-type]
                    for at, output in zip(self._output_numbers, self._unit.outputs)
                ]
            self._effects.enter_backward(cotangents)
        self._watching.append(self._effects)

    def _after_backward(self, gradients: Sequence[torch.Tensor | None], cotangents: Any) -> None:
        if self._effects not in self._watching:
            return
        self._watching.remove(self._effects)
        judge, place = self._judge, replace(self._place, phase="backward", recomputed=False)
        unit, self._unit, weights, self._cotangents = self._unit, None, self._cotangents, []
        with unobserved():
            entry = judge.tally.count(place, self._label)
            gradients = [each for each, wanted in zip(gradients, self._wanted) if wanted]
            self._origins.follow(entry, place.lines, cotangents, list(gradients), lambda: self._held)
            if judge.choices.skips(judge.places, place.owner, self._label, self._function):
                judge.is_due(entry, None, self._function)
            if unit is None and not self._problem:
                return
            problem = self._problem or self._effects.obstacle or _first_unreadable(gradients)
            if self._held:
                problem = problem or NOT_FINITE
            if unit is None or problem:
                judge.record(entry, place, not_judged(problem or ""))
                return
            unit.precision = self._effects.half if unit.kernel.autocast else None
            arrays = [None if each is None else copied(each) for each in gradients]
            judge.record(entry, place, judge.verdict(partial(unit.of_backward, weights, arrays)))


def _first_unreadable(value: Any) -> str | None:
    return next(filter(None, map(unreadable, tensors_in(value))), None)


def _version(value: Any) -> int | None:
    return version_of(value) if isinstance(value, torch.Tensor) and not value.is_inference() else None


def _autocast(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None
