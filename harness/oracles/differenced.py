"""A reference that gives no gradient, as under `no_grad` or through NumPy."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from harness.model.call import Call, Derivative
from harness.model.dtypes import Array, DType
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise


class DifferencedOracle(Oracle):
    """The reference's outputs, and the function's own gradient in a wide dtype.

    It is not independent, so that gradient counts only once differences of those outputs confirm it.
    """

    independent = False
    checks_shapes = knows_outputs = rounds_constants = True

    def __init__(self, reference: Oracle, own: Oracle, tracked: Sequence[bool]) -> None:
        self.reference, self.own, self._tracked = reference, own, tracked
        self.exact, self.indices_may_tie = reference.exact, reference.indices_may_tie
        self.has_many_answers, self.allowed_roundoff = reference.has_many_answers, reference.allowed_roundoff
        self.own_roundoff = max(reference.own_roundoff, own.own_roundoff)

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        outputs = self.reference.evaluate(call, arrays, noise).outputs
        own = cache(lambda: self.own.evaluate(call, arrays, noise))
        tracked = self._tracked if len(self._tracked) == len(outputs) else None
        return Evaluation(outputs, lambda cotangents: own().pullback(cotangents), tracked)

    def derivative(self, like: Derivative) -> Oracle | None:
        return self.own.derivative(like)

    def run_natively(self, *args: Any) -> Any:
        return self.reference.run_natively(*args)

    def native_dtypes(self, *args: Any) -> Any:
        return self.reference.native_dtypes(*args)

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        return self.reference.output_dtypes(call, outputs)

    def output_devices(self, call: Call, outputs: Sequence[Array]) -> Sequence[str]:
        return self.reference.output_devices(call, outputs)
