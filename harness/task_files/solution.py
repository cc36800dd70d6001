"""A solution's model, in its own process, as a backend for the task's Call."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import torch_private
from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array, to_tensor
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Fault
from harness.model.result import Outcome
from harness.model.settings import Settings
from harness.oracles.op_log import OpLog
from harness.task_files import backward
from harness.task_files.outputs import Label, in_order_of
from harness.task_files.places import Place, places_holding, tensors_of
from harness.variants.traits import is_constant


@dataclass(frozen=True)
class Binding:
    """How the model stands to the task's. Positions are those of the Call."""

    labels: Sequence[Label] = ()
    places: Mapping[int, Place] = field(default_factory=dict)
    # The inputs, parameters and buffers whose values after the call follow the outputs, with their dtypes.
    written: Mapping[int, torch.dtype] = field(default_factory=dict)
    # The buffers that the call must leave as they are, with their names.
    unwritten: Mapping[int, str] = field(default_factory=dict)
    # Whether the task's model has state. If not, whatever the solution remembers lives on, as in use.
    resets: bool = False


class _Forward(NamedTuple):
    call: Call
    run: Run
    # What its last backward returned, each with a copy.
    gradients: list[tuple[int, Array, Array]]


class Ops(torch_private.Mode):
    """The names of the ops that a function computes with."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        # Whether any may draw random numbers.
        self.draw = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0].removesuffix("_")
        if not getattr(func, "is_view", False) and name not in ("clone", "_to_copy", "_unsafe_view"):
            self.names.add(name)
        self.draw |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        return func(*args, **(kwargs or {}))


class Solution(TorchBackend):
    """A Call's pinned arrays come empty unless they changed. The model's own tensors stand in for them."""

    def __init__(self, model: torch.nn.Module, device: str) -> None:
        self.model, self.device = model, device
        self._training = model.training
        self._held = tensors_of(model)
        self._binding = Binding()
        self._forwards: dict[int, _Forward] = {}
        self._reused: list[torch.Tensor] | None = None
        # By name: what each call starts from, and the built values of parameters that hold others for now.
        self._start: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._as_built: dict[str, torch.Tensor] = {}

    def locate(self, wanted: Mapping[int, tuple[str | None, Array]]) -> dict[int, Place]:
        """By values, under the given name first. A constant looks like any other, so it needs that name."""
        places: dict[int, Place] = {}
        for by_name in (True, False):
            for at, (name, array) in wanted.items():
                named = {name: self._held[name]} if name in self._held else {}
                telling = array.size == 1 or not is_constant(array)
                found = places_holding(to_tensor(array), named if by_name or not telling else self._held)  # type: ignore[arg-type]
                free = (place for place in found if place not in places.values())
                if at not in places and (place := next(free, None)):
                    places[at] = place
        return places

    def unexplained_constants(self, places: Iterable[Place]) -> dict[str, int]:
        """The sizes of its constant parameters and buffers that stand for none of the task's."""
        placed, stored = {place.name for place in places}, self.model.state_dict()
        return {
            name: held.tensor.numel()
            for name, held in self._held.items()
            if name in stored and name not in placed and is_constant(to_array(held.tensor))
        }

    def bind(self, binding: Binding) -> None:
        self._restart()
        self._binding = binding
        self._remember_start()

    def _remember_start(self) -> None:
        binding = self._binding
        names = {
            binding.places[at].name for at in binding.places.keys() & {*binding.written, *binding.unwritten}
        }
        names |= {name for name, held in self._held.items() if binding.resets and held.role == "buffer"}
        self._start = {name: (self._now(name), self._now(name).detach().clone()) for name in names}

    def _restart(self) -> None:
        for name, (tensor, values) in self._start.items():
            for home in self._held[name].refs:
                home.set(tensor)
            # Through `data`, as an earlier forward may have saved it for a backward that is still to come.
            tensor.data.copy_(values)

    def _now(self, name: str) -> torch.Tensor:
        """The model may have put another tensor in its place."""
        return self._held[name].refs[0].get()  # type: ignore[no-any-return]

    def _value(self, at: int) -> torch.Tensor:
        name, window = self._binding.places[at]
        return window.read(self._now(name).detach())

    def evaluate(self, call: Call, state: Mapping[int, Array], binding: Binding) -> None:
        """Enter eval mode as training does: after a step, which leaves this `state` but for rounding."""
        self.apply(self._run_model, call, self.tensors(call))
        for at in state.keys() & self._binding.places.keys():
            name, window = self._binding.places[at]
            window.write(self._now(name).data, to_tensor(state[at]))
        self.model.eval()
        self._binding = binding
        self._remember_start()

    def reach(self, call: Call) -> backward.Reach:
        call = call.with_wrt(
            [at for at in call.wrt if at not in call.pinned or self._parameter(at) is not None]
        )
        tensors = self.tensors(call)
        own = {name: self._now(name) for name in self._own_parameters()}
        return backward.reach(lambda: self.apply(self._run_model, call, tensors), call, tensors, own)

    def _parameter(self, at: int) -> torch.Tensor | None:
        place = self._binding.places.get(at)
        trains = place and self._held[place.name].role == "parameter"
        return self._now(place.name) if place and trains and self._now(place.name).requires_grad else None

    def _own_parameters(self) -> list[str]:
        """Those that take a gradient, and are more than a rearrangement of the task's."""
        placed = dict.fromkeys(self._held, 0)
        for name, window in self._binding.places.values():
            placed[name] += int(np.prod(window.shape))
        return [
            name
            for name, held in self._held.items()
            if held.tensor.requires_grad and held.tensor.is_leaf and placed[name] < held.tensor.numel()
        ]

    def check_own_gradients(self, call: Call, names: Sequence[str], settings: Settings) -> Outcome:
        self._restart()
        args, _ = call.bind(self.tensors(call.with_wrt(())))
        frozen = [held.tensor for name, held in self._held.items() if name not in names]
        with backward.frozen(frozen):
            return backward.check_derivative(self.model, args, settings)

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._forwards.pop(number, None)

    def run(self, number: int, call: Call, before: Call | None, poisoned: bool) -> tuple[Arrays, Any]:
        """With `before`, its values go through the very same tensors first."""
        try:
            if before is not None:
                self._reused = self.tensors(before)
                self.apply(self._run_model, before, self._reused)
            with self.poisoned_memory() if poisoned else nullcontext():
                run = self.forward(self._run_model, call)
        finally:
            self._reused = None
        self._forwards[number] = _Forward(call, run, [])
        return _arrays(run.outputs), run.devices

    def pull(self, number: int, cotangents: Arrays, poisoned: bool) -> Arrays:
        call, run, earlier = self._forwards[number]
        # Another forward may have come between, with other values for a parameter.
        self._load_parameters(call)
        binding = self._binding
        state = {
            at: self._value(at).clone()
            for at in binding.places.keys() & {*binding.written, *binding.unwritten}
        }
        with self.poisoned_memory() if poisoned else nullcontext():
            gradients = self._gradients(call, run, cotangents)
        for at, before in state.items():
            if not same_bits(to_array(self._value(at)), to_array(before)):
                raise Fault(
                    f"the backward updates {call.names[at]}, and the task's does not\n"
                    "a checkpointed forward runs twice, and so do its updates"
                )
        # The other process has only copies, in which this cannot be seen.
        for at, gradient, returned in earlier:
            if not same_bits(gradient, returned):
                raise Fault(f"the gradient to {call.names[at]} was overwritten")
        earlier[:] = [(at, each, each.copy()) for at, each in zip(call.wrt, gradients) if each is not None]
        return gradients

    def _gradients(self, call: Call, run: Run, cotangents: Arrays) -> Arrays:
        assert run.pullback is not None
        gradients = list(_arrays(run.pullback(cotangents)))
        for index, at in enumerate(call.wrt):
            if at in call.pinned and (whole := gradients[index]) is not None:
                part = self._binding.places[at].window.read(to_tensor(whole))
                gradients[index] = to_array(part.to(to_tensor(call.arrays[at]).dtype))
        return gradients

    def read_back(self, number: int) -> tuple[Arrays, Arrays, Arrays]:
        call, run, _ = self._forwards[number]
        assert run.read_back is not None
        inputs, outputs, cotangents = run.read_back()
        own = [None if at in call.pinned else each for at, each in enumerate(inputs)]
        return _arrays(own), _arrays(outputs), _arrays(cotangents)

    def in_float64(self, call: Call, cotangents: Arrays | None) -> list[Array]:
        """The outputs of a float64 copy of the model or, with `cotangents`, its gradients."""
        with OpLog() as log:
            backward.reached(self, self._run_model, call)
        if log.roundoff > max(dtype_of(each).roundoff for each in call.arrays if each.size):
            raise TypeError("it computes in a narrower dtype than its inputs have")
        self._restart()
        wide = Solution(copy.deepcopy(self.model).double(), self.device)
        written = {
            at: torch.promote_types(dtype, torch.float64) for at, dtype in self._binding.written.items()
        }
        wide.bind(replace(self._binding, written=written))
        call = call.with_arrays([widen(each) if dtype_of(each).inexact else each for each in call.arrays])
        run = wide.forward(wide._run_model, call)
        found = run.outputs if cotangents is None else wide._gradients(call, run, cotangents)
        return [widen(to_array(each)) for each in found]

    def ops_used(self, call: Call) -> set[str]:
        if self.model.training != self._training:
            self.model.train(self._training)
        tensors = self.tensors(call)
        with torch.no_grad(), Ops() as ops:
            call.apply(lambda *inputs, state: self.model(*inputs), tensors)
        return ops.names

    def tensors(self, call: Call) -> list[torch.Tensor]:
        self._restart()
        self._load_parameters(call)
        if self._reused is None:
            inputs = super().tensors(call.with_wrt([at for at in call.wrt if at not in call.pinned]))
            own = {at: each for at in call.pinned if (each := self._parameter(at)) is not None}
            return [own.get(at, each) for at, each in enumerate(inputs)]
        with torch.no_grad():
            for at, array in enumerate(call.arrays):
                if at not in call.pinned:
                    self._reused[at].copy_(to_tensor(array))
        return self._reused

    def _load_parameters(self, call: Call) -> None:
        while self._as_built:
            name, data = self._as_built.popitem()
            self._now(name).data = data
        for at, (name, window) in self._binding.places.items():
            if call.arrays[at].size:
                parameter = self._now(name)
                self._as_built.setdefault(name, parameter.data)
                parameter.data = parameter.data.clone()
                window.write(parameter.data, to_tensor(call.arrays[at]))

    def apply(self, fn: Callable[..., Any], call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
        wanted = {id(tensors[at]) for at in call.wrt}
        unwanted = [tensors[at] for at in call.pinned if wanted and id(tensors[at]) not in wanted]
        # Autocast that was turned on for good would keep its casts of other values.
        torch.clear_autocast_cache()
        # A solution that has turned grad off has no gradient.
        with torch.set_grad_enabled(bool(call.wrt) and torch.is_grad_enabled()), backward.frozen(unwanted):
            return super().apply(fn, call if self._reused is None else replace(call, mutates=()), tensors)

    def _run_model(self, *inputs: Any, state: Any) -> Any:
        binding, given = self._binding, backward.tensors_among(inputs)
        outputs = in_order_of(binding.labels, self.model(*inputs))
        for output in outputs:
            if type(output) not in (torch.Tensor, torch.nn.Parameter, int, float, bool):
                raise Fault(
                    f"the output is a {type(output).__name__}, not a plain tensor\n"
                    "such an object may put off its work, or answer a comparison as it likes"
                )
        for at, name in binding.unwritten.items():
            held, window = binding.places[at]
            if not same_bits(to_array(self._value(at)), to_array(window.read(self._start[held][1]))):
                raise Fault(f"the forward changes the buffer {name}, and the task's does not")
        for at, dtype in binding.written.items():
            after = self._value(at) if at in binding.places else given[at].detach()
            outputs.append(after.to(self.device, dtype, copy=True))
        return outputs


def _arrays(values: Sequence[Any]) -> Arrays:
    return [None if each is None else to_array(each) for each in values]
