"""The reference's tensors for one call, and what it gives at other points."""

from collections.abc import Sequence

from harness.backends.protocol import Arrays
from harness.model.call import Call
from harness.model.dtypes import Array, DType, dtype_of, map_present, widen
from harness.model.errors import Refusal
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.noise import Noise


class ReferenceRun:
    """`values` lists the outputs, then the gradients if there are `cotangents`. Every array is 64-bit."""

    def __init__(
        self,
        oracle: Oracle,
        call: Call,
        arrays: Sequence[Array],
        evaluation: Evaluation,
        output_dtypes: Sequence[DType],
        cotangents: Arrays | None,
    ) -> None:
        self.oracle, self.call, self.arrays = oracle, call, arrays
        self.output_count = len(evaluation.outputs)
        self.values, self.dtypes = list(evaluation.outputs), list(output_dtypes)
        self.cotangents = cotangents and map_present(widen, cotangents)
        self.cotangent_dtypes = [dtype for dtype, g in zip(output_dtypes, cotangents or ()) if g is not None]
        if self.cotangents is not None:
            self.values += evaluation.pullback(self.cotangents)
            self.dtypes += [dtype_of(call.arrays[index]) for index in call.wrt]

    def at(
        self, arrays: Sequence[Array], cotangents: Arrays | None, noise: Noise | None = None
    ) -> list[Array] | None:
        """The tensors at another point, or None if the reference refuses that point or changes shape."""
        try:
            evaluation = self.oracle.evaluate(self.call, arrays, noise)
            # Free them before the backward: the caller may have made them for this run alone.
            del arrays
            values = list(evaluation.outputs)
            if cotangents is not None and len(values) == self.output_count:
                values += evaluation.pullback(cotangents)
        except Refusal:
            return None
        own = self.values[: self.output_count] if cotangents is None else self.values
        return values if [value.shape for value in values] == [value.shape for value in own] else None
