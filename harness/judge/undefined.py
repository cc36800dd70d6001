"""Where the mathematics has no value, so that nothing is demanded of a kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.judge.elements import remaining
from harness.judge.reference_run import ReferenceRun
from harness.model import allowances
from harness.model.dtypes import Array

_WIDEST = np.finfo(np.float64).max


@dataclass
class Undefined:
    reference: ReferenceRun
    # Whether the values or the sizes are a variant's.
    made_up: bool

    def mask(self, index: int) -> Array | None:
        """Where the mathematics has no value in the tensor's dtype, or None if it has one everywhere."""
        dtype = self.reference.dtypes[index]
        if not (dtype.inexact and allowances.UNDEFINED):
            return None
        if index < self.reference.output_count:
            return self._undefined_outputs[index]
        # At made-up values, a slope may overflow just before a cotangent below 1 would have brought it back.
        beyond = _beyond(self.reference.values[index], dtype.largest / 4 if self.made_up else _WIDEST)
        poisoned = remaining(np.isnan(self._poisoned[index])) if self._poisoned else None
        return poisoned if beyond is None else beyond if poisoned is None else beyond | poisoned

    def behind_overflow(self, index: int) -> Array | None:
        """Where a gradient has a value in its dtype, and is undefined only because an output is too large."""
        reference = self.reference
        if index < reference.output_count or self._poisoned is None:
            return None
        representable = np.abs(reference.values[index]) <= reference.dtypes[index].largest / 4
        return representable & ~np.isnan(self._behind_poles[index]) if self._behind_poles else representable

    @cached_property
    def _undefined_outputs(self) -> list[Array | None]:
        """NaN, a pole or an overflow. A masked -inf has a value, and so has what saturates."""
        reference, masks = self.reference, []
        for value, dtype in zip(reference.values, reference.dtypes[: reference.output_count]):
            beyond = _beyond(value, _WIDEST if dtype.quantised else dtype.largest) if dtype.inexact else None
            if beyond is not None and any(
                x.dtype.kind in "fc" and np.isinf(x).any() for x in reference.arrays
            ):
                beyond = remaining(beyond & ~np.isinf(value))
            masks.append(beyond)
        return masks

    @cached_property
    def _poisoned(self) -> list[Array] | None:
        """The tensors with NaN in each gradient that depends on an undefined output."""
        return self._depending_on(self._undefined_outputs)

    @cached_property
    def _behind_poles(self) -> list[Array] | None:
        pairs = zip(self._undefined_outputs, self.reference.values)
        return self._depending_on([at if at is None else remaining(at & ~np.isfinite(y)) for at, y in pairs])

    def _depending_on(self, masks: Sequence[Array | None]) -> list[Array] | None:
        if all(mask is None for mask in masks):
            return None
        pairs = zip(self.reference.cotangents or (), masks)
        marked = [g if g is None or mask is None else np.where(mask, np.nan, g) for g, mask in pairs]
        return self.reference.at(self.reference.arrays, marked)


def _beyond(value: Array, largest: float) -> Array | None:
    if not value.size or (value.dtype.kind == "f" and -largest <= value.min() and value.max() <= largest):
        return None
    return remaining(~(np.abs(value) <= largest))
