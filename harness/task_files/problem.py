"""A task file, as a Call and the function that says what is right."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.adapters import memory
from harness.backends.torch_arrays import snapshot, to_array
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.errors import UsageError, unknown_name
from harness.model.tree import Slot, map_leaves
from harness.task_files import loading
from harness.task_files.backward import copies_of, tensors_among
from harness.task_files.options import Options
from harness.task_files.places import is_plain

NAMES = ("Model", "get_inputs", "get_init_inputs")
# The keyword under which the Call holds the model's parameters and buffers.
STATE = "state"


class Problem:
    def __init__(self, path: Path, options: Options, device: str) -> None:
        self.path, self.options, self._device = path, options, device
        self.module = loading.load(path, "task", NAMES, options.constants)
        for name in options.constants.keys() - vars(self.module).keys():
            raise UsageError(
                f"--set, for {path}: {unknown_name('constant', name, loading.constants_of(path))}"
            )
        self._require_room()
        self.model = self._model().to(device)
        inputs = self._inputs(options.seed)
        self._make_buffers_of_state(inputs)
        self.call = self._call(inputs)
        names = {name for name, _ in self.model.named_buffers()}
        self.buffers = {at for at in self.call.pinned if self.call.names[at] in names}
        # The names of the buffers, and of any parameter that the model is found to write to.
        self.writable = names

    def init_arguments(self) -> Sequence[Any]:
        loading.seed_everything(self.options.seed)
        with loading.blaming(f"get_init_inputs() of {self.path} fails", self.path):
            return list(self.module.get_init_inputs())

    def _model(self, other_seed: int = 0) -> torch.nn.Module:
        arguments, options = self.init_arguments(), replace(self.options, seed=self.options.seed + other_seed)
        with loading.blaming(f"the Model of {self.path} cannot be built", self.path):
            return loading.build(self.module.Model, arguments, options)

    def _make_buffers_of_state(self, inputs: Sequence[Any]) -> None:
        """A plain attribute that the forward updates, such as a hidden state, is a buffer in all but name."""
        if not (before := _attributes(self.model)):
            return
        after = {}
        # A model that fails here is reported by its first real run.
        with suppress(Exception), torch.no_grad():
            twin = copy.deepcopy(self.model)
            twin(*map_leaves(lambda leaf, _: self._as_given(leaf), inputs))
            after = _attributes(twin)
        for (owner, name), tensor in before.items():
            now = after.get((owner, name), tensor)
            if now.shape == tensor.shape and not same_bits(to_array(now.to(tensor)), to_array(tensor)):
                delattr(module := self.model.get_submodule(owner), name)
                module.register_buffer(name, self._as_given(tensor), persistent=False)

    def _as_given(self, leaf: Any) -> Any:
        return self._cast(leaf).to(self._device, copy=True) if torch.is_tensor(leaf) else leaf

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.options.dtype
        return tensor.to(getattr(torch, dtype)) if dtype and tensor.is_floating_point() else tensor

    def drawn_at_random(self) -> set[int]:
        """The positions of the parameters and buffers that another seed gives other values."""
        other, call = _state(self._model(other_seed=2)) if self.call.pinned else {}, self.call
        return {
            at
            for at in call.pinned
            if call.names[at] in other and not same_bits(to_array(other[call.names[at]]), call.arrays[at])
        }

    def after_the_call(self, at: int) -> str:
        """As a message names a tensor that the model writes to."""
        kind = "buffer" if at in self.buffers else "parameter" if at in self.call.pinned else "input"
        return f"the {kind} {self.call.names[at]} after the call"

    def is_idle_count(self, at: int) -> bool:
        """A batch norm with a momentum never reads its count, and PyTorch loads one that lacks it."""
        owner, _, name = self.call.names[at].rpartition(".")
        momentum = getattr(self.model.get_submodule(owner), "momentum", None)
        return name == "num_batches_tracked" and momentum is not None

    def _inputs(self, seed: int) -> list[Any]:
        # Not the model's seed, or the inputs would repeat its first weights.
        loading.seed_everything(seed + 1)
        with loading.blaming(f"get_inputs() of {self.path} fails", self.path):
            inputs = self.module.get_inputs()
            if not isinstance(inputs, list | tuple):
                raise TypeError(f"it must return a list, not a {type(inputs).__name__}")
        return list(inputs)

    def _require_room(self) -> None:
        """On the meta device, where a tensor takes no memory. Not every task can be built there."""
        tensors: list[Any] = []
        with suppress(UsageError), torch.device("meta"):
            map_leaves(lambda leaf, _: tensors.append(leaf), self._inputs(self.options.seed))
            tensors += self._model().state_dict().values()
        memory.require_room(memory.wide_bytes(list(filter(torch.is_tensor, tensors))), self._device)

    def _call(self, inputs: Sequence[Any]) -> Call:
        tensors: list[torch.Tensor] = []
        names: list[str] = []

        def take(leaf: Any, name: str) -> Any:
            if not torch.is_tensor(leaf):
                return leaf
            tensors.append(self._cast(leaf))
            names.append(name)
            return Slot(len(tensors) - 1)

        labels = self._labels(len(inputs))
        args = tuple(map_leaves(take, value, label) for value, label in zip(inputs, labels))
        count = len(tensors)
        if not count:
            raise UsageError(f"the task proves nothing: get_inputs() of {self.path} returns no tensor")
        state = {name: take(each, name) for name, each in _state(self.model).items()}
        wrt = [
            at
            for at, each in enumerate(tensors)
            if (each.is_floating_point() or each.is_complex()) and (at < count or each.requires_grad)
        ]
        arrays, pinned = list(map(snapshot, tensors)), tuple(range(count, len(tensors)))
        return Call(
            self.path.stem, args, {STATE: state}, arrays, tuple(names), tuple(wrt), self._device, pinned
        )

    def _labels(self, count: int) -> list[str]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return named[:count] + [f"input {at}" for at in range(len(named), count)]

    def redrawn(self, call: Call, number: int) -> Call:
        """`call` with the inputs that the task gives under another seed."""
        other = self._call(self._inputs(self.options.seed + number))
        if other.names != call.names:
            return call
        arrays = [call.arrays[at] if at in call.pinned else new for at, new in enumerate(other.arrays)]
        return replace(call, args=other.args, arrays=arrays)

    def forward(self, inputs: Sequence[Any], state: dict[str, torch.Tensor], evaluating: bool) -> Any:
        """The model, on the tensors given. It may write to any of them, and rebind those in `state`."""
        modes = {module: module.training for module in self.model.modules()}
        try:
            if evaluating:
                self.model.eval()
            return torch.func.functional_call(self.model, state, tuple(inputs))
        finally:
            for module, training in modes.items():
                module.training = training

    def reference(self, written: Sequence[int] = (), evaluating: bool = False) -> Callable[..., Any]:
        """A function of the Call's arguments, which it leaves as they are.

        It returns the model's outputs, and then what the model leaves in the tensors at `written`.
        """

        def reference(*inputs: Any, state: dict[str, torch.Tensor]) -> Any:
            inputs = copies_of(inputs)
            state = {name: each.clone() if name in self.writable else each for name, each in state.items()}
            result = self.forward(inputs, state, evaluating)
            after = [*tensors_among(inputs), *state.values()]
            return [result, *(after[at].detach() for at in written)]

        return reference


def _state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _attributes(model: torch.nn.Module) -> dict[tuple[str, str], torch.Tensor]:
    """The tensors that are neither parameters nor buffers, by their module's name and their own."""
    return {
        (owner, name): value
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if is_plain(value)
    }
