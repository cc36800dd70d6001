"""The rounding errors that a kernel would have, for each equation of a JAX reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.oracles.jaxprs import exactly, is_in_numpy, roundoff_of, wide
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.numpy_rounding import noisy, plain, rounding
from harness.oracles.rounding.rules import JAX_RULES, terms_of_equation


def rounded(noise: Noise, equation: Any, operands: Sequence[Any], narrowest_input: float) -> Any:
    """The equation's results, each with the error of the dtype that a kernel may hold it in."""
    name, native = equation.primitive.name, max(roundoff_of(var.aval) for var in equation.outvars)
    if not native or JAX_RULES.get(name) == "exact":
        return exactly(equation, operands)
    is_cast = name in ("convert_element_type", "iota")
    if is_cast or not narrowest_input:
        result, aval = exactly(equation, operands), equation.outvars[0].aval
        # A widening loses nothing, and nor does a mask or a table of small whole numbers.
        widening = is_cast and operands and 0 < native <= roundoff_of(equation.invars[0].aval)
        if widening or (not equation.primitive.multiple_results and _fits(wide(result, aval), aval)):
            return result
    quantised = native > 2.0**-8
    roundoff = noise.held_in(narrowest_input, 0.0 if quantised else native)
    if is_cast:
        return noise.stored(wide(result, aval), roundoff=roundoff)
    if is_in_numpy(equation, operands):
        return _in_numpy(noise, equation, operands, roundoff)
    return _by_jax(noise, equation, list(operands), roundoff)


def _fits(array: Any, aval: Any) -> bool:
    return bool(np.array_equal(array.astype(aval.dtype), array, equal_nan=True))


def _in_numpy(noise: Noise, equation: Any, operands: Sequence[Any], roundoff: float) -> Any:
    usual, noise.roundoff = noise.roundoff, roundoff
    try:
        with rounding(noise):
            return plain(exactly(equation, noisy(list(operands))))
    finally:
        noise.roundoff = usual


def _by_jax(noise: Noise, equation: Any, operands: list[Any], roundoff: float) -> Any:
    whole = JAX_RULES.get(equation.primitive.name) == "factorization"
    terms, summed = terms_of_equation(equation, operands)
    if whole:
        operands[0] = noise.as_a_whole(operands[0])
    elif noise.is_long(terms, roundoff):
        operands[summed] = noise.summand(operands[summed], terms)

    def stored(result: Any, var: Any) -> Any:
        if not roundoff_of(var.aval):
            return result
        array = wide(result, var.aval)
        return noise.as_a_whole(array) if whole else noise.stored(array, terms, roundoff=roundoff)

    results = exactly(equation, operands)
    if equation.primitive.multiple_results:
        return list(map(stored, results, equation.outvars))
    return stored(results, equation.outvars[0])
