"""The solution's process. It is given inputs, and never the task's code or its results."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import engine, torch_private
from harness.backends.liveness import why_dead
from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array, to_tensor
from harness.engine.isolation import Child
from harness.frontends.task_files import loading
from harness.frontends.task_files.options import Options
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Fault
from harness.model.tree import flatten_outputs
from harness.oracles.torch_modes import Watch


class Raised(NamedTuple):
    """What comes back in place of a value."""

    error: str
    # Whether it is wrong on any input, and whether nothing more can be run.
    fault: bool = False
    device_lost: bool = False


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


def reached(backend: TorchBackend, fn: Any, call: Call) -> list[int]:
    """The positions in `call.wrt` that a backward gives a gradient."""
    run = backend.forward(fn, call)
    assert run.pullback is not None
    outputs = list(map(to_array, run.outputs))
    gradients = run.pullback([np.ones_like(each) if dtype_of(each).inexact else None for each in outputs])
    return [at for at, gradient in zip(call.wrt, gradients) if gradient is not None]


def start(child: Child, path: Path, arguments: Sequence[Any], options: Options, device: str) -> Raised | None:
    module = loading.load(path, "solution", ["ModelNew"], options.constants)
    try:
        model = loading.build(module.ModelNew, arguments, options.seed, options.dtype, not options.eval)
        child.state = Solution(model.to(device), path, device)
    except Exception as error:
        return Raised(loading.located(error, path))
    return None


def serve(child: Child, method: str, released: Sequence[int], *args: Any) -> Any:
    solution: Solution = child.state
    for number in released:
        solution.runs.pop(number, None)
    try:
        with engine.session(solution, solution.device):
            return getattr(solution, method)(*args)
    except Exception as error:
        if dead := why_dead(solution, solution.device, str(error)):
            return Raised(dead, device_lost=True)
        fault = isinstance(error, Fault)
        return Raised(str(error) if fault else loading.located(error, solution.path), fault)


class Solution(TorchBackend):
    """A Call's pinned arrays come empty unless they changed. The model's parameters stand in for them."""

    def __init__(self, model: torch.nn.Module, path: Path, device: str) -> None:
        self.model, self.path, self.device = model, path, device
        self.runs: dict[int, Run] = {}
        self._parameters: dict[int, torch.Tensor] = {}
        self._buffers = [(each, each.clone()) for each in model.buffers()]
        self._reused: list[torch.Tensor] | None = None
        # The values that they were built with, of those parameters that hold others for now.
        self._as_built: dict[int, torch.Tensor] = {}

    def match(self, parameters: Mapping[int, tuple[str, Array]]) -> list[int]:
        """The positions of those of the task's parameters that the model has too, with the same values."""
        own = dict(self.model.named_parameters())

        def same(name: str, array: Array) -> bool:
            return name in own and np.array_equal(to_array(own[name]), array)

        # By name first. Several may hold the same values, such as ones, and then no more can be told.
        for by_name in (True, False):
            for at, (name, array) in parameters.items():
                found = [each for each in ([name] if by_name else own) if same(each, array)]
                rivals = sum(
                    np.array_equal(array, other)
                    for place, (_, other) in parameters.items()
                    if not by_name and place not in self._parameters
                )
                if at not in self._parameters and len(found) == 1 and rivals <= 1:
                    self._parameters[at] = own.pop(found[0])
        return [at for at, each in self._parameters.items() if each.requires_grad]

    def reached(self, call: Call) -> list[int]:
        return reached(self, self._run_model, call)

    def run(self, number: int, call: Call, before: Call | None, poisoned: bool) -> tuple[Arrays, Any]:
        """With `before`, its values go through the very same tensors first."""
        try:
            if before is not None:
                self._reused = self.tensors(before)
                self.apply(self._run_model, before, self._reused)
            with self.poisoned_memory() if poisoned else nullcontext():
                run = self.runs[number] = self.forward(self._run_model, call)
        finally:
            self._reused = None
        return _arrays(run.outputs), run.devices

    def pull(self, number: int, state: Arrays, cotangents: Arrays, poisoned: bool) -> Arrays:
        # Another forward may have come between, with other values for a parameter.
        self._load_parameters(state)
        pullback = self.runs[number].pullback
        assert pullback is not None
        with self.poisoned_memory() if poisoned else nullcontext():
            return _arrays(pullback(cotangents))

    def read_back(self, number: int, pinned: Sequence[int]) -> tuple[Arrays, Arrays, Arrays]:
        read_back = self.runs[number].read_back
        assert read_back is not None
        inputs, outputs, cotangents = read_back()
        own = [None if at in pinned else each for at, each in enumerate(inputs)]
        return _arrays(own), _arrays(outputs), _arrays(cotangents)

    def in_float64(self, call: Call, cotangents: Arrays | None) -> list[Array]:
        """The outputs of a float64 copy of the model or, with `cotangents`, its gradients."""
        with Watch() as watch:
            reached(self, self._run_model, call)
        if watch.roundoff > max(dtype_of(each).roundoff for each in call.arrays if each.size):
            raise TypeError("it computes in a narrower dtype than its inputs have")
        model, parameters = copy.deepcopy((self.model, self._parameters))
        wide = Solution(model.double(), self.path, self.device)
        wide._parameters = parameters
        arrays = [widen(each) if dtype_of(each).inexact else each for each in call.arrays]
        run = wide.forward(wide._run_model, call.with_arrays(arrays))
        assert run.pullback is not None
        found = run.outputs if cotangents is None else run.pullback(cotangents)
        return [widen(to_array(each)) for each in found]

    def ops_used(self, call: Call) -> set[str]:
        tensors = self.tensors(call)
        with torch.no_grad(), Ops() as ops:
            call.apply(lambda *inputs, state: self.model(*inputs), tensors)
        return ops.names

    def tensors(self, call: Call) -> list[torch.Tensor]:
        self._load_parameters(call.arrays)
        if self._reused is None:
            inputs = super().tensors(call.with_wrt([at for at in call.wrt if at not in call.pinned]))
            return [self._parameters.get(at, each) for at, each in enumerate(inputs)]
        with torch.no_grad():
            for at, array in enumerate(call.arrays):
                if at not in call.pinned:
                    self._reused[at].copy_(to_tensor(array))
        return self._reused

    def _load_parameters(self, arrays: Arrays) -> None:
        for at, parameter in self._parameters.items():
            if at in self._as_built:
                parameter.data = self._as_built.pop(at)
            if (array := arrays[at]) is not None and array.size:
                self._as_built[at] = parameter.data
                parameter.data = torch.empty_like(parameter.data).copy_(to_tensor(array))

    def apply(self, fn: Callable[..., Any], call: Call, tensors: Sequence[torch.Tensor]) -> list[Any]:
        for buffer, first in self._buffers:
            # Through `data`, as an earlier forward may have saved it for a backward that is still to come.
            buffer.data.copy_(first)
        with torch.set_grad_enabled(bool(call.wrt)):
            return super().apply(fn, call if self._reused is None else replace(call, mutates=()), tensors)

    def _run_model(self, *inputs: Any, state: Any) -> Any:
        result = self.model(*inputs)
        for output in flatten_outputs(result):
            if type(output) not in (torch.Tensor, torch.nn.Parameter, int, float, bool):
                raise Fault(
                    f"the output is a {type(output).__name__}, not a plain tensor\n"
                    "such an object may put off its work, or answer a comparison as it likes"
                )
        return result


def _arrays(values: Sequence[Any]) -> Arrays:
    return [None if each is None else to_array(each) for each in values]
