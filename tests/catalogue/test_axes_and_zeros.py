"""By mutation: a kernel that is wrong for just one kind of axis, or just at zero, fails a case."""

import numpy as np
import pytest
from harness.catalogue._catalogue import NOT_SMOOTH_AT_ZERO, with_zeros

from harness.model.case import cases
from harness.model.dtypes import widen
from tests.catalogue.faults import status
from tests.catalogue.inventory import (
    CASES,
    OPS,
    REFUSALS,
    argument_of,
    differ,
    evaluate,
    every_differentiable_op,
    gradients,
    outputs_of,
    random_cotangents,
    valid_cases,
    wide_call,
    wide_calls,
    with_argument,
)

AXIS_PARAMETERS = {"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "dimension", "axes"}
# Its `dims` are counts.
NO_AXES = {"tile"}
# Their axes are those of the output, which has one more.
ADDING_AN_AXIS = {"diag_embed", "stack", "unsqueeze"}
KINDS = {
    "first": lambda axis, rank: axis == 0,
    "middle": lambda axis, rank: 0 < axis < rank - 1,
    "last": lambda axis, rank: axis == rank - 1,
    "-1": lambda axis, rank: axis == -1,
    "below -1": lambda axis, rank: axis < -1,
}


def _calls(name):
    """The valid cases in single precision, newest first, as the derived ones come last."""
    dtype = "float32" if "float32" in OPS[name].dtypes else "complex64"
    for case in reversed(valid_cases(name)):
        if dtype in CASES[name].dtypes(case):
            yield case, dtype, wide_call(name, case, dtype)


def _misread(value, kind, rank, axis):
    """`value`, with `axis` for each of its entries of that kind."""
    if isinstance(value, list | tuple):
        return type(value)(_misread(each, kind, rank, axis) for each in value)
    return axis if isinstance(value, int) and KINDS[kind](value, rank) else value


def _catches_another_axis(name, parameter, kind):
    op = OPS[name]
    for case, dtype, call in _calls(name):
        rank, value = call.arrays[0].ndim + (name in ADDING_AN_AXIS), call.kwargs.get(parameter)
        for axis in range(rank) if rank > 2 else ():
            wrong = _misread(value, kind, rank, axis)
            if wrong != value and status(name, case, dtype, forward=_taking(parameter, wrong)) == "failed":
                assert status(name, case, dtype) == "passed", f"{op.name}-{case} fails with no fault"
                return True
    return False


def _taking(parameter, value):
    return lambda op, call: evaluate(op, with_argument(op, call, parameter, value))


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, op in OPS.items()
        if AXIS_PARAMETERS & {*op.signature.parameters} and name not in NO_AXES
    ],
)
def test_a_fault_along_one_kind_of_axis_is_caught(name):
    missed = [
        f"{parameter} is {kind}"
        for parameter in sorted(AXIS_PARAMETERS & {*OPS[name].signature.parameters})
        for kind in KINDS
        if not _catches_another_axis(name, parameter, kind)
    ]
    assert not missed, f"no case of {name} fails when another axis is taken only if: {missed}"


def _wrong_at_zero(parameter):
    """The gradient is lost where the input is exactly zero, or is 1 there if it is rightly zero."""

    def backward(op, call, result, cotangents):
        return [
            np.where(call.arrays[at] == 0, each == 0, each) if argument_of(call, at) == parameter else each
            for each, at in zip(gradients(op, call, result, cotangents), call.wrt)
        ]

    return backward


def _catches_a_fault_at_zero(name, parameter):
    for case, dtype, call in _calls(name):
        has_zero = any((call.arrays[at] == 0).any() for at in call.wrt if argument_of(call, at) == parameter)
        if has_zero and status(name, case, dtype, backward=_wrong_at_zero(parameter)) == "failed":
            assert status(name, case, dtype) == "passed", f"{name}-{case} fails with no fault"
            return True
    return False


@pytest.mark.slow
@pytest.mark.sweep
@every_differentiable_op
def test_a_fault_at_an_exact_zero_is_caught(name):
    parameters = {argument_of(call, at) for call in wide_calls(name).values() for at in call.wrt}
    smooth = sorted(each for each in parameters if (name, each) not in NOT_SMOOTH_AT_ZERO)
    missed = [each for each in smooth if not _catches_a_fault_at_zero(name, each)]
    assert not missed, f"no case of {name} fails when the gradient is wrong only at a zero in {missed}"


@pytest.mark.parametrize(("name", "parameter"), sorted(NOT_SMOOTH_AT_ZERO))
def test_what_is_exempt_is_not_smooth_at_zero(name, parameter):
    op = OPS[name]
    case = next(
        case
        for case, call in wide_calls(name).items()
        if parameter in [argument_of(call, at) for at in call.wrt]
    )
    zeroed, _ = with_zeros(op, CASES[name].cases[case], set(op.signature.parameters) - {parameter})
    call = cases(op, zeroed=zeroed).build("zeroed", op.dtypes[0])
    at = call.names.index(parameter)

    def near(value):
        moved = call.with_array(at, np.where(call.arrays[at] == 0, value, widen(call.arrays[at])))
        result = evaluate(op, moved)
        return [
            np.round(each, 5)
            for each in outputs_of(result) + gradients(op, moved, result, random_cotangents(result))
        ]

    try:
        below, there, above = near(-1e-9), near(0), near(1e-9)
    except REFUSALS:
        return
    assert np.isnan(there[0]).any() or differ(below, there) or differ(there, above)
