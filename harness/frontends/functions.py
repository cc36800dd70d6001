"""A user's function or module, made into something that takes a Call's arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.backends.torch import TorchBackend
from harness.backends.torch_arrays import to_array
from harness.frontends.arguments import STATE
from harness.judge.elements import same_bits
from harness.model.call import Call
from harness.model.dtypes import widen
from harness.model.errors import UsageError
from harness.model.op import Op
from harness.model.tree import Slot, flatten_outputs, map_leaves


class Adapted:
    """Its outputs are the numbers that the function returns, then any tensors in `appended`."""

    def __init__(self, fn: Any, call: Call, appended: Sequence[int] = ()) -> None:
        self.fn = fn
        self._state_names = (
            _matching_state(fn, call) if isinstance(fn, torch.nn.Module) and STATE in call.kwargs else None
        )
        self._paths: set[str] = set()

        def note(leaf: Any, path: str) -> None:
            if type(leaf) is Slot and leaf.index in appended:
                self._paths.add(path)

        map_leaves(note, (call.args, call.kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        written: list[Any] = []
        if self._paths:
            map_leaves(lambda leaf, path: path in self._paths and written.append(leaf), (args, kwargs))  # type: ignore[func-returns-value]
        state = kwargs.pop(STATE, {})
        if self._state_names is None:
            result = self.fn(*args, **kwargs)
        else:
            result = torch.func.functional_call(
                self.fn, dict(zip(self._state_names, state.values())), args, kwargs
            )
        outputs = [
            each
            for each in flatten_outputs(result)
            if isinstance(each, torch.Tensor | np.ndarray | np.number | int | float | complex)
        ]
        return outputs + written


def _matching_state(module: torch.nn.Module, call: Call) -> list[str]:
    """The module's names for the call's parameters and buffers: the same names, or else the same order."""
    own = {name: tuple(each.shape) for name, each in (*module.named_parameters(), *module.named_buffers())}
    given = {name: call.arrays[slot.index].shape for name, slot in call.kwargs[STATE].items()}
    if all(own.get(name) == shape for name, shape in given.items()):
        return list(given)
    if list(own.values())[: len(given)] == list(given.values()):
        return list(own)
    raise UsageError(
        f"the reference must have the module's parameters, by name or in order: it has {own}, not {given}"
    )


def adapt_reference(reference: Any, call: Call) -> Any:
    """A plain reference of a module takes the module's parameters after the inputs, in their order."""
    if reference is None or STATE not in call.kwargs or isinstance(reference, torch.nn.Module):
        return reference
    if isinstance(reference, Op):
        raise UsageError(
            "a catalogue op cannot be the reference of a module with parameters: give a module, or a function"
        )
    return _TakingState(reference, call)


class _TakingState(torch.nn.Module):
    def __init__(self, function: Any, call: Call) -> None:
        super().__init__()
        self._function = function
        self._count = len(call.kwargs[STATE])
        for at, slot in enumerate(call.kwargs[STATE].values()):
            self.register_buffer(f"state{at}", torch.empty(call.arrays[slot.index].shape, device="meta"))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, *(getattr(self, f"state{at}") for at in range(self._count)), **kwargs)


def written_by(fn: Any, call: Call) -> tuple[list[int], bool]:
    """The arguments in `mutates` that `fn` does change, and whether it also returns something."""
    declared = [at for at in call.mutates if at not in call.pinned]
    wide = call.with_arrays([widen(array, copy=True) for array in call.arrays]).with_wrt(())
    for attempt in (wide, call.with_arrays([array.copy() for array in call.arrays]).with_wrt(())):
        tensors, before = TorchBackend().tensors(attempt), [array.copy() for array in attempt.arrays]
        try:
            outputs = attempt.apply(Adapted(fn, call), tensors)
        except Exception:
            continue
        return [at for at in declared if not same_bits(to_array(tensors[at]), before[at])], bool(outputs)
    return [], True


def name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return owner.__name__
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")
