"""A solution's model, in its own process, as a backend for the task's Call."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from harness import engine, torch_private
from harness.adapters.outputs import Form
from harness.adapters.torch.arguments import gather
from harness.adapters.torch.backend import UsersFunction
from harness.adapters.torch.caches import left_as_found
from harness.adapters.torch.plan import task_for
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
from harness.task_files.outputs import matched
from harness.task_files.places import Place, places_holding, tensors_of
from harness.variants.traits import is_constant

_FORWARD_WRITES = "the forward changes the buffer {}, and the task's does not"
_BACKWARD_WRITES = """the backward updates {}, and the task's does not
a checkpointed forward runs twice, and so do its updates"""


@dataclass(frozen=True)
class Binding:
    """How the model stands to the task's. Positions are those of the Call."""

    form: Form | None = None
    places: Mapping[int, Place] = field(default_factory=dict)
    # The inputs, parameters and buffers whose values after the call follow the outputs.
    written: Sequence[int] = ()
    # The buffers that the call must leave as they are.
    unwritten: Sequence[int] = ()
    # Whether the task's model has state. If not, whatever the solution remembers lives on, as in use.
    resets: bool = False

    @property
    def state(self) -> list[int]:
        return [at for at in self.places if at in (*self.written, *self.unwritten)]


class Solution(TorchBackend):
    """A Call's pinned arrays come empty unless they changed. The model's own tensors stand in for them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._training = model, model.training
        self._held = tensors_of(model)
        self._binding = Binding()
        # By id: each live forward, and the gradients that its last backward returned, each with a copy.
        self._runs: dict[int, tuple[Call, Run, list[tuple[int, Array, Array]]]] = {}
        self._reused: list[torch.Tensor] | None = None
        # By name: what each call starts from, and the built values of parameters that hold others for now.
        self._start: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._as_built: dict[str, torch.Tensor] = {}

    def locate(self, wanted: Mapping[int, tuple[str, Array]]) -> tuple[dict[int, Place], dict[str, int]]:
        """Where it holds these values, and the sizes of its other constant parameters and buffers."""
        places: dict[int, Place] = {}
        for by_name in (True, False):
            for at, (name, array) in wanted.items():
                named = {name: self._held[name]} if name in self._held else {}
                # A constant looks like any other, so it needs its name.
                telling = array.size == 1 or not is_constant(array)
                found = places_holding(to_tensor(array), named if by_name or not telling else self._held)
                free = (place for place in found if place not in places.values())
                if at not in places and (place := next(free, None)):
                    places[at] = place
        spare = self._model.state_dict().keys() - {place.name for place in places.values()}
        arrays = {name: to_array(held.tensor) for name, held in self._held.items() if name in spare}
        return places, {name: array.size for name, array in arrays.items() if is_constant(array)}

    def bind(self, binding: Binding) -> None:
        self._restart()
        self._binding = binding
        names = {binding.places[at].name for at in binding.state}
        names |= {name for name, held in self._held.items() if binding.resets and held.role == "buffer"}
        self._start = {name: (self._now(name), self._now(name).detach().clone()) for name in names}

    def _restart(self) -> None:
        for name, (tensor, values) in self._start.items():
            for ref in self._held[name].refs:
                ref.set(tensor)
            # Through `data`, as an earlier forward may have saved it for a backward that is still to come.
            tensor.data.copy_(values)

    def _now(self, name: str) -> torch.Tensor:
        """The model may have put another tensor in its place."""
        return self._held[name].refs[0].get()  # type: ignore[no-any-return]

    def _value(self, at: int) -> torch.Tensor:
        name, window = self._binding.places[at]
        return window.read(self._now(name).detach())

    def enter_eval_mode(self, call: Call, state: Mapping[int, Array], binding: Binding) -> None:
        """As training does: after a step, which leaves this `state` but for rounding."""
        self.apply(None, call, self.tensors(call))
        for at in state.keys() & self._binding.places.keys():
            name, window = self._binding.places[at]
            window.write(self._now(name).data, to_tensor(state[at]))
        self._model.eval()
        self._start = {}
        self.bind(binding)

    def reach(self, call: Call) -> backward.Reach:
        call = call.with_wrt([at for at in call.wrt if at not in call.pinned or at in self._parameters()])
        tensors, own = self.tensors(call), {name: self._now(name) for name in self._own_parameters()}
        return backward.reach(self.apply(None, call, tensors), call, tensors, own)

    def _parameters(self) -> dict[int, torch.Tensor]:
        """By position, those that hold one of the task's tensors and take a gradient."""
        places = self._binding.places.items()
        found = {at: self._now(name) for at, (name, _) in places if self._held[name].role == "parameter"}
        return {at: tensor for at, tensor in found.items() if tensor.requires_grad}

    def _own_parameters(self) -> Iterator[str]:
        """Those that take a gradient, and are more than a rearrangement of the task's."""
        for name, held in self._held.items():
            placed = sum(place.window.size for place in self._binding.places.values() if place.name == name)
            if held.tensor.requires_grad and held.tensor.is_leaf and placed < held.tensor.numel():
                yield name

    def check_own_gradients(self, call: Call, names: Sequence[str], settings: Settings) -> Outcome:
        """As `harness.check` with no reference: are they the derivative of the forward?"""
        model, (args, _) = self._model, call.bind(self.tensors(call.with_wrt(())))

        def solution(*inputs: Any) -> Any:
            return model(*torch_private.tree_map_only(torch.Tensor, torch.clone, inputs))

        with _frozen(held.tensor for name, held in self._held.items() if name not in names):
            example = gather(solution, args, {}, [], None)
            call = example.call("ModelNew").with_wrt([at for at in example.wrt if at in example.pinned])
            with left_as_found(solution), engine.session(UsersFunction(), call.device):
                outcome = engine.run(task_for(solution, call, None, settings)).checks["gradient"]
        return Outcome(outcome.status, outcome.message)

    def release(self, run_ids: Iterable[int]) -> None:
        for run_id in run_ids:
            del self._runs[run_id]

    def run(self, call: Call, before: Call | None) -> tuple[int, Arrays, Any]:
        """With `before`, its values go through the very same tensors first."""
        try:
            if before is not None:
                self._reused = self.tensors(before)
                self.apply(None, before, self._reused)
            run = self.forward(None, call)
        finally:
            self._reused = None
        self._runs[id(run)] = call, run, []
        return id(run), run.outputs, run.devices

    def pull(self, run_id: int, cotangents: Arrays) -> Arrays:
        call, run, earlier = self._runs[run_id]
        # Another forward may have come between, with other values for a parameter.
        self._load_parameters(call)
        with self._unchanged(call, self._binding.state, _BACKWARD_WRITES):
            gradients = self._gradients(call, run, cotangents)
        # The other process has only copies, in which this cannot be seen.
        for at, gradient, returned in earlier:
            if not same_bits(gradient, returned):
                raise Fault(f"the gradient to {call.names[at]} was overwritten")
        earlier[:] = [(at, grad, grad.copy()) for at, grad in zip(call.wrt, gradients) if grad is not None]
        return gradients

    def _gradients(self, call: Call, run: Run, cotangents: Arrays) -> Arrays:
        assert run.pullback is not None
        gradients = list(run.pullback(cotangents))
        for index, at in enumerate(call.wrt):
            if at in call.pinned and (whole := gradients[index]) is not None:
                part = self._binding.places[at].window.read(to_tensor(whole))
                gradients[index] = to_array(part.to(to_tensor(call.arrays[at]).dtype))
        return gradients

    def read_back(self, run_id: int) -> tuple[Arrays, Arrays, Arrays]:
        call, run, _ = self._runs[run_id]
        assert run.read_back is not None
        inputs, outputs, cotangents = run.read_back()
        return [None if at in call.pinned else array for at, array in enumerate(inputs)], outputs, cotangents

    def in_float64(self, call: Call, cotangents: Arrays | None) -> list[Array]:
        """The outputs of a float64 copy of the model or, with `cotangents`, its gradients."""
        with OpLog() as log:
            self.reach(call)
        if log.roundoff > max(dtype_of(array).roundoff for array in call.arrays if array.size):
            raise TypeError("it computes in a narrower dtype than its inputs have")
        self._restart()
        wide = Solution(copy.deepcopy(self._model).double())
        wide.bind(self._binding)
        call = call.with_arrays([widen(array) if dtype_of(array).inexact else array for array in call.arrays])
        run = wide.forward(None, call)
        found = run.outputs if cotangents is None else wide._gradients(call, run, cotangents)
        return [widen(to_array(array)) for array in found]

    def ops_used(self, call: Call) -> set[str]:
        if self._model.training != self._training:
            self._model.train(self._training)
        inputs, _ = call.bind(self.tensors(call.with_wrt(())))
        with torch.no_grad(), OpLog() as log:
            self._model(*inputs)
        return computing_ops(log)

    def tensors(self, call: Call) -> list[torch.Tensor]:
        self._restart()
        self._load_parameters(call)
        if self._reused is None:
            inputs = super().tensors(call.with_wrt([at for at in call.wrt if at not in call.pinned]))
            parameters = self._parameters()
            return [parameters.get(at, tensor) for at, tensor in enumerate(inputs)]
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

    def apply(self, fn: None, call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
        wanted = {id(tensors[at]) for at in call.wrt}
        unwanted = [tensors[at] for at in call.pinned if wanted and id(tensors[at]) not in wanted]
        # Autocast that was turned on for good would keep its casts of other values.
        torch.clear_autocast_cache()
        call = call if self._reused is None else replace(call, mutates=())
        # A solution that has turned grad off has no gradient.
        with torch.set_grad_enabled(bool(call.wrt) and torch.is_grad_enabled()), _frozen(unwanted):
            return super().apply(partial(self._run_model, call), call, tensors)

    def _run_model(self, call: Call, *inputs: Any, state: Any) -> list[Any]:
        binding, given = self._binding, tensors_among(inputs)
        with self._unchanged(call, binding.unwritten, _FORWARD_WRITES):
            outputs = matched(binding.form, self._model(*inputs))
        for output in outputs:
            if type(output) not in (torch.Tensor, torch.nn.Parameter, int, float, bool):
                raise Fault(
                    f"the output is a {type(output).__name__}, not a plain tensor\n"
                    "such an object may put off its work, or answer a comparison as it likes"
                )
        for at in binding.written:
            after = self._value(at) if at in binding.places else given[at].detach()
            outputs.append(after.to(call.device, to_tensor(call.arrays[at]).dtype, copy=True))
        return outputs

    @contextmanager
    def _unchanged(self, call: Call, positions: Sequence[int], complaint: str) -> Iterator[None]:
        before = {at: to_array(self._value(at)).copy() for at in positions}
        yield
        for at, array in before.items():
            if not same_bits(to_array(self._value(at)), array):
                raise Fault(complaint.format(call.names[at]))


def computing_ops(log: OpLog) -> set[str]:
    return {entry.name for entry in log.entries if not entry.is_view} - {"clone", "_to_copy", "_unsafe_view"}


def tensors_among(inputs: Any) -> list[torch.Tensor]:
    """In the order of a Call's positions."""
    return list(filter(torch.is_tensor, torch_private.tree_leaves(inputs)))


@contextmanager
def _frozen(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf:
                stack.callback(tensor.requires_grad_(False).requires_grad_)
        yield
