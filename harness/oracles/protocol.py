"""What says which answer is right."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from harness.backends.protocol import Arrays
from harness.model.call import Call, Derivative
from harness.model.dtypes import Array, DType
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import OpLog
from harness.oracles.rounding.native_dtypes import NativeDtypes
from harness.oracles.rounding.noise import Noise


class Evaluation(NamedTuple):
    """Floating arrays are 64-bit, here and in what `pullback` takes and gives."""

    outputs: Sequence[Array]
    pullback: Callable[[Arrays], Sequence[Array]]
    # Whether each output is meant to carry a gradient. None means all that are floating.
    tracked: Sequence[bool] | None = None

    def without_graph(self, oracle: "Oracle", call: Call, arrays: Sequence[Array]) -> "Evaluation":
        """The same outputs. Each backward runs a forward of its own."""
        return self._replace(pullback=lambda cotangents: oracle.evaluate(call, arrays).pullback(cotangents))


class Oracle:
    # False for a function that is its own reference: finite differences must confirm its gradient.
    independent = True
    # Whether the outputs only move or select data, and so must match bit for bit.
    exact = False
    random = False
    # Whether there are several right answers, of which `following` picks the implementation's.
    has_many_answers = False
    # Whether an integer output may be any index of a tie.
    indices_may_tie = False
    # Whether tensors that do not fit each other raise an exception, as they may not in a raw kernel.
    checks_shapes = False
    # The roundoff of the oracle's own arithmetic, if that is coarser than float64.
    own_roundoff = 0.0
    # The roundoff of a narrow dtype that the reference asks for by name.
    allowed_roundoff = 0.0
    # Whether a wide run may keep constants that were rounded to the working dtype.
    rounds_constants = False
    # The labels that it is declared to ignore by default.
    ignored_labels: Sequence[int] = ()
    # The example and the ops that it ran on that, if that has been seen.
    probed: tuple[Call, OpLog] | None = None

    @property
    def knows_outputs(self) -> bool:
        """Whether its outputs are evidence, and not just the implementation's own."""
        return self.independent

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        """The call on 64-bit `arrays`, which it leaves unchanged. It and its pullback may raise Refusal.

        `noise` rounds its intermediate results, and the pullback is then called once at most.
        """
        raise NotImplementedError

    def run_natively(self, call: Call, *modes: AbstractContextManager[Any]) -> NativeRun[Any] | None:
        """A torch forward in the call's own dtypes, inside `modes`. None if the oracle is not torch's."""
        return None

    def log_of(self, call: Call) -> OpLog:
        """The ops of that forward. There are none if the oracle is not torch's."""
        if self.probed and self.probed[0] is call:
            return self.probed[1]
        self.run_natively(call, log := OpLog())
        return log

    def native_dtypes(self, call: Call, outputs: Sequence[DType]) -> NativeDtypes | None:
        """None if there is nothing to tell apart: it is not torch's, or has one dtype throughout."""
        return None

    def but_of(self, fn: Any) -> "Oracle | None":
        """Another function, run in float64 in the same way, if this oracle can do that."""
        return None

    def derivative(self, like: Derivative) -> "Oracle | None":
        """The same derivative of its own function, if it can take that."""
        return None

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        """The dtype that each output should have; None where any will do."""
        return [None] * len(outputs)

    def output_devices(self, call: Call, outputs: Sequence[Array]) -> Sequence[str]:
        return [call.device] * len(outputs)

    def repeats(self, call: Call) -> bool:
        """Whether evaluating the call only runs the implementation again as it is."""
        return False

    def following(self, call: Call, arrays: Sequence[Array], actual: Sequence[Array]) -> "Oracle":
        """The oracle that makes the free choices as `actual` did. AssertionError if `actual` is no answer."""
        return self
