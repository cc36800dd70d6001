"""The oracle for a JAX function, given a reference or none."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.adapters.jax.arguments import linearized
from harness.adapters.tasks import coarsest_roundoff, op_oracle, try_oracle
from harness.backends.jax import JaxBackend, pull
from harness.backends.protocol import Arrays
from harness.engine.conventions import index_outputs, with_index_dtype
from harness.model.call import Call, Derivative
from harness.model.dtypes import DTYPES, FLOAT64_ROUNDOFF, Array, DType, dtype_of, widen
from harness.model.errors import Refusal, users_code
from harness.model.op import Op
from harness.oracles import jaxprs
from harness.oracles.differenced import DifferencedOracle
from harness.oracles.implementation import ImplementationOracle
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.jaxpr_rounding import rounded


class JaxprOracle(Oracle):
    """The function is traced in the call's own dtypes, and its jaxpr is evaluated in float64."""

    indices_may_tie = True
    checks_shapes = rounds_constants = True

    def __init__(self, fn: Any, independent: bool, backend: JaxBackend) -> None:
        self._fn, self.independent, self._backend = fn, independent, backend
        self._traces: dict[Any, _Trace] = {}

    def _trace(self, call: Call) -> "_Trace":
        key = repr((call.args, call.kwargs, call.wrt)), *((array.shape, array.dtype) for array in call.arrays)
        if key not in self._traces:
            self._traces[key] = _Trace(self._fn, call, self._backend.needs_x64(call))
        return self._traces[key]

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Any = None) -> Evaluation:
        trace, step = self._trace(call), partial(rounded, noise) if noise else jaxprs.exactly
        inputs = [jaxprs.Value(wide, dtype_of(own).roundoff) for wide, own in zip(arrays, call.arrays)]
        outputs = _evaluated(trace.forward, inputs, step)

        def pullback(cotangents: Arrays) -> list[Array]:
            weights = [
                jaxprs.Value(np.zeros_like(output) if given is None else given, roundoff)
                for given, output, aval in zip(cotangents, outputs, trace.forward.out_avals)
                if (roundoff := jaxprs.roundoff_of(aval))
            ]
            return _evaluated(trace.backward, inputs + weights, step)

        return Evaluation(outputs, pullback)

    def derivative(self, like: Derivative) -> Oracle:
        return JaxprOracle(replace(like, fn=self._fn), self.independent, self._backend)

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        if not self.independent:
            return super().output_dtypes(call, outputs)
        return [DTYPES.get(aval.dtype.name) for aval in self._trace(call).forward.out_avals]

    def repeats(self, call: Call) -> bool:
        return coarsest_roundoff(call) <= FLOAT64_ROUNDOFF


def _evaluated(jaxpr: Any, given: Sequence[jaxprs.Value], step: jaxprs.Step) -> list[Array]:
    """The jaxpr is the user's code, and may hold a primitive that cannot be run in float64."""
    with users_code():
        return [np.array(value.array) for value in jaxprs.evaluate(jaxpr, given, step)]


class _Trace:
    def __init__(self, fn: Any, call: Call, x64: bool) -> None:
        self._fn, self._call, self._x64 = fn, call.with_arrays([]), x64
        self._inputs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in call.arrays]

    def _outputs(self, tensors: Sequence[Any]) -> list[Any]:
        return [jnp.asarray(output) for output in self._call.apply(self._fn, tensors)]

    def _jaxpr(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with jax.enable_x64(self._x64), users_code():
            return jax.make_jaxpr(function)(*arguments)

    @cached_property
    def forward(self) -> Any:
        return self._jaxpr(self._outputs, self._inputs)

    @cached_property
    def backward(self) -> Any:
        """From the inputs and the cotangents of the floating outputs, to the gradients."""

        def gradients(tensors: list[Any], cotangents: list[Any]) -> Any:
            outputs, transpose = linearized(self._fn, self._call, tensors)
            return pull(transpose, cotangents, outputs)

        avals = filter(jaxprs.roundoff_of, self.forward.out_avals)
        return self._jaxpr(gradients, self._inputs, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals])


class OnTheHost(Oracle):
    """A reference that JAX cannot differentiate, such as one in NumPy: its outputs alone."""

    indices_may_tie = True

    def __init__(self, fn: Any) -> None:
        self._fn = fn

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Any = None) -> Evaluation:
        with jax.enable_x64(True), users_code():
            outputs = call.apply(self._fn, [array.copy() for array in arrays])
            return Evaluation([widen(np.array(output)) for output in outputs], _no_pullback)


def _no_pullback(cotangents: Arrays) -> list[Array]:
    raise Refusal(NotImplementedError("the reference has no gradient"))


def oracle_for(fn: Any, reference: Any, call: Call, backend: JaxBackend) -> Oracle:
    if isinstance(reference, Op):
        working = call.working_dtype.name
        indices = not backend.needs_x64(call) and index_outputs(reference, reference.arranged(call), working)
        return op_oracle(with_index_dtype(reference, indices, "int32") if indices else reference, call)
    if reference is None:
        wider = _widest(fn, False, call, backend)
        return wider or ImplementationOracle(backend, fn, None, coarsest_roundoff(call))
    if oracle := _widest(reference, True, call, backend):
        return oracle
    if not (call.wrt and try_oracle(OnTheHost(reference), call.with_wrt(()), backward=False)):
        return OnTheHost(reference)
    return DifferencedOracle(OnTheHost(reference), oracle_for(fn, None, call, backend), ())


def _widest(fn: Any, independent: bool, call: Call, backend: JaxBackend) -> Oracle | None:
    """By its jaxpr or, if that holds a kernel or depends on values, by running it in a wider dtype."""
    if try_oracle(oracle := JaxprOracle(fn, independent, backend), call, backward=bool(call.wrt)):
        return oracle
    # A kernel may take float64 and still compute in float32. A reference is trusted not to.
    for dtype in (DTYPES["float64"], DTYPES["float32"])[not independent :]:
        wider = ImplementationOracle(backend, fn, dtype, dtype.roundoff)
        wider.independent = independent
        is_wider = independent or dtype.roundoff < coarsest_roundoff(call)
        if is_wider and try_oracle(wider, call, backward=bool(call.wrt)):
            return wider
    return None
