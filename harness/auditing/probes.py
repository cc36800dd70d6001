"""Values of ours for a call whose own could show no fault, such as the zeros below a head of zeros."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import numpy as np

from harness.auditing.blocks import OpCall
from harness.auditing.draws import RULES
from harness.auditing.schemas import Given, flat
from harness.judge.observing import draw_cotangents
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to, widen
from harness.model.layouts import copy_with_layout
from harness.model.tree import map_leaves
from harness.variants.traits import is_constant

FILLED = "the step gave it zeros, so it was run again with other values in their place"
TRAINED = "a parameter had its initial values, so it was run again with others, such as training gives"
OUR_COTANGENT = "the cotangent is the audit's own, and not the step's"


def is_zero(value: Any) -> bool:
    return _is_inexact(value) and not _has_values(value)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtype_of(value).inexact


def _has_values(array: Array) -> bool:
    # Most tensors show one at once.
    return bool(array.flat[:64].any() or array.any())


def values_like(array: Array, seed: int, signed: bool) -> Array:
    """Below 1 in size, where nearly every op is defined. They keep the array's layout if they can."""
    (drawn,) = draw_cotangents([array], None, seed, signed)
    assert drawn is not None
    values = round_to(widen(drawn) * 0.4, dtype_of(array))
    if 0 in array.strides:
        return values
    result = copy_with_layout(array)
    result[...] = values
    return result


def filled_call(call: Call, positions: Iterable[int]) -> Call | None:
    """Custom code's call with values for the zeros at these positions, or None if there are none."""
    zeros = [at for at in positions if is_zero(call.arrays[at])]
    for at in zeros:
        call = call.with_array(at, values_like(call.arrays[at], at + 1, signed=False))
    return call if zeros else None


def trained_call(call: Call, parameters: Iterable[int]) -> Call | None:
    """The call with other values for the parameters that are constant or an identity, if there are any."""
    fresh = [at for at in parameters if _is_fresh(call.arrays[at])]
    for at in fresh:
        array = copy_with_layout(call.arrays[at])
        step = widen(values_like(array, at + 1, signed=True)) * (np.abs(widen(array)).max() / 2)
        array[...] = round_to(np.asarray(widen(array) + step), dtype_of(array))
        call = call.with_array(at, array)
    return call if fresh else None


def _is_fresh(array: Array) -> bool:
    if 0 in array.strides or not _has_values(array):
        return False
    square = array.ndim == 2 and 1 < len(array) == array.shape[1] and not array[0, 1]
    return is_constant(array) or (square and np.array_equal(widen(array), np.eye(len(array))))


def _read(call: OpCall) -> dict[str, list[Array]]:
    given = {name: flat(value) for name, value in call.given.items() if name not in call.schema.unread}
    return {name: [x for x in values if isinstance(x, np.ndarray)] for name, values in given.items()}


def _cotangents(read: dict[str, list[Array]]) -> list[str]:
    return [
        name for name, arrays in read.items() if arrays and name.startswith("grad") and name != "grad_scale"
    ]


def is_empty(call: OpCall) -> bool:
    return any(not x.size for arrays in _read(call).values() for x in arrays)


def is_blank(call: OpCall) -> bool:
    """Whether a wrong factor would not show in it: it computes on tensors, and gives zeros or nothing."""
    read, outputs = _read(call), call.outputs
    if call.schema.base in RULES or not any(read.values()):
        return False
    if (cotangents := _cotangents(read)) and all(is_zero(x) for name in cotangents for x in read[name]):
        return True
    return all(is_zero(x) or (not x.size and is_empty(call)) for x in outputs)


def filled(call: OpCall) -> Given | None:
    """Its arguments with values for the zeros, or None if it was given none.

    A backward op gets only a new cotangent, since its other tensors must fit each other.
    """
    cotangents = _cotangents(read := _read(call))
    names = [name for name in cotangents or read if any(map(is_zero, read[name]))]
    if "weight_buf" in read:
        # cuDNN's RNN is given its weights twice, and they must stay equal.
        names = [name for name in names if not name.startswith("weight")]
    return _redrawn(call.given, names, is_zero, signed=bool(cotangents))


def with_our_cotangent(call: OpCall) -> Given | None:
    """A backward op's arguments with another cotangent, or None for any other op."""
    names = _cotangents(_read(call)) if "backward" in call.schema.base else []
    return _redrawn(call.given, names, _is_inexact, signed=True)


def _redrawn(given: Given, names: list[str], chosen: Callable[[Any], bool], signed: bool) -> Given | None:
    seeds = count()

    def redraw(leaf: Any, _: str) -> Any:
        return values_like(leaf, next(seeds), signed) if chosen(leaf) else leaf

    return given | {name: map_leaves(redraw, given[name]) for name in names} if names else None
