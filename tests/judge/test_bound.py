"""Properties of the bound, over seeded random programs, shapes, scales and dtypes."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from harness.judge.bounds import Bound
from harness.judge.elements import within
from harness.model.dtypes import DTYPES
from tests.judge.kernels import judged, randn, with_backward_times

STEPS = {
    "tanh": torch.tanh,
    "silu": functional.silu,
    "relu": torch.relu,
    "square": torch.square,
    "softmax": lambda x: x.softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "centre": lambda x: x - x.mean(0),
    "gram": lambda x: x @ x.mT / x.shape[-1],
}
DTYPES_TRIED = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])
programs = st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4)
examples = st.builds(
    lambda rows, columns, seed: randn(rows, columns, dtype=torch.float64, seed=seed),
    st.integers(3, 9),
    st.integers(4, 70),
    st.integers(0, 999),
)
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None, phases=[Phase.generate])


def composed(names):
    def program(x):
        for name in names:
            x = STEPS[name](x)
        return x

    return program


@seeded
@given(programs, examples, DTYPES_TRIED)
def test_stock_kernels_never_fail(names, x, dtype):
    assert judged(composed(names), x.to(dtype), reference=composed(names)).status != "failed"


@seeded
@given(programs, examples, DTYPES_TRIED)
def test_the_correctly_rounded_answer_never_fails(names, x, dtype):
    def rounded_once(x):
        return composed(names)(x.double()).to(dtype)

    assert judged(rounded_once, x.to(dtype), reference=composed(names)).status != "failed"


@seeded
@given(programs, examples, DTYPES_TRIED)
def test_the_reported_sensitivity_has_the_right_order_of_magnitude(names, x, dtype):
    """It is read off two runs with rounding errors, and a failure off sixteen."""
    program, x = composed(names), x.to(dtype)
    sound = judged(composed(names), x, reference=program).checks["gradient"]
    if sound.status == "passed" and sound.sensitivity:
        wrong = with_backward_times(1 + 10 * sound.sensitivity, program)
        assert judged(wrong, x, reference=program).status == "failed"


@seeded
@given(examples, st.integers(-40, 40))
def test_the_verdict_does_not_depend_on_the_unit(x, exponent):
    def sums(x):
        return x.cumsum(-1)

    x = x.float()
    plain, scaled = (
        judged(lambda x: x.cumsum(-1), each, reference=sums).checks["output"]
        for each in (x, x * 2.0**exponent)
    )
    assert scaled.margin == pytest.approx(plain.margin)
    assert scaled.sensitivity == pytest.approx(plain.sensitivity)


@seeded
@given(st.integers(1, 200_000), st.floats(0, 1, exclude_max=True), st.sampled_from([0.99, 1.01, np.nan]))
def test_one_element_decides_wherever_it_is(size, place, share):
    expected, at = np.linspace(1, 2, size), int(size * place)
    actual = expected.copy()
    actual[at] *= 1 + share * 1e-6
    proof = within(actual, expected, Bound(relative=1e-6), DTYPES["float64"])
    wrong = [] if proof.wrong is None else list(np.flatnonzero(proof.wrong))
    assert wrong == ([] if share < 1 else [at])
