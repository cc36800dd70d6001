"""The backend that runs a user's own function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from harness.adapters.torch.compiling import always_compiling
from harness.adapters.torch.paths import STATE, without_state
from harness.backends.device_array import DeviceArray
from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend
from harness.backends.torch_devices import OnHost
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.model.layouts import copy_with_layout
from harness.model.tree import slots_in
from harness.oracles.draws import Tapes
from harness.oracles.native_run import end_backward


class UsersFunction(TorchBackend):
    name = "torch"
    # Set for a random function, which in other dtypes than the example's must still draw the same numbers.
    tapes: Tapes | None = None

    def __init__(self, tapes: Tapes | None = None) -> None:
        self.tapes = tapes

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with super().session(device), always_compiling():
            try:
                yield
            finally:
                end_backward()

    def _drawing(self, call: Call) -> AbstractContextManager[Any]:
        return self.tapes.replaying(call) if self.tapes and self.tapes.is_recast(call) else nullcontext()

    def forward(self, fn: Any, call: Call) -> Run:
        with self._drawing(call):
            run = super().forward(fn, call)

        def pullback(cotangents: Arrays) -> Arrays:
            assert run.pullback is not None
            with self._drawing(call):
                return run.pullback(cotangents)

        return run._replace(pullback=pullback) if self.tapes else run

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        with self._drawing(call):
            return super().jvp(fn, call, tangents)

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        with self._drawing(call):
            return super().second_order(fn, call, cotangents, tangents)


def ask_predicate(device: str, predicate: Callable[..., Any], call: Call) -> bool:
    """On a device, a predicate that indexes out of range would be fatal. Only a large example stays there."""
    # It never sees a module's parameters, so they need no copy.
    hidden = slots_in(call.kwargs.get(STATE, {}))
    arrays = [array if at in hidden else copy_with_layout(array) for at, array in enumerate(call.arrays)]
    stays = any(isinstance(array, DeviceArray) for array in arrays)
    call = replace(call, arrays=arrays, wrt=(), device=call.device if stays else "cpu")
    args, kwargs = call.bind(TorchBackend().tensors(call))
    with OnHost() if call.device != device else nullcontext():
        answer = predicate(*args, **without_state(kwargs))
    return bool(torch.as_tensor(answer).all())
