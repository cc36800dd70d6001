"""Giving a solution other parameters while its constructor runs.

To overwrite them afterwards would miss every copy that the constructor has packed or folded. So one run of
the constructor is watched for tensors that take a parameter's initial values: its possible origins. In a
second run, the chosen origin gets the other values at that very op, and all that is made from it follows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as hooks

from harness import torch_private
from harness.backends.torch_arrays import to_tensor
from harness.model.dtypes import Array
from harness.oracles.op_log import ALLOCATING, op_name, tensors_in
from harness.task_files.places import Window, is_plain, tensors_of, windows

# These overwrite their first argument without reading it.
_FILLING = frozenset(["fill", "zero", "copy", "uniform", "normal"])


@dataclass(eq=False)
class Origin:
    # The tensor's number among those that ops wrote, each time that it took the values.
    moments: list[tuple[int, Window]] = field(default_factory=list)
    # For a scalar, it may instead be the constructor's argument at this position.
    argument: int | None = None
    # The same for origins that are the same elements, in whatever order of axes.
    elements: Any = None
    # Whether it was computed from another origin, and whether it lost the values again.
    derived: bool = False
    overwritten: bool = False
    # Its name in the finished model, and in the layer of torch.nn that made it.
    name: str | None = None
    stock_name: str | None = None

    @property
    def is_whole(self) -> bool:
        return all(window.cut is None for _, window in self.moments)


class _Writes(torch_private.Mode):
    """Calls `visit` with each tensor that an op writes, its number, and the tensors that the op read."""

    def __init__(self, visit: Callable[[int, torch.Tensor, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._visit, self._count = visit, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), op_name(func)
        # `torch.tensor` shows only as this view, and what `empty` holds is chance.
        if (getattr(func, "is_view", True) and name != "lift_fresh") or "empty" in name:
            return result
        read = () if name in ALLOCATING else args[1:] if name in _FILLING else args
        for tensor in filter(is_plain, tensors_in(result)):
            self._count += 1
            self._visit(self._count, tensor.detach(), list(filter(is_plain, tensors_in(read))))
        return result


def find_origins(
    kind: Any, arguments: Sequence[Any], initial: Mapping[int, Array]
) -> dict[int, list[Origin]]:
    """For each of the task's tensors, its origins in `kind(*arguments)`, in the order of their making."""
    alike: dict[Any, _Search] = {}
    searches = {
        at: alike.setdefault((array.shape, array.dtype, array.tobytes()), _Search(array))
        for at, array in initial.items()
    }
    # By address. They are kept alive, so that no other tensor takes it.
    tainted: dict[int, torch.Tensor] = {}
    registered: list[tuple[torch.Tensor, str]] = []

    def visit(number: int, tensor: torch.Tensor, read: list[torch.Tensor]) -> None:
        derived = any(_address(operand) in tainted for operand in read)
        if sum(search.visit(number, tensor, derived) for search in alike.values()) or derived:
            tainted[_address(tensor)] = tensor

    def register(layer: torch.nn.Module, name: str, tensor: Any) -> None:
        if is_plain(tensor) and type(layer).__module__.startswith("torch.nn.modules"):
            registered.append((tensor.detach(), name))

    with (
        hooks.register_module_parameter_registration_hook(register),
        hooks.register_module_buffer_registration_hook(register),
        _Writes(visit),
    ):
        model = kind(*arguments)
    names = {_address(held.tensor): name for name, held in reversed(tensors_of(model).items())}
    stock_names = {_address(tensor): name for tensor, name in reversed(registered)}
    for search in alike.values():
        for origin, tensor in search.found:
            origin.name, origin.stock_name = names.get(_address(tensor)), stock_names.get(_address(tensor))
            origin.overwritten = not origin.moments[0][1].holds(tensor, search.values)
    return {
        at: [*(origin for origin, _ in search.found), *_arguments_equal_to(initial[at], arguments)]
        for at, search in searches.items()
    }


class _Search:
    """For the origins of tensors that start with these values."""

    def __init__(self, array: Array) -> None:
        self.values = to_tensor(array)
        self.found: list[tuple[Origin, torch.Tensor]] = []
        self._latest: dict[Any, Origin] = {}

    def visit(self, number: int, tensor: torch.Tensor, derived: bool) -> bool:
        possible = windows(tuple(tensor.shape), tuple(self.values.shape))
        matches = [window for window in possible if window.holds(tensor, self.values)]
        for window in matches:
            part = window.part(tensor)
            steps = tuple(pair for pair in zip(part.shape, part.stride()) if pair[0] > 1)
            key = (part.data_ptr(), steps), window.order
            # A layer may fill one tensor twice, and the second time must not undo the first.
            if derived or key not in self._latest:
                self._latest[key] = Origin(elements=key[0], derived=derived)
                self.found.append((self._latest[key], tensor))
            self._latest[key].moments.append((number, window))
        return bool(matches)


def _arguments_equal_to(array: Array, arguments: Sequence[Any]) -> Iterator[Origin]:
    for at, value in enumerate(arguments) if array.size == 1 else ():
        if type(value) is float and array.dtype.type(value) == array.reshape(()):
            yield Origin(argument=at, elements=at, derived=True)


def construct_with(kind: Any, arguments: Sequence[Any], changes: Sequence[tuple[Origin, Array]]) -> Any:
    """`kind(*arguments)`, with these values in these origins."""
    arguments, writes = list(arguments), defaultdict(list)
    for origin, array in changes:
        if origin.argument is not None:
            arguments[origin.argument] = float(array.item())
        for number, window in origin.moments:
            writes[number].append((window, to_tensor(array)))

    def visit(number: int, tensor: torch.Tensor, _: Any) -> None:
        for window, values in writes.get(number, ()):
            window.write(tensor, values)

    with _Writes(visit):
        return kind(*arguments)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
