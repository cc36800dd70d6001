"""The cases are proven: whichever generic fault an op's backward has, one of them fails."""

import functools

import pytest

from harness import engine
from harness.model.settings import Settings
from tests.catalogue.faults import Planted, ignoring, scaled, spoiling, wrong_in_its_tail, zeroed
from tests.catalogue.inventory import (
    CASES,
    REFUSALS,
    argument_of,
    differ,
    evaluate,
    every_differentiable_op,
    gradients,
    options,
    random_cotangents,
    valid_cases,
    wide_call,
    wide_calls,
    with_argument,
)

SETTINGS = Settings(checks=("gradient",))
# A backward reads these only to learn the form of the result, as it does the `mode` of qr.
FORM_ONLY = ("keepdim", "return_indices")


@pytest.mark.slow
@pytest.mark.sweep
@every_differentiable_op
def test_spoilt_gradients_are_caught_in_the_coarsest_dtype(name):
    dtype = _first_of(name, "bfloat16", "float16", "float32", "complex64")
    parameters = {argument_of(call, index) for call in wide_calls(name).values() for index in call.wrt}
    missed = [
        f"the gradient to {parameter} is {change.__name__}"
        for parameter in sorted(parameters)
        for change in (scaled, zeroed, wrong_in_its_tail)
        # A gradient that is rightly zero, as that of floor, can only be spoilt by adding to it.
        if _fate(name, dtype, [spoiling(parameter, change)]) == "missed"
    ]
    assert parameters and not missed, f"no {dtype} case of {name} fails when: {missed}"


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].op.differentiable and options(name)])
def test_ignored_arguments_are_caught(name):
    dtype, missed = _first_of(name, "float32", "complex64"), []
    for parameter, values in options(name).items():
        fate = _fate(name, dtype, [ignoring(parameter, value) for value in values])
        if fate == "missed" or (fate == "harmless" and _backward_reads(name, parameter)):
            missed.append(f"{parameter} ({fate})")
    assert not missed, f"no {dtype} case of {name} fails when backward ignores: {missed}"


def _first_of(name, *dtypes):
    available = CASES[name].op.dtypes
    return next((dtype for dtype in dtypes if dtype in available), available[0])


def _fate(name, dtype, faults):
    """One of "caught", "missed", "loud" (it only ever raises) and "harmless" (it changes no gradient)."""
    op, fate = CASES[name].op, "harmless"
    for case in valid_cases(name):
        if dtype not in CASES[name].dtypes(case) or not (call := wide_call(name, case, dtype)).wrt:
            continue
        result = evaluate(op, call)
        cotangents = random_cotangents(result)
        right = gradients(op, call, result, cotangents)
        for fault in faults:
            try:
                if not differ(right, fault(op, call, result, cotangents)):
                    continue
            except (*REFUSALS, AttributeError):
                fate = "loud" if fate == "harmless" else fate
                continue
            if _run(name, case, dtype, fault).status == "failed":
                sound = _run_sound(name, case, dtype)
                assert sound.status == "passed", f"with no fault: {sound.message}"
                return "caught"
            fate = "missed"
    return fate


def _run(name, case, dtype, backward):
    backend = Planted(CASES[name].op, dtype, backward)
    return engine.run(engine.case_task(CASES[name], case, dtype, backend, settings=SETTINGS))


@functools.cache
def _run_sound(name, case, dtype):
    return _run(name, case, dtype, gradients)


class _Unreadable:
    """Raises on any use: arithmetic, indexing, comparison or a test of its truth."""

    def __bool__(self):
        raise TypeError("the argument was read")

    def __eq__(self, other):
        raise TypeError("the argument was read")


def _backward_reads(name, parameter):
    """Whether the VJP looks at the parameter at all. If not, it provably cannot change the gradient."""
    op = CASES[name].op
    if parameter in FORM_ONLY or (name, parameter) == ("qr", "mode"):
        return False
    for call in (each for each in wide_calls(name).values() if each.wrt):
        result = evaluate(op, call)
        try:
            gradients(
                op, with_argument(op, call, parameter, _Unreadable()), result, random_cotangents(result)
            )
        except (*REFUSALS, AttributeError):
            return True
    return False
