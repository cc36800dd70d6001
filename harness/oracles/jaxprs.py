"""Evaluating a jaxpr in float64, whatever dtypes it was traced in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from harness.model.dtypes import dtype_of
from harness.oracles.jax_primitives import IN_NUMPY, by_jax, is_inexact

# The primitives that only call a jaxpr, each with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Value(NamedTuple):
    array: Any
    # The roundoff of the narrowest input that it depends on; zero if it depends on none.
    narrowest_input: float = 0.0


# From an equation, its operands and their `narrowest_input`, to its results.
Step = Callable[[Any, Sequence[Any], float], Any]


def exactly(equation: Any, operands: Sequence[Any], narrowest_input: float = 0.0) -> Any:
    if is_in_numpy(equation, operands):
        return IN_NUMPY[equation.primitive.name](*operands, **equation.params)
    return by_jax(equation, operands)


def is_in_numpy(equation: Any, operands: Sequence[Any]) -> bool:
    return equation.primitive.name in IN_NUMPY and all(isinstance(x, np.ndarray) for x in operands)


def roundoff_of(aval: Any) -> float:
    return dtype_of(np.empty(0, aval.dtype)).roundoff if is_inexact(aval.dtype) else 0.0


def wide(value: Any, aval: Any) -> Any:
    """In 64 bits if it is floating. A random key stays JAX's."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return value
    if is_inexact(aval.dtype):
        return np.asarray(value, np.complex128 if aval.dtype.kind == "c" else np.float64)
    return np.asarray(value, aval.dtype)


def evaluate(jaxpr: Any, given: Sequence[Value], step: Step = exactly) -> list[Value]:
    """`jaxpr` may be open or closed."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = {var: Value(wide(constant, var.aval)) for var, constant in zip(jaxpr.constvars, constants)}
    known |= dict(zip(jaxpr.invars, given, strict=True))

    def read(var: Any) -> Value:
        return Value(wide(var.val, var.aval)) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        if name in _CALLS:
            results = evaluate(equation.params[_CALLS[name]], operands, step)
        elif name in _CONTROL_FLOW:
            results = _CONTROL_FLOW[name](equation, operands, step)
        elif not equation.outvars:
            continue
        else:
            narrowest = max((operand.narrowest_input for operand in operands), default=0.0)
            arrays = step(equation, [operand.array for operand in operands], narrowest)
            pairs = zip(arrays if equation.primitive.multiple_results else [arrays], equation.outvars)
            results = [Value(wide(x, var.aval), narrowest * is_inexact(var.aval.dtype)) for x, var in pairs]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _cond(equation: Any, operands: list[Value], step: Step) -> list[Value]:
    return evaluate(equation.params["branches"][int(operands[0].array)], operands[1:], step)


def _while(equation: Any, operands: list[Value], step: Step) -> list[Value]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[second:]
    while evaluate(params["cond_jaxpr"], [*operands[:first], *carry], step)[0].array:
        carry = evaluate(params["body_jaxpr"], [*operands[first:second], *carry], step)
    return carry


def _scan(equation: Any, operands: list[Value], step: Step) -> list[Value]:
    params = equation.params
    constants, count = operands[: params["num_consts"]], params["num_carry"]
    carry, sequences = operands[len(constants) :][:count], operands[len(constants) + count :]
    order, rows = slice(None, None, -1 if params["reverse"] else 1), []
    for index in range(params["length"])[order]:
        current = [sequence._replace(array=sequence.array[index, ...]) for sequence in sequences]
        results = evaluate(params["jaxpr"], [*constants, *carry, *current], step)
        carry = results[:count]
        rows.append(results[count:])
    if not rows:
        return carry + [Value(wide(np.zeros(var.aval.shape), var.aval)) for var in equation.outvars[count:]]
    return carry + [
        Value(np.stack([row.array for row in column]), max(row.narrowest_input for row in column))
        for column in zip(*rows[order])
    ]


def _linear_solve(equation: Any, operands: list[Value], step: Step) -> list[Value]:
    lengths = equation.params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    own = [*operands[first : first + lengths.solve], *operands[sum(lengths) :]]
    return evaluate(equation.params["jaxprs"].solve, own, step)


_CONTROL_FLOW = {"cond": _cond, "while": _while, "scan": _scan, "custom_linear_solve": _linear_solve}
