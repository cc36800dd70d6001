"""Changing one thing about a sample, and keeping its layouts and dtypes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.judge.task import Task
from harness.model.call import Call
from harness.model.dtypes import Array, counterpart, dtype_named, dtype_of, round_to, widen
from harness.model.finding import Sample
from harness.model.layouts import is_plain, layout_of, relayout
from harness.variants.arguments import unpinned
from harness.variants.contract import example_contract
from harness.variants.validity import skip_reason


def like(values: Array, original: Array) -> Array:
    """`values` in the dtype of `original`, and in its layout if their shape allows."""
    dense = round_to(values, dtype_of(original))
    laid_out = None if is_plain(original) else relayout(dense, layout_of(original))
    return dense if laid_out is None else laid_out


def free_positions(call: Call) -> list[int]:
    """The floating inputs whose values may be changed."""
    return [at for at, array in unpinned(call).items() if dtype_of(array).inexact and array.size]


def other_values(task: Task, call: Call, positions: Sequence[int]) -> Call:
    """Valid other values at these positions, as far as there are any."""
    contract, other = example_contract(task).kept_by(call), call
    changes: list[Callable[[Array], Array]] = [lambda x: 0.75 * np.flip(x), lambda x: 0.75 * x, np.flip]
    # Together where they can, since each edit looks at the whole contract again.
    free = [at for at in positions if not contract.is_related(at)]
    for change in changes:
        other = (
            contract.edited(other, [at for at in free if other.arrays[at] is call.arrays[at]], change)
            or other
        )
    for at in filter(contract.is_related, positions):
        other = next(filter(None, (contract.edited(other, [at], change) for change in changes)), other)
    return call if skip_reason(task, other) else other


def with_values(sample: Sample, positions: Sequence[int], change: Callable[[Array], Array]) -> Sample:
    """The sample with `change` applied, in 64 bits, to those of `tensors_of` at `positions`."""
    return with_tensors(sample, lambda at, x: like(change(widen(x)), x) if at in positions else None)


def with_cotangents(sample: Sample, change: Callable[[Array], Array], only: int | None = None) -> Sample:
    """The sample with `change` applied, in 64 bits, to every cotangent or to that of one output."""
    outputs = range(len(sample.cotangents or ())) if only is None else [only]
    return with_values(sample, [len(sample.call.arrays) + output for output in outputs], change)


def tensors_of(sample: Sample) -> list[Array | None]:
    """The inputs, then the cotangents."""
    return [*sample.call.arrays, *(sample.cotangents or ())]


def with_tensors(sample: Sample, change: Callable[[int, Array], Array | None]) -> Sample:
    """The sample with `change(position, tensor)` for each of `tensors_of`, where that is not None."""
    old, inputs = tensors_of(sample), len(sample.call.arrays)
    new: list[Any] = [x if x is None or (y := change(at, x)) is None else y for at, x in enumerate(old)]
    call = sample.call.with_arrays(new[:inputs])
    return replace(sample, call=call, cotangents=sample.cotangents and new[inputs:])


def in_layout(sample: Sample, layout: str) -> Sample:
    return with_tensors(sample, lambda _, tensor: relayout(tensor, layout))


def in_dtype(sample: Sample, name: str) -> Sample:
    def recast(_: int, tensor: Array) -> Array | None:
        if not dtype_of(tensor).inexact:
            return None
        dense = round_to(widen(tensor), counterpart(dtype_named(name), complex=dtype_of(tensor).complex))
        return relayout(dense, layout_of(tensor)) if dense.size else dense

    return with_tensors(sample, recast)
