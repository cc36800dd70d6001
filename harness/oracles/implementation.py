"""The implementation itself, as the function that finite differences are taken of."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.backends.protocol import Arrays, Backend, Run
from harness.model.call import Call, Derivative
from harness.model.dtypes import Array, DType, as_array, counterpart, dtype_of, round_to, widen
from harness.model.errors import users_code
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise


class ImplementationOracle(Oracle):
    independent = False

    def __init__(self, backend: Backend, fn: Any, dtype: DType | None, roundoff: float) -> None:
        """Floating inputs are run in the precision of `dtype`, or with None each in its own."""
        self.backend = backend
        self.fn = fn
        self.dtype = dtype
        self.tracked: Sequence[bool] | None = None
        self.own_roundoff = roundoff if roundoff > 2.0**-53 else 0.0

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        given = [round_to(array, self._dtype_for(own)) for array, own in zip(arrays, call.dtypes)]
        with self.backend.refusing_on_the_host(call.device), users_code():
            run = Run(*self.backend.forward(self.fn, call.with_arrays(given)))
        outputs = [as_array(output) for output in run.outputs]

        def pullback(cotangents: Arrays) -> list[Array]:
            rounded = [g if g is None else round_to(g, dtype_of(y)) for g, y in zip(cotangents, outputs)]
            with users_code():
                if run.pullback is None:
                    raise NotImplementedError("the backend has no backward for this op")
                gradients = run.pullback(rounded)
            return [
                np.zeros_like(arrays[index]) if gradient is None else widen(as_array(gradient), copy=True)
                for gradient, index in zip(gradients, call.wrt)
            ]

        return Evaluation([widen(output, copy=True) for output in outputs], pullback, self.tracked)

    def derivative(self, like: Derivative) -> Oracle:
        return ImplementationOracle(self.backend, replace(like, fn=self.fn), self.dtype, self.own_roundoff)

    def repeats(self, call: Call) -> bool:
        return all(self._dtype_for(dtype) is dtype for dtype in call.dtypes)

    def _dtype_for(self, own: DType) -> DType:
        return counterpart(self.dtype, complex=own.complex) if self.dtype and own.inexact else own
