"""One VJP for the ops that only move elements: the cotangent of each goes back to where it came from."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.model.dtypes import ALL_DTYPES, Array
from harness.model.op import Op, op
from harness.model.tree import flatten_outputs, map_leaves
from harness.reference._indexing import summed_at


def moves(*moved: str, fill: str = "", dtypes: Sequence[str] = ALL_DTYPES) -> Callable[[Any], Op]:
    """`@op` with its VJP, for outputs that hold only elements of the arguments `moved`, and zeros.

    `fill` names the argument, if any, that takes the place of the zeros.
    """

    def make(forward: Callable[..., Any]) -> Op:
        made = op(dtypes=dtypes, exact=True)(forward)

        @made.vjp
        def _(g: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = made.signature.bind(*args, **kwargs).arguments | ({fill: 0} if fill else {})
            tensors = {name: arguments[name] for name in moved}
            return _moved_back(g, lambda others: forward(**arguments | others), tensors)

        return made

    return make


def _moved_back(g: Any, move: Callable[[Any], Any], tensors: Any) -> Any:
    """Number the elements from 1. Moving those numbers shows where each output came from."""
    count = 0

    def numbered(tensor: Array, _: str) -> Array:
        nonlocal count
        count += tensor.size
        return np.arange(count - tensor.size + 1.0, count + 1).reshape(tensor.shape)

    numbers = map_leaves(numbered, tensors)
    pairs = zip(flatten_outputs(move(numbers)), flatten_outputs(g))
    # The outputs that stay integers are lengths and offsets.
    parts = [(sources[sources > 0], part[sources > 0]) for sources, part in pairs if sources.dtype == float]
    if not parts:
        return {}
    sources, cotangents = map(np.concatenate, zip(*parts))
    totals = summed_at((count,), sources.astype(int) - 1, cotangents)
    return map_leaves(lambda tensor, _: totals[tensor.astype(int) - 1], numbers)
