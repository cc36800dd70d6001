"""A task file as a Call, with the model that says what is right and what that model does to its tensors."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.adapters import memory
from harness.adapters.outputs import Form, form_of
from harness.adapters.signatures import positional_names
from harness.adapters.torch.flat_function import numbers_in
from harness.adapters.torch.plan import task_for
from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import snapshot, to_array
from harness.judge.elements import same_bits
from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal, UsageError, unknown_name, users_code
from harness.model.tree import Slot, map_leaves, require_shallow
from harness.oracles.native_run import own_tensors
from harness.oracles.op_log import OpLog
from harness.task_files import backward, loading
from harness.task_files.options import Options
from harness.task_files.places import is_plain
from harness.task_files.solution import computing_ops, tensors_among
from harness.torch_private import tree_map_only, version_of
from harness.variants.validity import on_the_cpu


class Effects(NamedTuple):
    """What one forward of the task's model does."""

    ops: set[str]
    form: Form | None
    # By position, what it leaves in each input, parameter and buffer that it writes to.
    written: dict[int, Array]


class Problem:
    """Its `call` holds the inputs, and then the parameters and buffers: pinned, under the keyword "state"."""

    def __init__(self, path: Path, options: Options, device: str) -> None:
        self.path, self.options, self._device = path, options, device
        self.module = loading.load(path, "task", ("Model", "get_inputs", "get_init_inputs"), options, {})
        for name in options.constants.keys() - vars(self.module).keys():
            unknown = unknown_name("constant", name, loading.constants_of(path))
            raise UsageError(f"--set, for {path}: {unknown}")
        self._require_room()
        self.model = self._model(options.seed).to(device)
        inputs = self._inputs(options.seed)
        self._make_buffers_of_state(inputs)
        call = self._call(inputs)
        # The names of the buffers, and of any parameter that the model is found to write to.
        self._writable = {name for name, _ in self.model.named_buffers()}
        self.buffers = {at for at in call.pinned if call.names[at] in self._writable}
        self.trainable = {*call.wrt} & {*call.pinned}
        self.effects = self.effects_on(call)
        # The parameters and buffers that the forward updates.
        self.updated = [at for at in self.effects.written if at in call.pinned]
        # The positions that get a gradient. Those in `call.wrt` may be asked for one.
        wrt, self.reached = backward.differentiable(self.reference(), call)
        mutates = tuple(at for at in self.effects.written if at not in call.pinned)
        self.call = replace(call, mutates=mutates).with_wrt(wrt)
        self._tasks: dict[tuple[tuple[int, ...], bool], Task] = {}

    def init_arguments(self) -> Sequence[Any]:
        loading.seed_everything(self.options.seed)
        with loading.blaming(f"get_init_inputs() of {self.path} fails", self.path):
            arguments = list(self.module.get_init_inputs())
            require_shallow(arguments, "its result")
        return arguments

    def _model(self, seed: int) -> torch.nn.Module:
        arguments = self.init_arguments()
        loading.seed_everything(seed)
        with loading.blaming(f"the Model of {self.path} cannot be built", self.path):
            return loading.prepared(self.module.Model(*arguments), self.options)

    def _inputs(self, seed: int) -> list[Any]:
        # Not the model's seed, or the inputs would repeat its first weights.
        loading.seed_everything(seed + 1)
        with loading.blaming(f"get_inputs() of {self.path} fails", self.path):
            inputs = self.module.get_inputs()
            if not isinstance(inputs, list | tuple):
                raise TypeError(f"it must return a list, not a {type(inputs).__name__}")
            require_shallow(inputs, "its result")
        return list(inputs)

    def _require_room(self) -> None:
        """On the meta device, where a tensor takes no memory. Not every task can be built there."""
        tensors = []
        with suppress(UsageError), torch.device("meta"):
            tensors += tensors_among(self._inputs(self.options.seed))
            tensors += tensors_among(self._model(self.options.seed).state_dict())
        memory.require_room(memory.wide_bytes(tensors), self._device)

    def _make_buffers_of_state(self, inputs: Sequence[Any]) -> None:
        """A plain attribute that the forward updates, such as a hidden state, is a buffer in all but name."""

        def on_device(tensor: torch.Tensor) -> torch.Tensor:
            return self._cast(tensor).to(self._device, copy=True)

        before, after = _attributes(self.model), {}
        if before:
            # A model that fails here is reported by its first real run.
            with suppress(Exception), torch.no_grad():
                twin = copy.deepcopy(self.model)
                twin(*tree_map_only(torch.Tensor, on_device, inputs))
                after = _attributes(twin)
        for (owner, name), tensor in before.items():
            now = after.get((owner, name), tensor)
            if now.shape == tensor.shape and not same_bits(to_array(now.to(tensor)), to_array(tensor)):
                delattr(module := self.model.get_submodule(owner), name)
                module.register_buffer(name, on_device(tensor), persistent=False)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.options.dtype
        return tensor.to(getattr(torch, dtype)) if dtype and tensor.is_floating_point() else tensor

    def _call(self, inputs: Sequence[Any]) -> Call:
        arrays: list[Array] = []
        names: list[str] = []

        def take(leaf: Any, name: str) -> Any:
            if not torch.is_tensor(leaf):
                return leaf
            arrays.append(snapshot(self._cast(leaf)))
            names.append(name)
            return Slot(len(arrays) - 1)

        labels = positional_names(len(inputs), self.model)
        args = tuple(map_leaves(take, value, label) for value, label in zip(inputs, labels))
        if not arrays:
            raise UsageError(f"the task proves nothing: get_inputs() of {self.path} returns no tensor")
        wrt, state = [at for at, array in enumerate(arrays) if dtype_of(array).inexact], _state(self.model)
        slots = {name: take(tensor, name) for name, tensor in state.items()}
        wrt += [slots[name].index for name, tensor in state.items() if tensor.requires_grad]
        pinned = tuple(slot.index for slot in slots.values())
        return Call(self.path.stem, args, {"state": slots}, arrays, (*names,), (*wrt,), self._device, pinned)

    def redrawn(self, call: Call) -> Call:
        """`call` with the inputs that the task gives under another seed."""
        other = self._call(self._inputs(self.options.seed + 1))
        if other.names != call.names:
            return call
        inputs = {at: array for at, array in enumerate(other.arrays) if at not in call.pinned}
        return with_values(replace(call, args=other.args), inputs)

    def drawn_at_random(self) -> set[int]:
        """The positions of the parameters and buffers that another seed gives other values."""
        other, call = _state(self._model(self.options.seed + 2)) if self.call.pinned else {}, self.call
        known = (at for at in call.pinned if call.names[at] in other)
        return {at for at in known if not same_bits(to_array(other[call.names[at]]), call.arrays[at])}

    def after_the_call(self, at: int) -> str:
        """As a message names a tensor that the model writes to."""
        kind = "buffer" if at in self.buffers else "parameter" if at in self.call.pinned else "input"
        return f"the {kind} {self.call.names[at]} after the call"

    def layer_of(self, at: int) -> tuple[torch.nn.Module, str]:
        """The module that holds a parameter or a buffer, and the tensor's name there."""
        owner, _, name = self.call.names[at].rpartition(".")
        return self.model.get_submodule(owner), name

    def _forward(self, inputs: Sequence[Any], state: dict[str, torch.Tensor], evaluating: bool) -> Any:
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
            inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
            state = {name: held.clone() if name in self._writable else held for name, held in state.items()}
            result = self._forward(inputs, state, evaluating)
            after = tensors_among((inputs, state))
            return [result, *(after[at].detach() for at in written)]

        return reference

    def effects_on(self, call: Call, evaluating: bool = False) -> Effects:
        """Raises UsageError if the model fails, or gives another output on a second call."""
        tensors = own_tensors(call.with_wrt(()))
        versions, (inputs, keywords) = list(map(version_of, tensors)), call.bind(tensors)
        fails = f"the Model of {self.path} fails on its own inputs"
        with loading.blaming(fails, self.path), torch.no_grad(), memory.Meter(call.device), OpLog() as log:
            result = self._forward(inputs, keywords["state"], evaluating)
            form = form_of(result)
        after = [*tensors[: len(tensors) - len(call.pinned)], *keywords["state"].values()]
        # By the count of writes too, as an in-place ReLU leaves the task's own inputs as they were.
        written = {
            at: to_array(now).copy()
            for at, now in enumerate(after)
            if version_of(tensors[at]) != versions[at] or not same_bits(to_array(now), call.arrays[at])
        }
        self._writable |= {call.names[at] for at in written if at in call.pinned}
        with loading.blaming(fails, self.path), torch.no_grad():
            again = call.apply(self.reference((), evaluating), own_tensors(call.with_wrt(())))
        # Noise from the order of a sum does not count.
        if not all(is_close(*pair, 1e-3) for pair in zip(_values(result), _values(again))):
            draws = any(torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in log.ops)
            why = "is random" if draws else "gives another output each time"
            advice = "--eval turns dropout off" if draws else "keep its state in buffers"
            raise UsageError(f"the Model of {self.path} {why}, so no output can be compared; {advice}")
        return Effects(computing_ops(log), form, written)

    def outputs(self, call: Call, written: Sequence[int] = ()) -> list[Array]:
        """Those of `reference`, on the CPU. On a GPU, an input out of range would be a device-side assert."""
        tensors = TorchBackend().tensors(replace(call, device="cpu", wrt=()))
        with on_the_cpu(call), torch.no_grad(), users_code():
            return _values(call.apply(self.reference(written), tensors))

    def has_value(self, call: Call, written: Sequence[int] = ()) -> bool:
        with suppress(Refusal):
            return all(np.isfinite(output).all() for output in self.outputs(call, written))
        return False

    def against_itself(self, written: Sequence[int], evaluating: bool = False) -> Task:
        """The task of checking the model against itself. The solution is then put in its place."""
        if (key := (tuple(written), evaluating)) not in self._tasks:
            candidate, reference = (self.reference(written, evaluating) for _ in range(2))
            settings = self.options.settings(bool(self.call.wrt))
            task = task_for(candidate, replace(self.call, mutates=()), reference, settings)
            self._tasks[key] = replace(task, call=self.call)
        return self._tasks[key]


def with_values(call: Call, values: Mapping[int, Array]) -> Call:
    return call.with_arrays([values.get(at, array) for at, array in enumerate(call.arrays)])


def is_close(first: Array, second: Array, share: float) -> bool:
    """Whether no element differs by more than this share of the largest."""
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, share * size, equal_nan=True)


def _values(result: Any) -> list[Array]:
    return [widen(to_array(output)) * 1.0 for output in numbers_in(result)]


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
