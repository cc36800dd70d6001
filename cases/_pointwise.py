"""Generators for the cases of elementwise ops."""

import numpy as np

from harness import Case, Input, Invalid, normal, uniform, values
from harness.model.dtypes import COMPLEX, FLOATS, INTEGERS

from ._catalogue import cases

INEXACT = FLOATS + COMPLEX


def inside_one(*shape):
    return uniform(*shape, low=-0.9, high=0.9)


def sweep(low, high, count=48):
    """One value in each of `count` equal parts of a range, shuffled: every seed reaches every branch."""
    return Input(lambda rng, _: low + (high - low) * (rng.permutation(count) + rng.random(count)) / count)


def powers(low, high, count=24):
    """The dtype's largest number raised to a sweep of powers: 0.5 is where a square overflows."""
    exponents = sweep(low, high, count)
    return Input(lambda rng, dtype: dtype.largest ** exponents.draw(rng, dtype))


def signed(base):
    """`base` with every other value negated."""
    return base.map(lambda array: array * (-1) ** np.arange(array.size).reshape(array.shape))


def among(*points):
    """These exact points before and after ordinary values: in the body and the tail of a vector loop."""
    return normal(16).map(lambda ordinary: np.concatenate([points, points, ordinary, points]))


def floats(*args, **kwargs):
    """A case about particular real values, which a list gives as they are."""
    return Case(*(values(arg) if isinstance(arg, list) else arg for arg in args), **kwargs).only(*FLOATS)


TINY = floats(signed(powers(-0.5, -0.2)))


def unary_cases(op, draw=normal, required=None, **particular):
    """The shapes that every function of one tensor needs, around the values that `op` does."""
    required = required or {}
    if set(COMPLEX) <= set(op.dtypes) and draw is not normal:
        particular["every_quadrant"] = Case(normal(4, 9), **required).only(*COMPLEX)
    return cases(
        op,
        ordinary=Case(draw(2, 5, 7), **required),
        partial_block=Case(draw(1031), **required).only(*INEXACT, *INTEGERS),
        **particular,
        zero_dim=Case(draw(), **required).only(*INEXACT),
        empty=Case(draw(0, 3), **required).only("float32", "bfloat16", "complex64"),
    )


def broadcast_cases(op, *draws, **particular):
    """The ways in which operands broadcast, around the values that `op` needs."""

    def shaped(first, second, third, kind=Case):
        return kind(*(draw(*shape) for draw, shape in zip(draws, (first, second, third))))

    return cases(
        op,
        both_broadcast=shaped((3, 1, 5), (4, 1), (4, 5)),
        partial_block=shaped((1031,), (1031,), (1031,)),
        **particular,
        same_shape=shaped((2, 4, 4), (2, 4, 4), (2, 4, 4)).only(*INEXACT),
        first_broadcast=shaped((5,), (2, 3, 5), (2, 1, 1)).only(*INEXACT),
        # Half precision loses this sum unless it is accumulated in float32.
        long_broadcast=shaped((521, 2), (1, 2), (2,)).only(*FLOATS),
        zero_dim_operand=shaped((3, 4), (), ()).only(*INEXACT),
        zero_dim=shaped((), (), ()).only(*FLOATS),
        empty=shaped((0, 3), (1, 3), (3,)).only("float32", "bfloat16"),
        shape_mismatch=shaped((3, 4), (3,), (4,), Invalid),
    )
