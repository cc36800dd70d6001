"""Every hand-written VJP is the derivative of its forward."""

from collections import defaultdict

import numpy as np
import pytest

from harness import Case, cases, normal, op, tied
from harness.model.dtypes import COMPLEX, FLOATS
from tests.catalogue.differences import verdicts
from tests.catalogue.inventory import CASES, argument_of, every_differentiable_op, valid_cases, wide_call


@every_differentiable_op
def test_vjp_matches_finite_differences(name):
    case_set, wrong, seen = CASES[name], [], defaultdict(set)
    for case in valid_cases(name):
        if case_set.cases[case].not_derivative_reason:
            continue
        for dtype in sorted({"float64", "complex128"} & set(case_set.dtypes(case))):
            call = wide_call(name, case, dtype)
            for position, verdict in zip(call.wrt, verdicts(case_set.op, call)):
                seen[argument_of(call, position), dtype].add(verdict)
                if verdict == "differs":
                    wrong.append(f"{name}-{case}-{dtype}: the gradient to {call.names[position]}")
    assert not wrong, "not the derivative of the forward:\n" + "\n".join(wrong)
    assert seen, "no float64 or complex128 case asks for a gradient"
    unproven = [key for key, found in seen.items() if "agrees" not in found and found != {"flat"}]
    assert not unproven, f"no case is smooth enough to verify the gradient to {unproven}"


def _verdict_on(forward, rule, x, dtype="float64"):
    toy = op(name="toy", dtypes=FLOATS + COMPLEX)(forward)
    toy.vjp(rule)
    return verdicts(toy, cases(toy, only=Case(x)).build("only", dtype))[0]


@pytest.mark.parametrize(
    ("rule", "dtype", "verdict"),
    [
        (lambda g, y, x: g * np.conj(y), "complex128", "agrees"),
        (lambda g, y, x: g * y, "complex128", "differs"),
        (lambda g, y, x: g * y * 1.001, "float64", "differs"),
        (lambda g, y, x: g * y * (x != np.sort(x)[40]), "float64", "differs"),
        (lambda g, y, x: 0 * g, "float64", "differs"),
        (lambda g, y, x: np.nan * g, "float64", "undecided"),
    ],
)
def test_differences_tell_right_from_wrong(rule, dtype, verdict):
    assert _verdict_on(lambda x: np.exp(x), rule, normal(100, std=5), dtype) == verdict


def test_differences_leave_out_kinks_and_judge_the_rest():
    assert _verdict_on(lambda x: abs(x), lambda g, y, x: np.where(x < 0, -g, g), tied(30)) == "agrees"
    assert _verdict_on(lambda x: abs(x), lambda g, y, x: g, tied(30)) == "differs"
