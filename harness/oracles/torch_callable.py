"""A torch callable as the oracle: run in float64, and differentiated by autograd."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.backends.device_array import reader_for
from harness.backends.protocol import Arrays
from harness.backends.torch import TorchBackend, differentiate
from harness.backends.torch_arrays import to_array, to_tensor
from harness.backends.torch_asserts import asserts_forestalled
from harness.backends.torch_devices import finish, moved_to_host, reference_device
from harness.backends.torch_flags import without_cudnn
from harness.model.call import Call, Derivative
from harness.model.dtypes import FLOAT64_ROUNDOFF, Array, DType, dtype_of, widen
from harness.model.errors import users_code
from harness.model.layouts import aligned_copy
from harness.oracles.dtype_queries import DtypeQueries
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import OpLog
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.native_dtypes import NativeDtypes, loses_bits
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.torch_rounding import Rounding
from harness.oracles.widening import Widening


class TorchOracle(Oracle):
    indices_may_tie = True

    def __init__(self, fn: Any, independent: bool) -> None:
        self.fn = fn
        self.independent = independent
        self.attends = True
        self.dtype_queries = DtypeQueries()
        self._backend = TorchBackend()
        # By the call's flags, once a run has shown it: whether the function uses narrower dtypes.
        self._widens: dict[Any, bool] = {}
        self._forms: dict[Any, list[tuple[DType, str]] | None] = {}
        # The dtypes of inputs and outputs for which it computes in one dtype throughout.
        self._uniform: set[tuple[DType, ...]] = set()

    def but_of(self, fn: Any) -> "TorchOracle":
        other = copy.copy(self)
        other.fn, other._widens = fn.replace(eager=True), {}
        other.attends, other.dtype_queries, other.probed = True, DtypeQueries(), None
        return other

    def derivative(self, like: Derivative) -> "TorchOracle":
        other = copy.copy(self)
        other.fn, other.exact = replace(like, fn=self.fn), False
        other._widens, other._forms, other._uniform = {}, {}, set()
        return other

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        on_host = reference_device(call.device) != call.device
        call = replace(call, device="cpu") if on_host else call
        # Copies, since the function may write into its arguments.
        tensors = self._backend.tensors(call.with_arrays(list(map(aligned_copy, arrays))))
        read, flags = reader_for(arrays), _flags(call)
        widening = Widening() if self._widens.get(flags, True) else None
        rounding = Rounding(noise) if noise else None
        with (
            moved_to_host() if on_host else asserts_forestalled(call.device),
            self._in_float64(call, widening, rounding, tensors),
            self.dtype_queries.replaying(),
            users_code(),
        ):
            outputs = self._backend.apply(self.fn, call, tensors)
        inputs = [tensors[index] for index in call.wrt]

        def result(tensor: Any) -> Array:
            # A function that is its own reference may hand back a buffer that its next call overwrites.
            with users_code():
                return widen(read(tensor), copy=not self.independent)

        def pullback(cotangents: Arrays) -> list[Array]:
            weights = [None if g is None else to_tensor(g.copy(), call.device) for g in cotangents]
            placing = moved_to_host() if on_host else nullcontext()
            with placing, self._in_float64(call, widening, rounding, weights), users_code():
                gradients = differentiate(outputs, inputs, weights, repeatable=noise is None)
            if widening:
                self._widens[flags] = self._widens.get(flags) or widening.needed
            return [result(torch.zeros_like(x) if g is None else g) for g, x in zip(gradients, inputs)]

        if widening and widening.needed:
            self._widens[flags] = True
        tracked = [bool(getattr(output, "requires_grad", False)) for output in outputs]
        return Evaluation(list(map(result, outputs)), pullback, tracked)

    @contextmanager
    def _in_float64(
        self, call: Call, widening: Widening | None, rounding: Rounding | None, given: Any
    ) -> Iterator[None]:
        """Around the forward, which is `given` the inputs, or a backward, which is given the cotangents."""
        noisy = rounding.starting_from(given) if rounding else nullcontext()
        wide = widening.with_literals() if widening else nullcontext()
        # A device's own thread would not have this one's context variables, or its launch errors.
        with self._unfused(call), noisy, wide, torch.autograd.set_multithreading_enabled(False):
            yield
        with users_code():
            finish(call.device)

    @contextmanager
    def _unfused(self, call: Call) -> Iterator[None]:
        """Fused attention hides its intermediate results, and reads past tensors that do not fit.

        cuDNN hides those of norms and RNNs, and has no backward for an RNN in evaluation mode.
        """
        with (
            sdpa_kernel(SDPBackend.MATH) if self.attends else nullcontext(),
            nullcontext() if call.device == "cpu" else without_cudnn(),
        ):
            yield

    def run_natively(self, call: Call, *modes: AbstractContextManager[Any]) -> NativeRun[Any]:
        return NativeRun(self.fn, call).run(self._unfused(call), *modes)

    def native_dtypes(self, call: Call, outputs: Sequence[DType]) -> NativeDtypes | None:
        if (dtypes := (*call.dtypes, *outputs)) in self._uniform:
            return None
        run = self.run_natively(call, log := OpLog(loses_bits))
        native = NativeDtypes(log, run.inputs, call.dtypes, outputs)
        if native.is_uniform:
            self._uniform.add(dtypes)
        return None if native.is_uniform else native

    def repeats(self, call: Call) -> bool:
        return call.roundoff <= FLOAT64_ROUNDOFF and not self._widens.get(_flags(call))

    def learn_form(self, run: NativeRun[Any]) -> None:
        """Keep its outputs' dtypes and devices. A reference need not work in any dtype but float64."""
        self._forms[_signature(run.call)] = run.outputs and [  # type: ignore[assignment]
            (dtype_of(to_array(y.new_empty(0) if torch.is_tensor(y) else y)), str(getattr(y, "device", "")))
            for y in run.outputs
        ]

    def _form(self, call: Call, count: int) -> list[tuple[DType, str]] | None:
        if not self.independent:
            return None
        if _signature(call) not in self._forms:
            self.learn_form(NativeRun(self.fn, call).run())
        form = self._forms[_signature(call)]
        return form if form and len(form) == count else None

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        form = self._form(call, len(outputs))
        if form is None:
            return super().output_dtypes(call, outputs)
        # A reference that casts to float64 does so for its own accuracy, and asks it of nobody.
        given = any(0 < dtype.roundoff <= FLOAT64_ROUNDOFF for dtype in call.dtypes)
        return [
            None if not device or (0 < dtype.roundoff <= FLOAT64_ROUNDOFF and not given) else dtype
            for dtype, device in form
        ]

    def output_devices(self, call: Call, outputs: Sequence[Array]) -> Sequence[str]:
        return [device or call.device for _, device in self._form(call, len(outputs)) or ()]


def _flags(call: Call) -> tuple[bool, ...]:
    """They may choose what is run, and what is returned."""
    return tuple(value for value in (*call.args, *call.kwargs.values()) if type(value) is bool)


def _signature(call: Call) -> Any:
    """The flags, and all that type promotion looks at."""
    return tuple((array.dtype, array.ndim > 0) for array in call.arrays), _flags(call)
