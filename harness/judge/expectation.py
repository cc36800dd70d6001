"""What one call should give: the reference's tensors, and a bound that is derived as far as it is needed."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from harness.backends.protocol import Arrays
from harness.judge.bounds import Bound, floor_of, magnitudes, mean_size, sampled, typical_size
from harness.judge.spread import NoisyRun, Spread
from harness.judge.undefined import Undefined
from harness.model import allowances
from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, Array, DType, dtype_of, round_to, widen
from harness.model.errors import Refusal
from harness.model.finding import Policy
from harness.model.settings import PRECISIONS, Settings
from harness.oracles.protocol import Evaluation, Oracle
from harness.oracles.rounding.native_dtypes import NativeDtypes
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, coarsest, error_of

# With no reference, an output may be off by this many roundings, and in half precision by this many times
# what rounding its inputs does. Any more is the function's own cancellation.
_OWN_ROUNDINGS, _OWN_HALF_STEPS = 8, 4
_MANY_ELEMENTS = 1 << 18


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
        settings: Settings,
        policy: Policy,
        least_roundoff: float = 0.0,
    ) -> None:
        self.oracle, self.call, self.arrays, self.policy = oracle, call, arrays, policy
        self.slack = settings.slack if allowances.SLACK else 1.0
        self.declared = max(
            least_roundoff, PRECISIONS.get(settings.precision or "", 0.0) * bool(allowances.DECLARED)
        )
        self.output_count = len(evaluation.outputs)
        self.values, self.dtypes = list(evaluation.outputs), list(output_dtypes)
        self.cotangents = cotangents and [None if each is None else widen(each) for each in cotangents]
        if self.cotangents is not None:
            self.values += evaluation.pullback(self.cotangents)
            self.dtypes += [dtype_of(call.arrays[index]) for index in call.wrt]
        for index, dtype in enumerate(output_dtypes):
            if dtype.inexact and self.is_exact(index):
                self.values[index] = widen(round_to(self.values[index], dtype))
        self._inputs = [dtype_of(array) for array in call.arrays]
        self._pulled = [dtype for dtype, each in zip(output_dtypes, cotangents or ()) if each is not None]
        # The precision of the coarsest tensor.
        self.precision = Precision(
            max(map(self.roundoff, range(len(self.values))), default=FLOAT32_ROUNDOFF), self.declared
        )
        # By the roundoff of the tensors that they are for.
        self._spreads: dict[float, Spread] = {}
        self._used: dict[float, set[str]] = {}
        self._input_spread: Spread | None = None

    def roundoff(self, index: int) -> float:
        """What the tensor is judged in. A gradient is no finer than the cotangents that it comes from."""
        dtype = self.dtypes[index]
        own = (
            dtype.roundoff
            if dtype.inexact and not dtype.quantised
            else coarsest(self._inputs) or FLOAT32_ROUNDOFF
        )
        return max(
            own, coarsest(self._pulled) * (index >= self.output_count), self.declared, FLOAT64_ROUNDOFF
        )

    @property
    def is_large(self) -> bool:
        """Whether a noisy run is so dear that none is spent on an example that passes without."""
        return any(value.size >= _MANY_ELEMENTS for value in self.values)

    def is_exact(self, index: int) -> bool:
        dtype = self.dtypes[index]
        moved = self.oracle.exact and index < self.output_count and not dtype.quantised
        knowingly_rough = self.declared or self.slack > 1 or self.oracle.allowed_roundoff
        return not dtype.inexact or (moved and not knowingly_rough)

    def refine(self, count: int, indices: Sequence[int] | None = None) -> None:
        """Derive these tensors' bounds from at least `count` runs of the reference with rounding errors."""
        if not count:
            return
        everything, linear = range(len(self.values)), not self.oracle.own_roundoff
        floating = [index for index in everything if self.dtypes[index].inexact]
        for roundoff in {self.roundoff(at) for at in floating if indices is None or at in indices}:
            if roundoff not in self._spreads:
                values = {at: self.values[at] for at in floating if self.roundoff(at) == roundoff}
                sampler = partial(self._rounded_run, roundoff, max(values) >= self.output_count)
                self._spreads[roundoff] = Spread(values, sampler, self.largest_error(roundoff), linear)
            self._spreads[roundoff].extend_to(count)
        resized_and_wide = self.policy.resized and self.precision.roundoff <= FLOAT32_ROUNDOFF
        if not self.oracle.independent and linear and not resized_and_wide:
            outputs = {at: self.values[at] for at in floating if at < self.output_count}
            error = self.largest_error(self.precision.roundoff)
            self._input_spread = self._input_spread or Spread(
                outputs, partial(self._input_run, error), error, True
            )
            self._input_spread.extend_to(count)

    def spread(self, index: int) -> Any:
        """How far the flat tensor moves when the inputs and every intermediate result are rounded."""
        spread = self._spreads.get(self.roundoff(index))
        return spread.means.get(index, 0.0) if spread else 0.0

    def is_smooth(self, index: int) -> bool:
        """Whether the noisy runs have shown that no kink leads to the tensor."""
        spread = self._spreads.get(self.roundoff(index))
        return bool(spread and spread.smooth)

    def _allowed_spread(self, index: int) -> Any:
        """A function that is its own reference must not be excused by its own cancellation."""
        spread = self.spread(index)
        if not (self._input_spread and index < self.output_count and np.ndim(spread)):
            return spread
        value, error = self.values[index].reshape(-1), self.largest_error(self.precision.roundoff)
        terms = max(array.size for array in self.arrays) / max(value.size, 1)
        summing = Noise(0, 1.0, self.precision).summing(terms)
        # Room for other sizes on top of these roundings would hide a long sum that is kept in half precision.
        roundings = _OWN_ROUNDINGS * max(error, summing) / allowances.OTHER_SIZES.factor**self.policy.resized
        steps = _OWN_HALF_STEPS if error > error_of(FLOAT32_ROUNDOFF) else 1
        conditioning = steps * self._input_spread.means.get(index, 0.0)
        return np.minimum(spread, conditioning + roundings * (magnitudes(value) + 1))

    def terms(self, index: int) -> Bound:
        if self.is_exact(index):
            return Bound()
        value, dtype, roundoff = self.values[index], self.dtypes[index], self.roundoff(index)
        relative = error_of(roundoff if dtype.quantised else max(dtype.roundoff, self.declared))
        spread, hard = self._allowed_spread(index), self.policy.extreme and allowances.HARD_VALUES
        natural = error_of(roundoff)
        if allowances.NARROW_REFERENCE.name in self._used.get(roundoff, ()):
            natural = self.largest_error(roundoff)
        floor = floor_of(value, relative, spread, None if hard else natural * self.natural_size(index))
        floor, floor_by = floor * bool(allowances.FLOOR), allowances.FLOOR
        if hard and np.ndim(spread) and self._spreads[roundoff].count > 1:
            ordinary = relative * self._ordinary_sizes[index]
            floor, floor_by = (ordinary, allowances.HARD_VALUES) if ordinary > floor else (floor, floor_by)
        underflow = dtype.underflow * bool(allowances.UNDERFLOW)
        return Bound(relative, spread, floor, self.slack * self.headroom, underflow, floor_by)

    @property
    def headroom(self) -> float:
        return (
            allowances.HARD_VALUES.factor**self.policy.extreme
            * allowances.OTHER_SIZES.factor**self.policy.resized
        )

    def bound(self, index: int) -> Array:
        value = self.values[index]
        return self.terms(index).at(magnitudes(value.reshape(-1) * 1.0)).reshape(value.shape)

    def widened_by(self, index: int) -> set[str]:
        """The allowances that are part of the tensor's bound."""
        declared = (allowances.DECLARED, self.declared), (allowances.SLACK, self.slack > 1)
        names = {each.name for each, given in declared if given} | self._used.get(self.roundoff(index), set())
        return set() if self.is_exact(index) else names

    def natural_size(self, index: int) -> float:
        return self._input_size if index < self.output_count else self._cotangent_size

    @cached_property
    def _input_size(self) -> float:
        return typical_size(self.arrays)

    @cached_property
    def _cotangent_size(self) -> float:
        return max(
            (mean_size(sampled(each)) for each in self.cotangents or () if each is not None), default=1.0
        )

    @cached_property
    def _ordinary_sizes(self) -> list[float]:
        """Each tensor's mean size once the large inputs are scaled back to about 1."""
        sizes = [typical_size([array]) for array in self.arrays]
        tamed = [array / size if size > 4 else array for array, size in zip(self.arrays, sizes)]
        values = self.run(tamed, self.cotangents) if max(sizes, default=0) > 4 else None
        return [mean_size(value) for value in values] if values else [0.0] * len(self.values)

    def run(
        self, arrays: Sequence[Array], cotangents: Arrays | None, noise: Noise | None = None
    ) -> list[Array] | None:
        """The reference's tensors at another point, or None if it refuses that point or changes shape."""
        try:
            evaluation = self.oracle.evaluate(self.call, arrays, noise)
            # The caller may have made them for this run alone.
            del arrays
            values = list(evaluation.outputs)
            if cotangents is not None and len(values) == self.output_count:
                values += evaluation.pullback(cotangents)
        except Refusal:
            return None
        shapes = [
            value.shape for value in self.values[: None if cotangents is not None else self.output_count]
        ]
        return values if [value.shape for value in values] == shapes else None

    @cached_property
    def _native(self) -> NativeDtypes | None:
        return self.oracle.native_dtypes(self.call, self.dtypes[: self.output_count])

    def noise(self, roundoff: float, seed: int, scale: float) -> Noise:
        """The errors that a kernel may make on the way to a tensor of this roundoff."""
        narrowest = max((dtype.roundoff for dtype in (*self._inputs, *self._pulled)), default=0.0)
        precision = Precision(min(roundoff, max(narrowest, FLOAT32_ROUNDOFF)), self.declared)
        return Noise(seed, scale, precision, self._native)

    def largest_error(self, roundoff: float) -> float:
        return error_of(max([roundoff, *(self._native.roundoffs if self._native else ())]))

    def rounded_inputs(self, noise: Noise) -> list[Array]:
        """A kernel may scale or cast an input before it uses it, so the inputs have errors too."""
        arrays = list(self.arrays)
        for at, dtype in enumerate(self._inputs):
            if dtype.inexact:
                roundoff, cast = (
                    noise.precision.of(dtype.roundoff),
                    noise.native and noise.native.narrowed(at),
                )
                if cast and cast > roundoff and noise.grants(allowances.NARROW_REFERENCE):
                    roundoff = cast
                arrays[at] = noise.relative(arrays[at], error_of(roundoff))
        return arrays

    def _rounded_run(self, roundoff: float, backward: bool, seed: int, scale: float) -> NoisyRun:
        noises = [self.noise(roundoff, seed, scale) for _ in range(2)]
        cotangents = None
        if backward:
            cotangents = [
                None
                if each is None
                else noises[0].relative(each, error_of(noises[0].precision.of(dtype.roundoff)))
                for each, dtype in zip(self.cotangents or (), self.dtypes)
            ]
        found = self.run(self.rounded_inputs(noises[0]), cotangents, noises[0])
        smooth = bool(found) and noises[0].smooth and self.oracle.independent
        # Noise can carry an input or an intermediate result out of the domain, as in a probability above 1.
        found = (
            found
            or self.run(self.arrays, cotangents, noises[1])
            or self.run(self.rounded_inputs(noises[1]), cotangents)
        )
        self._used.setdefault(roundoff, set()).update(*(each.used for each in noises))
        return NoisyRun(found, smooth)

    def _input_run(self, error: float, seed: int, scale: float) -> NoisyRun:
        noise = Noise(seed, scale, self.precision)
        arrays = [noise.relative(each, error) if each.dtype.kind in "fc" else each for each in self.arrays]
        return NoisyRun(self.run(arrays, None))

    @cached_property
    def undefined(self) -> Undefined:
        made_up = self.policy.extreme or self.policy.resized
        outputs, arrays = self.output_count, self.arrays
        return Undefined(self.values, self.dtypes, outputs, arrays, self.cotangents, self.run, made_up)
