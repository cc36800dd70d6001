"""One run of a torch function in the call's own dtypes: the only way in which a function is tried out."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import torch

from harness.backends.device_array import in_place, stays_on_device
from harness.backends.torch import TorchBackend, writable_copy
from harness.backends.torch_arrays import to_array
from harness.backends.torch_devices import finish, raw_kernels_refused, reference_device
from harness.model.call import Call
from harness.model.dtypes import FLOAT64_ROUNDOFF, Array, widen
from harness.model.errors import Refusal, users_code
from harness.model.layouts import copy_with_layout
from harness.model.tree import flatten_outputs
from harness.oracles import autograd_graph
from harness.oracles.op_log import TensorInfo

Function = TypeVar("Function", bound=Any)
_NO_FORMULA = re.compile(r"derivative for .* is not implemented|no autograd formula")
# Checkpointing reruns the forward during the backward, so the substitutions must be in place then too.
# Nothing says when a backward is over: they stay until the next call, or until the end of the session.
_during_backward: ContextVar[ExitStack] = ContextVar("during_backward")


def backward_stack() -> ExitStack:
    if (stack := _during_backward.get(None)) is None:
        _during_backward.set(stack := ExitStack())
    return stack


def end_backward() -> None:
    backward_stack().close()


class NativeRun(Generic[Function]):
    """On private copies of the call's tensors."""

    def __init__(self, fn: Function, call: Call) -> None:
        wide = any(0 < dtype.roundoff <= FLOAT64_ROUNDOFF for dtype in call.dtypes)
        # Not every device has float64.
        self._moved = wide and reference_device(call.device) != call.device
        call = replace(call, device="cpu") if self._moved else call
        self.fn, self.call, self.tensors = fn, call, own_tensors(call)
        # Autograd refuses a write into a leaf.
        given = [writable_copy(x) if at in call.mutates else x for at, x in enumerate(self.tensors)]
        self._copies = [tensor.grad_fn for tensor in given if tensor.grad_fn is not None]
        self.inputs = list(map(TensorInfo.of, given))
        self.args, self.kwargs = call.bind(given)
        self.outputs: list[Any] | None = None
        self.error: Exception | None = None

    def run(self, *modes: AbstractContextManager[Any]) -> Self:
        """Uncompiled, and inside `modes`. What the function raises is kept in `error`."""
        try:
            with ExitStack() as stack:
                guard = raw_kernels_refused() if self._moved else nullcontext()
                for mode in (uncompiled(), *modes, users_code(), guard):
                    stack.enter_context(mode)
                result = self.fn(*self.args, **self.kwargs)
                finish(self.call.device)
                self.outputs = flatten_outputs(result)
        except Refusal as refusal:
            self.error = refusal.error
        return self

    @property
    def values(self) -> list[Array]:
        outputs = self.outputs or ()
        read = in_place if stays_on_device(list(filter(torch.is_tensor, outputs))) else to_array
        return [widen(read(output), copy=True) for output in outputs]

    @property
    def tracked(self) -> list[bool]:
        """For each output, whether it has a backward. An argument that was updated under no_grad has none."""
        outputs = self.outputs or ()
        return [getattr(y, "requires_grad", False) and y.grad_fn not in self._copies for y in outputs]

    @cached_property
    def backward_error(self) -> Exception | None:
        try:
            autograd_graph.backward(self.outputs, self.tensors)
            with users_code():
                finish(self.call.device, backward=True)
        except Refusal as refusal:
            return refusal.error
        return None

    @property
    def refuses_backward(self) -> bool:
        """Whether it records a graph, only to say in the backward that it has none."""
        error = self.backward_error
        return isinstance(error, NotImplementedError) or bool(error and _NO_FORMULA.search(str(error)))


def own_tensors(call: Call) -> list[torch.Tensor]:
    """For a run that may write into them."""
    return TorchBackend().tensors(call.with_arrays([copy_with_layout(array) for array in call.arrays]))


def compiler_is_loaded() -> bool:
    """Importing it takes seconds, and until the user has, nothing is compiled."""
    return "torch._dynamo" in sys.modules


def eagerly() -> AbstractContextManager[Any]:
    """For a function whose ops must be seen one by one."""
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()  # type: ignore[return-value]


@contextmanager
def uncompiled() -> Iterator[None]:
    """`eagerly`, around whole calls. A backward's own must not overlap it, or compiling would stay off."""
    end_backward()
    with eagerly():
        try:
            yield
        finally:
            end_backward()
