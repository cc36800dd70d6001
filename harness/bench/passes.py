"""An op's forward and backward as calls that return only once the device has finished."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.backends.protocol import Backend, Run
from harness.backends.torch import TorchBackend, differentiate
from harness.backends.torch_devices import wait
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to


def keeps_tensors(backend: Backend) -> bool:
    """Whether ResidentPasses runs the very code that the engine verified."""
    return type(backend).forward is TorchBackend.forward


class ResidentPasses:
    """For a torch backend: the tensors stay on the device, so no transfer is timed."""

    def __init__(self, backend: TorchBackend, fn: Any, call: Call) -> None:
        self.backend, self.fn, self.call = backend, fn, _private(call)
        self.tensors = backend.tensors(self.call)
        self.cotangents: list[torch.Tensor | None] = []
        self.wait = partial(wait, call.device)

    def forward(self) -> list[Any]:
        outputs = self.backend.apply(self.fn, self.call, self.tensors)
        self.wait()
        return outputs

    def prepare_backward(self) -> Callable[[], Any]:
        """Run a forward, and return its backward."""
        outputs, inputs = self.forward(), [self.tensors[index] for index in self.call.wrt]
        self.cotangents = self.cotangents or [
            torch.randn_like(out) if getattr(out, "requires_grad", False) else None for out in outputs
        ]
        self.wait()

        def backward() -> None:
            differentiate(outputs, inputs, self.cotangents)
            self.wait()

        return backward


class ProtocolPasses:
    """For any backend: from NumPy arrays to NumPy arrays, whose arrival is the synchronisation."""

    def __init__(self, backend: Backend, fn: Any, call: Call) -> None:
        self.backend, self.fn, self.call = backend, fn, _private(call)
        self.cotangents: list[Array | None] = []

    def forward(self) -> Run:
        run = Run(*self.backend.forward(self.fn, self.call))
        return run._replace(outputs=[np.asarray(output) for output in run.outputs])

    def prepare_backward(self) -> Callable[[], Any]:
        outputs, pullback, *_ = self.forward()
        if pullback is None:
            raise NotImplementedError("the forward gives no pullback")
        rng = np.random.default_rng(0)
        self.cotangents = self.cotangents or [
            round_to(rng.normal(size=out.shape), dtype_of(out)) if dtype_of(out).inexact else None
            for out in outputs
        ]
        return lambda: [np.asarray(gradient) for gradient in pullback(self.cotangents)]


def _private(call: Call) -> Call:
    return call.with_arrays([array.copy() for array in call.arrays])
