"""Inputs in words."""

import numpy as np

from harness.model.dtypes import Array, dtype_of
from harness.model.finding import Sample
from harness.model.layouts import layout_of
from harness.model.tree import slots_in

_NAMED_INPUTS = 5
_SHOWN_VALUES = 12


def still_fails(shrunk: Sample, original: Sample) -> str:
    """The shrunk example's shapes and changed arguments, and its values if they are few."""
    call = shrunk.call
    changed = [
        f"{key}={value!r}"
        for key, value in call.kwargs.items()
        if not slots_in(value) and repr(value) != repr(original.call.kwargs.get(key))
    ]
    text = f"still fails with {', '.join([describe_inputs(shrunk), *changed])}"
    inputs = _shown_inputs(shrunk)
    if 0 < sum(array.size for _, array in inputs) <= _SHOWN_VALUES:
        text += f": {', '.join(f'{name} = {literal(array)}' for name, array in inputs)}"
    return text


def describe_inputs(sample: Sample) -> str:
    inputs = _shown_inputs(sample)
    parts = [f"{name} of shape {array.shape}{_layout(array)}" for name, array in inputs[:_NAMED_INPUTS]]
    return ", ".join([*parts, "..."] if len(inputs) > _NAMED_INPUTS else parts)


def literal(array: Array) -> str:
    """Nested lists, with the fewest digits that give each value back in its own dtype."""
    if array.ndim:
        return f"[{', '.join(literal(array[index, ...]) for index in range(len(array)))}]"
    dtype = dtype_of(array)
    if not dtype.inexact:
        return str(array.item())
    if dtype.complex:
        return f"complex({literal(np.asarray(array.real))}, {literal(np.asarray(array.imag))})"
    value = float(array)
    with np.errstate(all="ignore"):
        forms = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        shortest = next((form for form in forms if np.array(form).astype(array.dtype) == array), value)
    # A whole number stays as it is: bfloat16's 1024 would otherwise read 1020.
    return repr(value if value.is_integer() and abs(value) < 1e6 else shortest)


def _shown_inputs(sample: Sample) -> list[tuple[str, Array]]:
    """A module's parameters never change, so they are left out."""
    call = sample.call
    return [pair for at, pair in enumerate(zip(call.names, call.arrays)) if at not in call.pinned]


def _layout(array: Array) -> str:
    return "" if layout_of(array) == "dense" else f" ({layout_of(array)})"
