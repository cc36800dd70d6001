"""Which parameters an op updates, in a loop that has no optimizer to say so."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from harness.oracles.op_log import tensors_in
from harness.oracles.tape import is_plain
from harness.torch_private import memory_of


class _Held(NamedTuple):
    """A parameter as the backward left it. A loop may then rebind its `.data`, which no op shows."""

    parameter: torch.Tensor
    data: torch.Tensor
    gradient: torch.Tensor | None


class Writes:
    """From the start of a backward to the next forward."""

    def __init__(self, trainable: Iterable[torch.Tensor] = ()) -> None:
        self._by_memory: dict[int, list[torch.Tensor]] = {}
        self._by_gradient: dict[int, list[torch.Tensor]] = {}
        self._held: dict[int, _Held] = {}
        for tensor in trainable:
            self._by_memory.setdefault(memory_of(tensor), []).append(tensor)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def has_gradients(self) -> bool:
        """It has none after `torch.autograd.grad`."""
        return bool(self._by_gradient)

    def hold(self, trainable: Iterable[torch.Tensor]) -> None:
        """Once the backward has ended."""
        for tensor in trainable:
            self._held[id(tensor)] = _Held(tensor, tensor.detach(), tensor.grad)
            if tensor.grad is not None and is_plain(tensor.grad):
                self._by_gradient.setdefault(memory_of(tensor.grad), []).append(tensor)

    def data_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._held[id(tensor)].data if id(tensor) in self._held else tensor.detach()

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return (
            self._held[id(tensor)].gradient
            if tensor.grad is None and id(tensor) in self._held
            else tensor.grad
        )

    def rebound(self) -> list[torch.Tensor]:
        return [held.parameter for held in self._held.values() if self._is_rebound(held.parameter)]

    def regraded(self, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The parameters whose gradients these are."""
        return [parameter for tensor in written for parameter in self._by_gradient.get(memory_of(tensor), ())]

    def updated(self, name: str, args: Any, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The parameters whose update has begun by this op at the latest."""
        operands = list(filter(is_plain, tensors_in(args)))
        read = set(map(memory_of, operands))
        # A copy to a replica is none.
        if name.endswith("copy") and read <= self._by_memory.keys() and len({x.dtype for x in operands}) == 1:
            return []
        # Weight decay that is added to the gradient is part of the update.
        found = [x for x in self.regraded(written) if memory_of(x) in read or self._is_rebound(x)]
        for memory in filter(self._by_memory.get, map(memory_of, written)):
            found += self._by_memory[memory]
            self._by_memory[memory] = []
        return found

    def _is_rebound(self, parameter: torch.Tensor) -> bool:
        held = self._held[id(parameter)]
        return held.gradient is not None and not held.data.is_set_to(parameter)
