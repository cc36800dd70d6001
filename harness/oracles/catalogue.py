"""An op of the catalogue, or a user's op in the same form, as the oracle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from harness.backends.protocol import Arrays
from harness.model.call import Call
from harness.model.dtypes import DTYPES, Array, DType, counterpart, dtype_of, widen
from harness.model.errors import users_code
from harness.model.op import Op, shaped_like
from harness.model.tree import flatten_outputs
from harness.model.working import in_roundoff
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding import numpy_rounding
from harness.oracles.rounding.noise import Noise


class OpOracle(Oracle):
    def __init__(self, op: Op, working: DType | None, actual: Any = None) -> None:
        """`working` is None for inputs of mixed dtypes, where the op does not say what the outputs' are."""
        self.op = op
        self.working = working
        self.exact = op.exact
        self.random = op.random
        self.has_many_answers = bool(op.follow_rule or op.properties_rule)
        self._actual = actual
        default = getattr(op.signature.parameters.get("ignore_index"), "default", None)
        self.ignored_labels = [default] if type(default) is int else []

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        op, given = self.op, _guarded(arrays, noise)
        with _running(call, noise):
            call = op.arranged(call)
            if self._actual is None:
                args, kwargs = call.bind(given)
                result = op.forward(*args, **kwargs)
            elif op.follow_rule:
                args, kwargs = op.all_arguments(call, given)
                result = op.follow_rule(self._actual, *args, **kwargs)
            else:
                # The properties were all that could be asked.
                result = self._actual

        def pullback(cotangents: Arrays) -> list[Array]:
            with _running(call, noise):
                gradients = op.gradients(call, given, result, _guarded(cotangents, noise))
            return [widen(np.asarray(gradient)) for gradient in gradients]

        return Evaluation([widen(np.asarray(output)) for output in flatten_outputs(result)], pullback)

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> list[DType | None]:
        working = self.working
        if working and not working.inexact:
            working = next((dtype for dtype in call.dtypes if dtype.inexact), DTYPES["float32"])
        kinds = map(dtype_of, outputs)
        return [(working and counterpart(working, complex=k.complex)) if k.inexact else k for k in kinds]

    def following(self, call: Call, arrays: Sequence[Array], actual: Sequence[Array]) -> Oracle:
        given, call = _guarded(arrays, None), self.op.arranged(call)
        args, kwargs = call.bind(given)
        answer = shaped_like(self.op.forward(*args, **kwargs), actual)
        if self.op.properties_rule:
            args, kwargs = self.op.all_arguments(call, given)
            self.op.properties_rule(answer, *args, **kwargs)
        return OpOracle(self.op, self.working, answer)


@contextmanager
def _running(call: Call, noise: Noise | None) -> Iterator[None]:
    with numpy_rounding.rounding(noise) if noise else nullcontext(), in_roundoff(call.roundoff), users_code():
        yield


def _guarded(arrays: Arrays, noise: Noise | None) -> list[Any]:
    """Read-only views, so that a reference which writes into an argument fails and spoils nothing."""
    views = [None if array is None else np.asarray(array).view() for array in arrays]
    for view in views:
        if view is not None:
            view.setflags(write=False)
    return numpy_rounding.noisy(views) if noise else views
