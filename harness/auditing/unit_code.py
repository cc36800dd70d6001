"""Custom code, and private copies of the arguments of one call of it."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from harness import torch_private
from harness.auditing.overwrites import Span
from harness.auditing.reach import variable_of
from harness.auditing.reading import copied, viewed
from harness.judge.elements import same_bits
from harness.model.dtypes import Array
from harness.model.tree import map_leaves

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, slice, FunctionType)


@dataclass(frozen=True)
class Code:
    label: str
    fn: Callable[..., Any]
    # The names of its positional arguments, and those that it is known to overwrite, by position or keyword.
    names: Sequence[str]
    written: Sequence[int | str] = ()
    # The Function's class, if it is one.
    function: type | None = None
    # Its Python source, from which what it holds is found.
    sources: Sequence[Any] = ()

    @classmethod
    def of_function(cls, function: Any, count: int) -> "Code":
        """For a call with `count` positional arguments."""
        parameters = inspect.signature(function.forward).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        takes_context = function.setup_context is torch_private.FunctionBase.setup_context
        names = names[takes_context:]
        names += [f"input {at}" for at in range(len(names), count)]
        return cls(function.__name__, function.apply, names, (), function, [function])

    def name(self, key: int | str) -> str:
        return key if isinstance(key, str) else self.names[key]


@dataclass(frozen=True, eq=False)
class Copy:
    """A tensor's values, as apart from an argument that was a NumPy array already."""

    array: Array


class Arguments:
    """With copies of the tensors. Objects with a state are shared, and a `State` must restore them."""

    def __init__(self, code: Code, given: dict[Any, Any]) -> None:
        # All that is no tensor, by path.
        self.objects: dict[str, Any] = {}
        self.copies = {at: map_leaves(self._private, value, code.name(at)) for at, value in given.items()}

    def _private(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.Tensor):
            return Copy(copied(leaf))
        self.objects[path] = leaf
        is_group = torch.distributed.is_available() and isinstance(leaf, torch.distributed.ProcessGroup)
        return leaf if hasattr(leaf, "__dict__") or variable_of(leaf) or is_group else copy.deepcopy(leaf)

    @property
    def can_be_saved(self) -> bool:
        return all(isinstance(each, _PLAIN) for each in self.objects.values())

    def changed(self, given: dict[Any, Any]) -> list[Any]:
        """Those whose bytes have changed since. Version counters miss a raw kernel."""
        return [
            at
            for at, each in self.copies.items()
            if isinstance(each, Copy)
            and Span(given[at]).memory() is not None
            and not same_bits(viewed(given[at]), each.array)
        ]
