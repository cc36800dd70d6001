"""The catalogue's ops and cases, and the reference evaluated on them with no help from the engine."""

import functools
import importlib
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

from harness import catalogue
from harness.model.case import CaseSet, Invalid
from harness.model.dtypes import dtype_of, widen
from harness.model.inputs import Input
from harness.model.tree import flatten_outputs, map_leaves
from harness.reference import catalogue_ops

REFUSALS = (ValueError, IndexError, TypeError)
OPS = catalogue_ops()
CASE_SETS = [
    value
    for module in pkgutil.iter_modules(catalogue.__path__)
    for value in vars(importlib.import_module(f"{catalogue.__name__}.{module.name}")).values()
    if isinstance(value, CaseSet)
]
CASES = {case_set.op.name: case_set for case_set in CASE_SETS}

every_op = pytest.mark.parametrize("name", CASES)
every_differentiable_op = pytest.mark.parametrize(
    "name", [name for name in CASES if CASES[name].op.differentiable]
)


def valid_cases(name):
    return [key for key, case in CASES[name].cases.items() if not isinstance(case, Invalid)]


@functools.cache
def wide_call(name, case, dtype):
    """A case's inputs as the reference gets them. They are read-only, so a rule that writes to one fails."""
    call = CASES[name].build(case, dtype)
    arrays = [widen(array, copy=True) for array in call.arrays]
    for array in arrays:
        array.flags.writeable = False
    return call.with_arrays(arrays)


def wide_calls(name):
    """Each valid case, in its first dtype."""
    return {case: wide_call(name, case, CASES[name].dtypes(case)[0]) for case in valid_cases(name)}


def evaluate(op, call, like=None):
    """The reference's result. Given `like`, an op with several right answers makes the same choices."""
    args, kwargs = op.all_arguments(call, call.arrays)
    with np.errstate(all="ignore"):
        if like is not None and op.follow_rule:
            return op.follow_rule(like, *args, **kwargs)
        return op.forward(*args, **kwargs)


def outputs_of(result):
    return [np.asarray(output) for output in flatten_outputs(result)]


def gradients(op, call, result, cotangents):
    with np.errstate(all="ignore"):
        return [np.asarray(each) for each in op.gradients(call, call.arrays, result, cotangents)]


def random_like(array, rng):
    """Values of either sign that stay clear of zero."""
    size = rng.uniform(0.5, 1.5, array.shape)
    if dtype_of(array).complex:
        return np.asarray(size * np.exp(2j * np.pi * rng.random(array.shape)))
    return np.asarray(np.copysign(size, rng.random(array.shape) - 0.5))


def random_cotangents(result):
    rng = np.random.default_rng(0)
    return [random_like(y, rng) if dtype_of(y).inexact else None for y in outputs_of(result)]


def differ(first, second):
    """Whether two lists of arrays differ by more than roundoff."""
    return [np.shape(each) for each in first] != [np.shape(each) for each in second] or not all(
        np.allclose(a, b, rtol=1e-9, atol=0, equal_nan=True) for a, b in zip(first, second)
    )


def argument_of(call, position):
    """The parameter that one of the call's arrays belongs to."""
    return call.names[position].partition("[")[0]


def with_argument(op, call, parameter, value):
    positional = op.argument_names(len(call.args))
    if parameter in positional:
        args = [value if name == parameter else arg for name, arg in zip(positional, call.args)]
        return replace(call, args=tuple(args))
    return replace(call, kwargs=call.kwargs | {parameter: value})


@functools.cache
def options(name):
    """For each parameter but the required tensors, what a kernel that ignores it might use instead.

    That is its default or, if it has none, the values that the cases give it.
    """
    op, cases = CASES[name].op, [CASES[name].cases[case] for case in valid_cases(name)]
    given = [op.signature.bind(*case.args, **case.kwargs).arguments for case in cases]
    found = {}
    for key, parameter in op.signature.parameters.items():
        if parameter.default is not parameter.empty:
            found[key] = [parameter.default]
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            values = [arguments[key] for arguments in given]
            if not any(map(_holds_tensor, values)):
                found[key] = list({repr(value): value for value in values}.values())
    return found


def _holds_tensor(value):
    leaves = []
    map_leaves(lambda leaf, _: leaves.append(leaf), value)
    return any(isinstance(leaf, Input | np.ndarray) for leaf in leaves)
