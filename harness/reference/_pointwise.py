"""What the elementwise families share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import BOOL, COMPLEX, FLOATS, INTEGERS, Array
from harness.model.op import Op, op

ORDERED = FLOATS + INTEGERS
REALS = ORDERED + BOOL
NUMBERS = FLOATS + COMPLEX + INTEGERS


def is_whole(x: Any) -> bool:
    """Whether `x` is an integer or boolean tensor or number."""
    return np.result_type(x).kind in "biu"


def floating(x: Any) -> Any:
    """`x` as the input of a function with floating values. NumPy alone would take booleans to float16."""
    return np.asanyarray(x, np.float64) if is_whole(x) else x


def pointwise(
    name: str,
    function: Callable[[Array], Array],
    derivative: Callable[[Array, Array], Any],
    dtypes: Sequence[str] = FLOATS,
    *,
    exact: bool = False,
    keeps_integers: bool = False,
) -> Op:
    """The op `y = function(x)`, whose real or holomorphic derivative is `derivative(y, x)`."""

    def forward(x: Array) -> Array:
        return function(x if exact or keeps_integers else floating(x))

    # An op belongs to the family whose module holds its mathematics.
    forward.__module__ = derivative.__module__
    made = op(name=name, dtypes=dtypes, exact=exact)(forward)
    made.vjp(lambda g, y, x: g * np.conj(derivative(y, x)))
    return made
