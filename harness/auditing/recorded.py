"""The backends of an audit: what a call of the step gave, and its kernel for any further question."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.adapters.randomness import random_state_kept
from harness.adapters.torch.backend import UsersFunction
from harness.auditing.reading import device_of
from harness.backends.protocol import Arrays, Backend, Run
from harness.backends.torch import TorchBackend
from harness.judge.elements import identical
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array
from harness.model.errors import one_line
from harness.model.tree import Slot, map_leaves

# The backend's name in a result and in a saved failure.
NAME = "audit"


def call_of(
    op: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    names: Sequence[str],
    kind: type = np.ndarray,
    other: Callable[[Any, str], Any] = lambda leaf, path: leaf,
) -> Call:
    """A Call on the CPU. Its arrays are the leaves of one `kind`, and `other` is applied to the rest."""
    arrays: list[Any] = []
    paths: list[str] = []

    def take(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, kind):
            return other(leaf, path)
        arrays.append(leaf)
        paths.append(path)
        return Slot(len(arrays) - 1)

    slots = tuple(map_leaves(take, value, name) for value, name in zip(args, names))
    keywords = {key: map_leaves(take, value, key) for key, value in kwargs.items()}
    return Call(op, slots, keywords, arrays, tuple(paths), ())


class Rerun(TorchBackend):
    """Runs the kernel on its own device, for calls that say "cpu" because their reference runs there."""

    name = NAME

    def __init__(self, device: str, elsewhere: tuple[tuple[int, str], ...] = ()) -> None:
        self.device, self.elsewhere = device, elsewhere

    @classmethod
    def beside(cls, inputs: Sequence[torch.Tensor], *outputs: torch.Tensor) -> "Rerun":
        """On the devices of the step's own tensors."""
        device, places = device_of([*inputs, *outputs]), (str(tensor.device) for tensor in inputs)
        return cls(device, tuple((at, place) for at, place in enumerate(places) if place != device))

    def placed(self, call: Call) -> Call:
        return replace(call, device=self.device, elsewhere=self.elsewhere)

    def forward(self, fn: Any, call: Call) -> Run:
        return super().forward(fn, self.placed(call))._replace(devices=None)

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with super().session(self.device), random_state_kept([self.device]):
            yield


class Recorded(Backend):
    """The outputs that an op gave in the step."""

    name = NAME
    dtypes = tuple(DTYPES)

    def __init__(self, outputs: Sequence[Array]) -> None:
        self._outputs = outputs

    def forward(self, fn: Any, call: Call) -> Run:
        return Run(self._outputs, None, lambda: ((), (), ()))

    def session(self, device: str) -> AbstractContextManager[Any]:
        return nullcontext()


class CustomBackend(UsersFunction):
    name = NAME


class RecordedCustom(CustomBackend):
    """The outputs and gradients of custom code in the step. Other inputs or cotangents run it again."""

    def __init__(
        self, call: Call, outputs: Sequence[Array], cotangents: Arrays = (), gradients: Arrays = ()
    ) -> None:
        self._call, self._outputs, self._cotangents, self._gradients = call, outputs, cotangents, gradients

    def forward(self, fn: Any, call: Call) -> Run:
        if call.wrt != self._call.wrt or not identical(call.arrays, self._call.arrays):
            return super().forward(fn, call)

        def pullback(cotangents: Arrays) -> Arrays:
            if identical(cotangents, self._cotangents):
                return self._gradients
            try:
                again = TorchBackend.forward(self, fn, call).pullback
                assert again is not None
                return again(cotangents)
            except Exception as error:
                raise NotImplementedError(f"it cannot be run again: {one_line(error)}") from error

        return Run(self._outputs, pullback, lambda: ((), (), ()))
