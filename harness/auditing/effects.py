"""What the ops inside a custom function do, and so whether it is safe to run again."""

from typing import Any

import torch

from harness.auditing.places import Place
from harness.auditing.reading import address
from harness.auditing.schemas import Given, Schema, tensors_in

_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


class Effects:
    def __init__(self, inputs: Any) -> None:
        self._own = set(map(address, tensors_in(inputs)))
        # Why running it again would disturb the step.
        self.obstacle: str | None = None
        # The half-precision dtype of any result.
        self.half: str | None = None
        self.in_backward = False

    def enter_backward(self, cotangents: Any) -> None:
        self.in_backward = True
        self._own.update(map(address, tensors_in(cotangents)))

    def saw(self, schema: Schema, given: Given, returned: Any, place: Place | None) -> None:
        if schema.op.namespace == "profiler":
            return
        if self.in_backward:
            # Checkpointing and offloading hand back what was saved in other memory.
            self._own.update(address(each) for each in tensors_in(given) if each.grad_fn is not None)
        foreign = [each for each in tensors_in(given) if address(each) not in self._own]
        written = {id(each) for each in tensors_in([given.get(name) for name in schema.written])}
        if place is None or not place.recomputed:
            if schema.collective:
                self.obstacle = "it talks to other ranks"
            elif given.get("generator") is not None:
                self.obstacle = "it draws from a generator of its own"
            elif place and any(id(each) in written for each in foreign):
                self.obstacle = "it writes to a tensor that it was not given"
            elif place and not self.in_backward and any(map(_is_trained, foreign)):
                self.obstacle = "it uses parameters that it was not given"
        # A view of a foreign tensor stays foreign.
        shared = set(map(address, foreign))
        self._own.update(at for at in map(address, tensors_in(returned)) if at not in shared)
        for each in tensors_in(returned):
            self.half = _HALVES.get(each.dtype, self.half)


def _is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
