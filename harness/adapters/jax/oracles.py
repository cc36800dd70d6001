"""The oracle for a JAX function, given a reference or none."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness.adapters.tasks import op_oracle
from harness.backends.jax import JaxBackend, pull
from harness.backends.protocol import Arrays
from harness.engine.conventions import index_outputs, with_index_dtype
from harness.model.call import Call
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
    checks_shapes = True

    def __init__(self, fn: Any, independent: bool, backend: JaxBackend) -> None:
        self._fn, self.independent, self._backend = fn, independent, backend
        self._traces: dict[Any, _Trace] = {}

    def _trace(self, call: Call) -> "_Trace":
        key = repr((call.args, call.kwargs, call.wrt)), *((each.shape, each.dtype) for each in call.arrays)
        if key not in self._traces:
            self._traces[key] = _Trace(self._fn, call, self._backend.needs_x64(call))
        return self._traces[key]

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Any = None) -> Evaluation:
        trace, step = self._trace(call), partial(rounded, noise) if noise else jaxprs.exactly
        inputs = [jaxprs.Value(each, dtype_of(own).roundoff) for each, own in zip(arrays, call.arrays)]
        outputs = _evaluated(trace.forward, inputs, step)

        def pullback(cotangents: Arrays) -> list[Array]:
            weights = [
                jaxprs.Value(np.zeros_like(output) if given is None else given, roundoff)
                for given, output, aval in zip(cotangents, outputs, trace.forward.out_avals)
                if (roundoff := jaxprs.roundoff_of(aval))
            ]
            return _evaluated(trace.backward, inputs + weights, step)

        return Evaluation(outputs, pullback)

    def output_dtypes(self, call: Call, outputs: Sequence[Array]) -> Sequence[DType | None]:
        if not self.independent:
            return super().output_dtypes(call, outputs)
        return [DTYPES.get(aval.dtype.name) for aval in self._trace(call).forward.out_avals]

    def repeats(self, call: Call) -> bool:
        return all(dtype_of(array).roundoff <= FLOAT64_ROUNDOFF for array in call.arrays)


def _evaluated(jaxpr: Any, given: Sequence[jaxprs.Value], step: jaxprs.Step) -> list[Array]:
    """The jaxpr is the user's code, and may hold a primitive that cannot be run in float64."""
    with users_code():
        return [np.array(value.array) for value in jaxprs.evaluate(jaxpr, given, step)]


class _Trace:
    def __init__(self, fn: Any, call: Call, x64: bool) -> None:
        self._fn, self._call, self._x64 = fn, call.with_arrays([]), x64
        self._inputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in call.arrays]

    def _outputs(self, tensors: Sequence[Any]) -> list[Any]:
        return [jnp.asarray(each) for each in self._call.apply(self._fn, tensors)]

    def _jaxpr(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with jax.enable_x64(self._x64), users_code():
            return jax.make_jaxpr(function)(*arguments)

    @cached_property
    def forward(self) -> Any:
        return self._jaxpr(self._outputs, self._inputs)

    @cached_property
    def backward(self) -> Any:
        """From the inputs and the cotangents of the floating outputs, to the gradients."""
        floating = [at for at, aval in enumerate(self.forward.out_avals) if jaxprs.roundoff_of(aval)]

        def gradients(tensors: list[Any], cotangents: list[Any]) -> Any:
            def of_wanted(wanted: list[Any]) -> list[Any]:
                varied = dict(zip(self._call.wrt, wanted))
                outputs = self._outputs([varied.get(at, tensor) for at, tensor in enumerate(tensors)])
                return [outputs[at] for at in floating]

            outputs, transpose = jax.vjp(of_wanted, [tensors[at] for at in self._call.wrt])
            return pull(transpose, cotangents, outputs)

        avals = [self.forward.out_avals[at] for at in floating]
        return self._jaxpr(gradients, self._inputs, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals])


class OnTheHost(Oracle):
    """A reference that JAX cannot differentiate, such as one in NumPy: its outputs alone."""

    indices_may_tie = True

    def __init__(self, fn: Any) -> None:
        self._fn = fn

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Any = None) -> Evaluation:
        with jax.enable_x64(True), users_code():
            outputs = call.apply(self._fn, [each.copy() for each in arrays])
            return Evaluation([widen(np.array(each)) for each in outputs], _no_pullback)


def _no_pullback(cotangents: Arrays) -> list[Array]:
    raise Refusal(NotImplementedError("the reference has no gradient"))


def oracle_for(fn: Any, reference: Any, call: Call, backend: JaxBackend) -> Oracle:
    if isinstance(reference, Op):
        return _of_op(reference, call, backend)
    if reference is None:
        return _widest(fn, False, call, backend) or _run_as_it_is(fn, call, backend)
    if oracle := _widest(reference, True, call, backend):
        return oracle
    if not (call.wrt and _works(OnTheHost(reference), call.with_wrt(()))):
        return OnTheHost(reference)
    return DifferencedOracle(OnTheHost(reference), oracle_for(fn, None, call, backend), ())


def _of_op(op: Op, call: Call, backend: JaxBackend) -> Oracle:
    working = call.working_dtype.name
    if not backend.needs_x64(call) and (indices := index_outputs(op, op.arranged(call), working)):
        op = with_index_dtype(op, indices, "int32")
    return op_oracle(op, call)


def _widest(fn: Any, independent: bool, call: Call, backend: JaxBackend) -> Oracle | None:
    """By its jaxpr or, if that holds a kernel or depends on values, by running it in a wider dtype."""
    if _works(oracle := JaxprOracle(fn, independent, backend), call):
        return oracle
    own = max(dtype_of(array).roundoff for array in call.arrays)
    # A kernel may take float64 and still compute in float32. A reference is trusted not to.
    for dtype in (DTYPES["float64"], DTYPES["float32"])[not independent :]:
        wider = ImplementationOracle(backend, fn, dtype, dtype.roundoff)
        wider.independent = independent
        if (independent or dtype.roundoff < own) and _works(wider, call):
            return wider
    return None


def _run_as_it_is(fn: Any, call: Call, backend: JaxBackend) -> Oracle:
    return ImplementationOracle(backend, fn, None, max(dtype_of(array).roundoff for array in call.arrays))


def _works(oracle: Oracle, call: Call) -> bool:
    try:
        outputs, pullback, _ = oracle.evaluate(call, [widen(array) for array in call.arrays])
        if call.wrt:
            pullback([np.ones_like(each) if each.dtype.kind in "fc" else None for each in outputs])
    except Refusal:
        return False
    return True
