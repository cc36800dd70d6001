"""A task file, as a Call and the function that says what is right."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.backends.torch_arrays import snapshot
from harness.frontends import memory
from harness.frontends.task_files import loading
from harness.frontends.task_files.options import Options
from harness.model.call import Call
from harness.model.errors import UsageError, unknown_name
from harness.model.tree import Slot, map_leaves

NAMES = ("Model", "get_inputs", "get_init_inputs")
# The keyword under which the Call holds the model's parameters and buffers.
STATE = "state"


class Problem:
    def __init__(self, path: Path, options: Options, device: str) -> None:
        self.path, self._options, self._device = path, options, device
        self._module = loading.load(path, "task", NAMES, options.constants)
        for name in options.constants.keys() - vars(self._module).keys():
            raise UsageError(
                f"--set, for {path}: {unknown_name('constant', name, loading.constants_of(path))}"
            )
        self._require_room()
        self.model = self._model().to(device)
        self.call = self._call(self._inputs(options.seed))

    def init_arguments(self) -> Sequence[Any]:
        loading.seed_everything(self._options.seed)
        with loading.blaming(f"get_init_inputs() of {self.path} fails", self.path):
            return list(self._module.get_init_inputs())

    def _model(self) -> torch.nn.Module:
        arguments, options = self.init_arguments(), self._options
        with loading.blaming(f"the Model of {self.path} cannot be built", self.path):
            return loading.build(self._module.Model, arguments, options.seed, options.dtype, not options.eval)

    def _inputs(self, seed: int) -> list[Any]:
        # Not the model's seed, or the inputs would repeat its first weights.
        loading.seed_everything(seed + 1)
        with loading.blaming(f"get_inputs() of {self.path} fails", self.path):
            inputs = self._module.get_inputs()
            if not isinstance(inputs, list | tuple):
                raise TypeError(f"it must return a list, not a {type(inputs).__name__}")
        return list(inputs)

    def _require_room(self) -> None:
        """On the meta device, where a tensor takes no memory. Not every task can be built there."""
        tensors: list[Any] = []
        with suppress(UsageError), torch.device("meta"):
            map_leaves(lambda leaf, _: tensors.append(leaf), self._inputs(self._options.seed))
            tensors += self._model().state_dict().values()
        memory.require_room(memory.wide_bytes(list(filter(torch.is_tensor, tensors))), self._device)

    def _call(self, inputs: Sequence[Any]) -> Call:
        tensors: list[torch.Tensor] = []
        names: list[str] = []

        def take(leaf: Any, name: str) -> Any:
            if not torch.is_tensor(leaf):
                return leaf
            cast = self._options.dtype and leaf.is_floating_point()
            tensors.append(leaf.to(getattr(torch, str(self._options.dtype))) if cast else leaf)
            names.append(name)
            return Slot(len(tensors) - 1)

        labels = self._labels(len(inputs))
        args = tuple(map_leaves(take, value, label) for value, label in zip(inputs, labels))
        count = len(tensors)
        if not count:
            raise UsageError(f"the task proves nothing: get_inputs() of {self.path} returns no tensor")
        state = {name: take(each, name) for name, each in self._state().items()}
        wrt = [
            at
            for at, each in enumerate(tensors)
            if (each.is_floating_point() or each.is_complex()) and (at < count or each.requires_grad)
        ]
        arrays, pinned = list(map(snapshot, tensors)), tuple(range(count, len(tensors)))
        return Call(
            self.path.stem, args, {STATE: state}, arrays, tuple(names), tuple(wrt), self._device, pinned
        )

    def _state(self) -> dict[str, torch.Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    def _labels(self, count: int) -> list[str]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return named[:count] + [f"input {at}" for at in range(len(named), count)]

    def redrawn(self, call: Call, number: int) -> Call:
        """`call` with the inputs that the task gives under another seed."""
        other = self._call(self._inputs(self._options.seed + number))
        if other.names != call.names:
            return call
        arrays = [call.arrays[at] if at in call.pinned else new for at, new in enumerate(other.arrays)]
        return replace(call, args=other.args, arrays=arrays)

    def forward(self, *inputs: Any, state: dict[str, torch.Tensor]) -> Any:
        """The model, on the tensors given. It may write to its buffers, and to its inputs."""
        buffers = {name: state[name].clone() for name, _ in self.model.named_buffers()}
        return torch.func.functional_call(self.model, state | buffers, inputs)

    def reference(self, *inputs: Any, state: dict[str, torch.Tensor]) -> Any:
        """As `forward`, which it keeps from writing to the inputs."""
        copies = map_leaves(lambda leaf, _: leaf.clone() if torch.is_tensor(leaf) else leaf, inputs)
        return self.forward(*copies, state=state)
