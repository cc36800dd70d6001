"""What one call should give: the reference's tensors, and a bound that is derived as far as it is needed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge import bounds
from harness.judge.bounds import Precision, magnitudes, mean, typical_size
from harness.judge.noise import Noise, summing
from harness.judge.spread import Spread
from harness.model.call import Call
from harness.model.dtypes import Array, DType, dtype_of, round_to, widen
from harness.oracles.protocol import Evaluation, Oracle

# Made-up extreme values get this much more room than the user's own.
_HEADROOM = 2.0


class Expectation:
    """`values` lists the outputs, then the gradients if there are `cotangents`."""

    def __init__(
        self,
        oracle: Oracle,
        call: Call,
        arrays: Sequence[Array],
        evaluation: Evaluation,
        output_dtypes: Sequence[DType],
        cotangents: Arrays | None,
        precision: Precision,
        extreme: bool,
    ) -> None:
        self.oracle = oracle
        self.call = call
        self.arrays = arrays
        self.precision = precision
        self.extreme = extreme
        self.output_count = len(evaluation.outputs)
        self.values = list(evaluation.outputs)
        self.dtypes = list(output_dtypes)
        self.cotangents = None
        if cotangents is not None:
            self.cotangents = [None if each is None else widen(each) for each in cotangents]
            self.values += evaluation.pullback(self.cotangents)
            self.dtypes += [dtype_of(call.arrays[index]) for index in call.wrt]
        if oracle.exact:
            for index, dtype in enumerate(output_dtypes):
                if dtype.inexact:
                    self.values[index] = widen(round_to(self.values[index], dtype))
        self._bounds: dict[int, Array] = {}
        self._spread: Spread | None = None
        self._input_spread: Spread | None = None

    @property
    def samples(self) -> int:
        return self._spread.count if self._spread else 0

    def refine(self, count: int) -> None:
        """Derive the bounds from at least `count` runs of the reference with rounding errors."""
        if count <= self.samples:
            return
        linear = not self.oracle.own_roundoff
        coarsest = max(self.precision.of(dtype) for dtype in (*self.dtypes, *map(dtype_of, self.call.arrays)))
        if self._spread is None:
            self._spread = Spread(self.values, self._rounded_run, coarsest, linear)
            resized_and_wide = self.precision.headroom > 1 and coarsest <= bounds.FLOAT32_ROUNDOFF
            if not self.oracle.independent and linear and not resized_and_wide:
                outputs = self.values[: self.output_count]
                self._input_spread = Spread(outputs, self._run_on_rounded_inputs, coarsest, linear)
        self._spread.extend_to(count)
        if self._input_spread:
            self._input_spread.extend_to(count)
        self._bounds.clear()

    def spread(self, index: int) -> Array | float:
        """How far the tensor moves when the inputs and every intermediate result are rounded."""
        return self._spread.of(index) if self._spread else 0.0

    def _allowed_spread(self, index: int) -> Array | float:
        spread = self.spread(index)
        if self._input_spread and index < self.output_count:
            # A function that stands in for its own reference must not be excused by its own cancellation.
            value, precision = self.values[index], self.precision
            terms = max(array.size for array in self.arrays) / max(value.size, 1)
            rounding = max(precision.roundoff, summing(terms, precision)) * (magnitudes(value) + 1)
            steps = 4 if precision.roundoff > bounds.FLOAT32_ROUNDOFF else 1
            # Headroom on top of these roundings would hide a long sum that is kept in half precision.
            roundings = 8 * rounding / precision.headroom
            return np.minimum(spread, steps * self._input_spread.of(index) + roundings)
        return spread

    def bound(self, index: int) -> Array:
        if index not in self._bounds:
            self._bounds[index] = np.asarray(self._derive_bound(index))
        return self._bounds[index]

    def is_exact(self, index: int) -> bool:
        moved = self.oracle.exact and index < self.output_count
        knowingly_rough = self.precision.declared or self.precision.slack > 1
        return not self.dtypes[index].inexact or (moved and not knowingly_rough)

    def _derive_bound(self, index: int) -> Array:
        value, dtype, precision = self.values[index], self.dtypes[index], self.precision
        if self.is_exact(index):
            return np.zeros(value.shape)
        sizes, spread = magnitudes(value), self._allowed_spread(index)
        if not self.extreme:
            return bounds.bound(sizes, spread, dtype, precision, self.natural_size(index))
        # Where a function saturates, a sound kernel keeps the absolute error that it has at ordinary inputs.
        least_floor = precision.of(dtype) * self._ordinary_sizes[index] if self.samples > 1 else 0.0
        return _HEADROOM * bounds.bound(sizes, spread, dtype, precision, None, least_floor)

    def natural_size(self, index: int) -> float:
        return self._input_size if index < self.output_count else self._cotangent_size

    @cached_property
    def _input_size(self) -> float:
        return typical_size(self.arrays)

    @cached_property
    def _cotangent_size(self) -> float:
        return max((mean(np.abs(each)) for each in self.cotangents or () if each is not None), default=1.0)

    @cached_property
    def _ordinary_sizes(self) -> list[float]:
        """Each tensor's mean size once the large inputs are scaled back to about 1."""
        sizes = [typical_size([array]) for array in self.arrays]
        tamed = [array / size if size > 4 else array for array, size in zip(self.arrays, sizes)]
        values = self.run(tamed, self.cotangents) if max(sizes, default=0) > 4 else None
        return [mean(magnitudes(value)) for value in values] if values else [0.0] * len(self.values)

    def run(
        self, arrays: Sequence[Array], cotangents: Arrays | None, noise: Noise | None = None
    ) -> list[Array] | None:
        """The reference's tensors at another point, or None if it refuses that point or changes shape."""
        try:
            evaluation = self.oracle.evaluate(self.call, arrays, noise)
            values = list(evaluation.outputs)
            if cotangents is not None:
                values += evaluation.pullback(cotangents)
        except Exception:
            return None
        shapes = [
            value.shape for value in self.values[: None if cotangents is not None else self.output_count]
        ]
        return values if [value.shape for value in values] == shapes else None

    def rounded_inputs(self, noise: Noise) -> list[Array]:
        dtypes = map(dtype_of, self.call.arrays)
        return [self._rounded(noise, array, dtype) for array, dtype in zip(self.arrays, dtypes)]

    def _rounded(self, noise: Noise, array: Array, dtype: DType) -> Array:
        return noise.rounded(array, self.precision.of(dtype)) if dtype.inexact else array

    def _rounded_run(self, seed: int, scale: float) -> list[Array] | None:
        noise = Noise(seed, scale, self.precision)
        arrays = self.rounded_inputs(noise)
        cotangents = self.cotangents and [
            None if each is None else self._rounded(noise, each, dtype)
            for each, dtype in zip(self.cotangents, self.dtypes)
        ]
        # Noise can carry an input or an intermediate result out of the domain, as in a probability above 1.
        return (
            self.run(arrays, cotangents, noise)
            or self.run(self.arrays, cotangents, noise)
            or self.run(arrays, cotangents)
        )

    def _run_on_rounded_inputs(self, seed: int, scale: float) -> list[Array] | None:
        return self.run(self.rounded_inputs(Noise(seed, scale, self.precision)), None)

    @cached_property
    def _has_infinite_input(self) -> bool:
        return any(array.dtype.kind in "fc" and np.isinf(array).any() for array in self.arrays)

    def undefined_outputs(self, index: int) -> Array:
        """Where an output has no value in its dtype: NaN, a pole or an overflow. A masked -inf has one."""
        value = self.values[index]
        beyond = ~(np.abs(value) <= self.dtypes[index].largest)
        return np.asarray(beyond & ~np.isinf(value) if self._has_infinite_input else beyond)

    def undefined_gradients(self, index: int) -> Array:
        """Where a gradient is not finite, or depends on an output that is undefined."""
        # At made-up values, a slope may overflow just before a cotangent below 1 would have brought it back.
        largest = self.dtypes[index].largest / 4 if self.extreme else np.finfo(np.float64).max
        return ~(np.abs(self.values[index]) <= largest) | self._poisoned[index]

    @cached_property
    def _poisoned(self) -> Sequence[Array | bool]:
        assert self.cotangents is not None
        undefined = [self.undefined_outputs(index) for index in range(self.output_count)]
        values = None
        if any(each.any() for each in undefined):
            poison = [
                g if g is None else np.where(at, np.nan, g) for g, at in zip(self.cotangents, undefined)
            ]
            values = self.run(self.arrays, poison)
        return [np.isnan(value) for value in values] if values else [False] * len(self.values)
