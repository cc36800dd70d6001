"""Generic faults, planted in a backend that is otherwise the reference itself.

A fault takes the place of `gradients(op, call, result, cotangents)`.
"""

import numpy as np

from harness import Backend, engine
from harness.model.dtypes import DTYPES, counterpart, dtype_of, round_to, widen
from harness.model.settings import Settings
from tests.catalogue.inventory import (
    CASES,
    argument_of,
    evaluate,
    gradients,
    outputs_of,
    with_argument,
)


class Planted(Backend):
    """Computes in float64 and rounds once, as a perfect kernel would, but for the faults that it is given."""

    dtypes = tuple(DTYPES)

    def __init__(self, op, dtype, backward=gradients, forward=evaluate):
        self.ops = {op.name: op}
        self.working = DTYPES[dtype]
        self.backward, self.evaluate = backward, forward

    def forward(self, op, call):
        wide = call.with_arrays([widen(array) for array in call.arrays])
        result = self.evaluate(op, wide)

        def pullback(cotangents):
            found = self.backward(op, wide, result, [g if g is None else widen(g) for g in cotangents])
            return [round_to(each, dtype_of(call.arrays[index])) for each, index in zip(found, call.wrt)]

        return [self._rounded(output) for output in outputs_of(result)], pullback

    def _rounded(self, output):
        kind = dtype_of(output)
        return round_to(output, counterpart(self.working, complex=kind.complex) if kind.inexact else kind)


def status(name, case, dtype, **faults):
    """The engine's verdict on the output and gradients of one case."""
    backend, settings = Planted(CASES[name].op, dtype, **faults), Settings(checks=("output", "gradient"))
    return engine.run(engine.case_task(CASES[name], case, dtype, backend, settings=settings)).status


def scaled(gradient):
    return gradient * 1.1


def zeroed(gradient):
    return np.zeros_like(gradient)


def wrong_in_its_tail(gradient):
    """The last element, or the last few of a long tensor, is off by the size of a typical one."""
    sizes = np.abs(gradient[np.isfinite(gradient) & (gradient != 0)])
    spoilt = gradient.flatten()
    spoilt[-1 - gradient.size // 256 :] += sizes.mean() if sizes.size else 1
    return spoilt.reshape(gradient.shape)


def spoiling(parameter, change):
    """The backward that applies `change` to one parameter's gradient."""

    def backward(op, call, result, cotangents):
        found = gradients(op, call, result, cotangents)
        return [
            change(each) if argument_of(call, index) == parameter else each
            for each, index in zip(found, call.wrt)
        ]

    return backward


def ignoring(parameter, value):
    """The backward of the same op with `value` for one parameter."""

    def backward(op, call, result, cotangents):
        other = with_argument(op, call, parameter, value)
        recomputed = evaluate(op, other, like=result)
        fitted = [g if g is None else g.reshape(y.shape) for g, y in zip(cotangents, outputs_of(recomputed))]
        found = gradients(op, other, recomputed, fitted)
        if [each.shape for each in found] != [call.arrays[index].shape for index in call.wrt]:
            raise ValueError("the gradients have other shapes")
        return found

    return backward
