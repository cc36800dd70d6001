"""What custom code does while it runs, as far as its ops and the pointers that it takes show."""

from typing import Any

import torch

from harness.auditing import compiled_draws
from harness.auditing.call_sites import CallSite
from harness.auditing.reading import address
from harness.auditing.schemas import Given, Schema, tensors_in
from harness.auditing.state import State
from harness.model.settings import PRECISIONS

_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


class Effects:
    """`state` is told of each tensor and generator of others before the code can change it."""

    def __init__(self, inputs: Any, state: State | None = None) -> None:
        self._own, self._state = set(map(address, tensors_in(inputs))), state
        # The buffers that it used, and those among them that take a gradient and are not its own.
        self.used: set[int] = set()
        self.trained: set[int] = set()
        # Why it must not be run again.
        self.obstacle: str | None = None
        self.in_backward = False
        # What its random ops drew, and the seeds that compiled code took to draw its own from.
        self.draws: list[compiled_draws.Draw] = []
        self.seeds: list[torch.Tensor] = []
        # Whether the audit runs it, and not the step. It must then not reach other ranks.
        self.is_rerun = False
        # The half-precision dtype of any result, and what the user's flags let a product compute in.
        self._half: str | None = None
        self._allowed: str | None = None

    def precision(self, autocast: bool) -> str | None:
        names = filter(None, (self._half if autocast else None, self._allowed))
        return max(names, key=PRECISIONS.__getitem__, default=None)

    def enter_backward(self, cotangents: Any) -> None:
        self.in_backward = True
        self._own.update(map(address, tensors_in(cotangents)))

    def exposed(self, tensor: torch.Tensor, written: bool = True, site: CallSite | None = None) -> None:
        """Whoever has a tensor's pointer may write to it."""
        self.used.add(at := address(tensor))
        if at in self._own or not at:
            return
        if self._state and written:
            self._state.track(tensor)
        if tensor.requires_grad and not (self.in_backward or (site and site.recomputed)):
            self.trained.add(at)

    def before(self, schema: Schema, given: Given, site: CallSite | None) -> None:
        written = set(map(id, tensors_in(schema.overwritten(given))))
        if schema.collective:
            self.obstacle = "it talks to other ranks"
        for tensor in tensors_in(given):
            if site:
                self.exposed(tensor, id(tensor) in written, site)
            else:
                self.used.add(address(tensor))
        if self._state and given.get("generator") is not None:
            self._state.track(given["generator"])

    def after(self, schema: Schema, given: Given, returned: Any) -> None:
        if compiled_draws.are_seeds(schema, given):
            self.seeds.append(returned.clone())
        elif draw := compiled_draws.draw_of(schema, given):
            self.draws.append(draw)
        # A view of a foreign tensor stays foreign.
        shared = set(map(address, tensors_in(given)))
        for tensor in tensors_in(returned):
            self._own.update({address(tensor)} - shared)
            self._half = _HALVES.get(tensor.dtype, self._half)
            if tensor.dtype == torch.float32 and not schema.idle:
                self._allowed = self._allowed or schema.allowed_precision(given, tensor.device)
