"""Changing one thing about a probe, and keeping its layouts and dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from harness.failures.trials import Trials
from harness.model.call import Call
from harness.model.dtypes import Array, counterpart, dtype_named, dtype_of, round_to, widen
from harness.model.finding import Probe
from harness.model.layouts import is_plain, layout_of, relayout


def like(values: Array, original: Array) -> Array:
    """`values` in the dtype of `original`, and in its layout if their shape allows."""
    dense = round_to(values, dtype_of(original))
    laid_out = None if is_plain(original) else relayout(dense, layout_of(original))
    return dense if laid_out is None else laid_out


def free_positions(call: Call) -> list[int]:
    """The floating inputs whose values may be changed."""
    return [
        position
        for position, array in enumerate(call.arrays)
        if dtype_of(array).inexact and array.size and position not in call.pinned
    ]


def with_values(probe: Probe, positions: Sequence[int], change: Callable[[Array], Array]) -> Probe:
    """The probe with `change` applied, in 64 bits, to the inputs at `positions`."""
    arrays = [
        like(change(widen(array)), array) if position in positions else array
        for position, array in enumerate(probe.call.arrays)
    ]
    return replace(probe, call=probe.call.with_arrays(arrays))


def with_cotangents(probe: Probe, change: Callable[[Array], Array], only: int | None = None) -> Probe:
    """The probe with `change` applied, in 64 bits, to every cotangent or to that of one output."""
    cotangents = [
        like(change(widen(each)), each) if each is not None and only in (None, position) else each
        for position, each in enumerate(probe.cotangents or ())
    ]
    return replace(probe, cotangents=cotangents)


def tensors_of(probe: Probe) -> list[Array | None]:
    """The inputs, then the cotangents."""
    return [*probe.call.arrays, *(probe.cotangents or ())]


def with_tensors(probe: Probe, change: Callable[[int, Array], Array | None]) -> Probe:
    """The probe with `change(position, tensor)` for each of `tensors_of`, where that is not None."""

    def changed(position: int, tensor: Array) -> Array:
        new = change(position, tensor)
        return tensor if new is None else new

    arrays = [changed(position, array) for position, array in enumerate(probe.call.arrays)]
    cotangents = probe.cotangents and [
        None if each is None else changed(position, each)
        for position, each in enumerate(probe.cotangents, len(arrays))
    ]
    return replace(probe, call=probe.call.with_arrays(arrays), cotangents=cotangents)


def in_layout(probe: Probe, layout: str) -> Probe:
    return with_tensors(probe, lambda _, tensor: relayout(tensor, layout))


def in_dtype(probe: Probe, name: str) -> Probe:
    def recast(_: int, tensor: Array) -> Array | None:
        if not dtype_of(tensor).inexact:
            return None
        dense = round_to(widen(tensor), counterpart(dtype_named(name), complex=dtype_of(tensor).complex))
        return relayout(dense, layout_of(tensor)) if dense.size else dense

    return with_tensors(probe, recast)


def reshaped(trials: Trials, probe: Probe, call: Call) -> Probe:
    """The probe's question on a call of other shapes, which needs other cotangents."""
    call = call.with_arrays(
        [
            new if new is old or is_plain(old) else like(new, old)
            for new, old in zip(call.arrays, probe.call.arrays)
        ]
    )
    fresh = replace(probe, call=call, cotangents=None)
    if all(each is None or is_plain(each) for each in probe.cotangents or ()):
        return fresh
    try:
        with trials.forward(call) as run:
            shapes = [np.shape(output) for output in run.outputs]
    except Exception:
        return fresh
    rng = np.random.default_rng(0)
    cotangents = [
        None if old is None else like(rng.standard_normal(shape), old)
        for old, shape in zip(probe.cotangents or (), shapes)
    ]
    return replace(fresh, cotangents=cotangents)
