import numpy as np

from harness import Case, Input, Invalid, normal
from harness.model.dtypes import FLOATS, INTEGERS
from harness.model.inputs import WORKING_DTYPE
from harness.reference import creation as ops

from ._catalogue import cases
from ._moving import beyond_float, big_integers, not_finite


def filled(make):
    """`make(shape, value)` gives a Case."""
    return {
        "matrix": make((3, 4), 1),
        "partial_block": make((1031,), 0),
        "fraction": make((2, 5), -2.75).only(*FLOATS),
        "infinity": make((2, 5), -np.inf).only(*FLOATS),
        "big_integer": make((3,), 2**31 - 3).only(*INTEGERS),
        "zero_dim": make((), 3).only("float32"),
        "empty": make((0, 3), 3).only("float32"),
    }


full_cases = cases(
    ops.full,
    **filled(lambda shape, value: Case(size=shape, fill_value=value, dtype=WORKING_DTYPE)),
    negative_size=Invalid(size=(-1,), fill_value=0, dtype=WORKING_DTYPE),
)
full_like_cases = cases(ops.full_like, **filled(lambda shape, value: Case(normal(*shape), fill_value=value)))
fill_cases = cases(
    ops.fill,
    **filled(lambda shape, value: Case(normal(*shape), value=value)),
    tensor_value=Case(normal(3, 4), value=normal()),
    over_nan=Case(not_finite(2, 4), value=2).only(*FLOATS),
    vector_value=Invalid(normal(3), value=normal(3)),
)

copy_cases = cases(
    ops.copy,
    same_shape=Case(normal(3, 4), normal(3, 4)),
    broadcast=Case(normal(2, 3, 4), normal(3, 1)),
    partial_block=Case(normal(1031), normal(1031)).only(*FLOATS),
    # A cast must round to the nearest number, not cut bits off.
    from_float32=Case(normal(4, 37), Input(normal(4, 37).draw, "float32")).only(*FLOATS),
    from_integers=Case(normal(4, 5), Input(normal(4, 5).draw, "int32")).only(*FLOATS, "int64"),
    over_nan=Case(not_finite(2, 4), normal(2, 4)).only(*FLOATS),
    big_integers=big_integers(normal(4), beyond_float(4)),
    empty=Case(normal(0, 3), normal(3)).only("float32"),
    src_larger=Invalid(normal(3), normal(2, 3)),
)


def counting(kind=Case, **limits):
    return kind(**limits, dtype=WORKING_DTYPE)


arange_cases = cases(
    ops.arange,
    from_zero=counting(end=7),
    partial_block=counting(start=-500, end=2591, step=3),
    downwards=counting(start=5, end=-4, step=-2),
    fractions=counting(start=0.5, end=3.05, step=0.1).only(*FLOATS),
    big_integers=counting(start=2**31 - 9, end=2**31 - 2).only(*INTEGERS),
    empty=counting(start=3, end=3).only("float32"),
    step_zero=counting(Invalid, end=4, step=0),
    wrong_way=counting(Invalid, start=4, end=0),
)

SAMPLES = {
    "rows": Case(size=(16, 1031), dtype=WORKING_DTYPE),
    "short": Case(size=(7,), dtype=WORKING_DTYPE),
    "aligned": Case(size=(4, 64, 64), dtype=WORKING_DTYPE),
    "zero_dim": Case(size=(), dtype=WORKING_DTYPE),
    "empty": Case(size=(0, 3), dtype=WORKING_DTYPE),
    "negative_size": Invalid(size=(-1,), dtype=WORKING_DTYPE),
}
rand_cases = cases(ops.rand, **SAMPLES)
randn_cases = cases(ops.randn, **SAMPLES)
