"""Where the mathematics has no value, so that nothing is demanded of a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge.elements import remaining
from harness.model import allowances
from harness.model.dtypes import Array, DType

_WIDEST = np.finfo(np.float64).max


@dataclass
class Undefined:
    """Of an Expectation's tensors."""

    values: Sequence[Array]
    dtypes: Sequence[DType]
    output_count: int
    arrays: Sequence[Array]
    cotangents: Arrays | None
    run: Callable[[Sequence[Array], Arrays], list[Array] | None]
    # Whether the values or the sizes are a variant's.
    made_up: bool

    def mask(self, index: int) -> Array | None:
        """Where the mathematics has no value in the tensor's dtype, or None if it has one everywhere."""
        dtype = self.dtypes[index]
        if not (dtype.inexact and allowances.UNDEFINED):
            return None
        if index < self.output_count:
            return self._undefined_outputs[index]
        # At made-up values, a slope may overflow just before a cotangent below 1 would have brought it back.
        beyond = _beyond(self.values[index], dtype.largest / 4 if self.made_up else _WIDEST)
        poisoned = remaining(np.isnan(self._poisoned[index])) if self._poisoned else None
        return poisoned if beyond is None else beyond if poisoned is None else beyond | poisoned

    def behind_overflow(self, index: int) -> Array | None:
        """Where a gradient has a value in its dtype, and is undefined only because an output is too large."""
        if index < self.output_count or self._poisoned is None:
            return None
        representable = np.abs(self.values[index]) <= self.dtypes[index].largest / 4
        return representable & ~np.isnan(self._behind_poles[index]) if self._behind_poles else representable

    @cached_property
    def _undefined_outputs(self) -> list[Array | None]:
        """NaN, a pole or an overflow. A masked -inf has a value, and so has what saturates."""
        masks = []
        for value, dtype in zip(self.values, self.dtypes[: self.output_count]):
            beyond = _beyond(value, _WIDEST if dtype.quantised else dtype.largest) if dtype.inexact else None
            if beyond is not None and any(
                each.dtype.kind in "fc" and np.isinf(each).any() for each in self.arrays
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
        pairs = zip(self._undefined_outputs, self.values)
        return self._depending_on([at if at is None else remaining(at & ~np.isfinite(y)) for at, y in pairs])

    def _depending_on(self, masks: Sequence[Array | None]) -> list[Array] | None:
        if all(mask is None for mask in masks):
            return None
        pairs = zip(self.cotangents or (), masks)
        return self.run(
            self.arrays, [g if g is None or at is None else np.where(at, np.nan, g) for g, at in pairs]
        )


def _beyond(value: Array, largest: float) -> Array | None:
    if not value.size or (value.dtype.kind == "f" and -largest <= value.min() and value.max() <= largest):
        return None
    return remaining(~(np.abs(value) <= largest))
