"""A torch callable as the oracle: run in float64, and differentiated by autograd."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.backends.device_array import reader_for
from harness.backends.protocol import Arrays
from harness.backends.torch import TorchBackend, differentiate
from harness.backends.torch_arrays import to_array, to_tensor
from harness.backends.torch_asserts import asserts_forestalled
from harness.backends.torch_devices import OnHost, reference_device
from harness.model.call import Call
from harness.model.dtypes import FLOAT64_ROUNDOFF, Array, DType, dtype_of, widen
from harness.model.layouts import aligned_copy
from harness.oracles.dtype_constants import DtypeConstants
from harness.oracles.protocol import Evaluation, Oracle, Rounder
from harness.oracles.torch_modes import Widening


class TorchOracle(Oracle):
    indices_may_tie = True

    def __init__(self, fn: Any, independent: bool) -> None:
        self.fn = fn
        self.independent = independent
        # None until the first call has shown whether the function names narrower dtypes.
        self.widens: bool | None = None
        self.attends = True
        self.constants = DtypeConstants()
        self._backend = TorchBackend()
        self._forms: dict[Any, list[tuple[DType, str]] | None] = {}

    def but_of(self, fn: Any) -> "TorchOracle":
        """Another adapted function, run in float64 in the same way."""
        other = copy.copy(self)
        other.fn, other.widens, other.attends, other.constants = (
            fn.replace(eager=True),
            None,
            True,
            DtypeConstants(),
        )
        return other

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Rounder | None = None) -> Evaluation:
        on_host = reference_device(call.device) != call.device
        call = replace(call, device="cpu") if on_host else call
        # Copies, since the function may write into its arguments.
        tensors = self._backend.tensors(call.with_arrays(list(map(aligned_copy, arrays))))
        read = reader_for(arrays)
        widening = Widening() if self.widens is not False else None
        constants = self.constants.replaying() if self.constants.asked else nullcontext()
        with (
            OnHost() if on_host else asserts_forestalled(call.device),
            self._in_float64(widening, noise and noise.in_torch(tensors)),
            constants,
        ):
            outputs = self._backend.apply(self.fn, call, tensors)

        inputs = [tensors[index] for index in call.wrt]

        def pullback(cotangents: Arrays) -> list[Array]:
            weights = [None if each is None else to_tensor(each.copy(), call.device) for each in cotangents]
            with (
                OnHost() if on_host else nullcontext(),
                self._in_float64(widening, noise and noise.in_torch(weights)),
            ):
                gradients = differentiate(outputs, inputs, weights, repeatable=noise is None)
            if widening and self.widens is None:
                self.widens = widening.needed
            # A stand-in may hand back a buffer that its next call overwrites.
            return [
                widen(read(torch.zeros_like(given) if each is None else each), copy=not self.independent)
                for each, given in zip(gradients, inputs)
            ]

        if widening and widening.needed:
            self.widens = True
        tracked = [bool(getattr(output, "requires_grad", False)) for output in outputs]
        return Evaluation(
            [widen(read(each), copy=not self.independent) for each in outputs], pullback, tracked
        )

    @contextmanager
    def _in_float64(self, widening: Widening | None, noise: Any) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            if not (self.attends or noise or widening):
                yield
                return
            with (
                # Fused attention hides its intermediate results, and reads past tensors that do not fit.
                sdpa_kernel(SDPBackend.MATH) if self.attends else nullcontext(),
                noise or nullcontext(),
                widening or nullcontext(),
            ):
                yield
        finally:
            torch.set_default_dtype(default)

    def run_natively(
        self, call: Call, watching: Callable[[Sequence[Any]], AbstractContextManager[Any]]
    ) -> bool:
        attention = sdpa_kernel(SDPBackend.MATH) if self.attends else nullcontext()
        # A reference need not work in any dtype but float64.
        with suppress(Exception):
            tensors = self._backend.tensors(call.with_arrays([array.copy() for array in call.arrays]))
            with attention, watching(tensors):
                self._backend.apply(self.fn, call, tensors)
        return True

    def repeats(self, call: Call) -> bool:
        return not self.widens and all(dtype_of(array).roundoff <= FLOAT64_ROUNDOFF for array in call.arrays)

    def learn_form(self, call: Call, outputs: Sequence[Any] | None) -> None:
        """Keep the dtypes and devices of a run in the call's own dtypes. None if there can be no such run."""
        self._forms[_signature(call)] = outputs and [  # type: ignore[assignment]
            (
                dtype_of(to_array(each.new_empty(0) if torch.is_tensor(each) else each)),
                str(getattr(each, "device", "")),
            )
            for each in outputs
        ]

    def _form(self, call: Call, count: int) -> list[tuple[DType, str]] | None:
        if not self.independent:
            return None
        if _signature(call) not in self._forms:
            own = call.with_arrays([array.copy() for array in call.arrays])
            try:
                self.learn_form(call, self._backend.apply(self.fn, own, self._backend.tensors(own)))
            except Exception:
                self.learn_form(call, None)
        form = self._forms[_signature(call)]
        return form if form and len(form) == count else None

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        form = self._form(call, len(outputs))
        if form is None:
            return super().output_dtypes(call, outputs)
        # A reference that casts to float64 does so for its own accuracy, and asks it of nobody.
        given = any(0 < dtype_of(array).roundoff <= FLOAT64_ROUNDOFF for array in call.arrays)
        return [
            None if not device or (0 < dtype.roundoff <= FLOAT64_ROUNDOFF and not given) else dtype
            for dtype, device in form
        ]

    def output_devices(self, call: Call, outputs: Sequence[Array]) -> Sequence[str]:
        return [device or call.device for _, device in self._form(call, len(outputs)) or ()]


def _signature(call: Call) -> Any:
    """All that type promotion looks at, and the flags, which may choose what is returned."""
    flags = tuple(each for each in (*call.args, *call.kwargs.values()) if type(each) is bool)
    return tuple((array.dtype, array.ndim > 0) for array in call.arrays), flags
