"""A quick pass over a block of a large call, which spares the engine the blocks that are plainly right.

The NumPy reference runs in float32, where it is one more sound kernel. A block is cleared if each element
is within half of a bound that is never wider than the engine's. Screening fails nothing.
"""

import math
from typing import Any

import numpy as np

from harness.auditing import references
from harness.auditing.blocks import PRODUCTS, Block
from harness.auditing.schemas import Given, Schema
from harness.judge.bounds import Bound, floor_of
from harness.model.dtypes import Array, dtype_of
from harness.model.tree import map_leaves
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, error_of

_SHARE = 0.5


def cleared(schema: Schema, block: Block) -> float | None:
    """The worst difference as a share of the bound, or None if the engine must judge the block."""
    if len(block.outputs) != 1 or (dtype := dtype_of(block.outputs[0])).quantised or dtype.complex:
        return None
    given = map_leaves(_at_least_float32, block.given)
    try:
        with np.errstate(all="ignore"):
            answer = references.plain_answer(schema, given) if dtype.inexact else None
            margin = math.inf if answer is None else _margin(schema, given, block.outputs[0], *answer)
    except Exception:
        # The engine says what is amiss.
        return None
    return margin if margin <= _SHARE else None


def _margin(schema: Schema, given: Given, output: Array, expected: Array, exact: bool) -> float:
    if expected.shape != output.shape:
        return math.inf
    if exact:
        return 0.0 if np.array_equal(expected.astype(output.dtype, copy=False), output) else math.inf
    dtype, expected = dtype_of(output), expected.reshape(-1)
    relative, spread = error_of(dtype.roundoff), _least_spread(schema, given, output)
    floor = floor_of(expected, relative, spread, natural_error=0.0)
    if not math.isfinite(floor + np.sum(spread)):
        return math.inf
    errors = np.abs(_at_least_float32(output).reshape(-1) - expected)
    errors /= Bound(relative, spread, floor, underflow=dtype.underflow).at(np.abs(expected))
    return float(errors.max())


def _least_spread(schema: Schema, given: Given, output: Array) -> Any:
    """Only a product needs one: each of its terms has an error of its own, however they cancel."""
    if schema.base not in PRODUCTS or given.get("alpha", 1) != 1:
        return 0.0
    left, right = (given[name] for name in PRODUCTS[schema.base])
    noise = Noise(0, 1.0, Precision(dtype_of(output).roundoff))
    # The engine's errors are uniform up to this size, so their deviation is above half of it.
    error = max(noise.accumulator, noise.summing(left.shape[-1])) / 2
    return error * np.sqrt(np.square(left) @ np.square(right)).reshape(-1)


def _at_least_float32(leaf: Any, _: str = "") -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf
    view = leaf.astype(np.float32) if dtype_of(leaf).inexact and leaf.itemsize < 4 else leaf.view()
    # On the CPU it is the step's own memory.
    view.setflags(write=False)
    return view
