"""What one call should give: the reference's tensors, and a bound that is derived as far as it is needed."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from harness.judge.bounds import Bound, floor_of, magnitudes, mean_size, sampled, typical_size
from harness.judge.noisy_runs import NoisyRuns
from harness.judge.reference_run import ReferenceRun
from harness.judge.spread import Spread
from harness.judge.undefined import Undefined
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, FLOAT64_ROUNDOFF, Array, round_to, widen
from harness.model.finding import Policy
from harness.model.settings import PRECISIONS, Settings
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, coarsest, error_of

# With no reference, an output may be off by this many roundings, and in half precision by this many times
# what rounding its inputs does. Any more is the function's own cancellation.
_OWN_ROUNDINGS, _OWN_HALF_STEPS = 8, 4
_MANY_ELEMENTS = 1 << 18


class Expectation:
    """An `index` is a position in `values`: the outputs, then any gradients."""

    def __init__(
        self, reference: ReferenceRun, settings: Settings, policy: Policy, least_roundoff: float = 0.0
    ) -> None:
        self.reference, self.oracle, self.policy = reference, reference.oracle, policy
        self.values, self.dtypes = reference.values, reference.dtypes
        self.output_count = reference.output_count
        self.slack = settings.slack if allowances.SLACK else 1.0
        declared = PRECISIONS.get(settings.precision or "", 0.0) if allowances.DECLARED else 0.0
        self.declared = max(least_roundoff, declared)
        self._cotangent_roundoff = coarsest(reference.cotangent_dtypes)
        for index, dtype in enumerate(self.dtypes[: self.output_count]):
            if dtype.inexact and self.is_exact(index):
                self.values[index] = widen(round_to(self.values[index], dtype))
        # The precision of the coarsest tensor.
        roundoff = max(map(self.roundoff, range(len(self.values))), default=FLOAT32_ROUNDOFF)
        self.precision = Precision(roundoff, self.declared)
        self.noisy_runs = NoisyRuns(reference, self.declared)
        self.undefined = Undefined(reference, made_up=policy.extreme or policy.resized)
        # By the roundoff of the tensors that they are for.
        self._spreads: dict[float, Spread] = {}
        self._input_spread: Spread | None = None

    def roundoff(self, index: int) -> float:
        """What the tensor is judged in. A gradient is no finer than the cotangents that it comes from."""
        own = coarsest([self.dtypes[index]]) or coarsest(self.reference.call.dtypes) or FLOAT32_ROUNDOFF
        pulled = self._cotangent_roundoff if index >= self.output_count else 0.0
        return max(own, pulled, self.declared, FLOAT64_ROUNDOFF)

    @property
    def is_large(self) -> bool:
        """Whether noisy runs cost so much that an example which passes without them gets none."""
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
        runs, linear = self.noisy_runs, not self.oracle.own_roundoff
        floating = {at: value for at, value in enumerate(self.values) if self.dtypes[at].inexact}
        for roundoff in {self.roundoff(at) for at in floating if indices is None or at in indices}:
            if roundoff not in self._spreads:
                values = {at: value for at, value in floating.items() if self.roundoff(at) == roundoff}
                sampler = partial(runs.of_every_step, roundoff, max(values) >= self.output_count)
                self._spreads[roundoff] = Spread(values, sampler, runs.largest_error(roundoff), linear)
            self._spreads[roundoff].extend_to(count)
        resized_and_wide = self.policy.resized and self.precision.roundoff <= FLOAT32_ROUNDOFF
        if not self.oracle.independent and linear and not resized_and_wide:
            if not self._input_spread:
                outputs = {at: value for at, value in floating.items() if at < self.output_count}
                sampler = partial(runs.of_inputs_alone, self.precision.roundoff)
                self._input_spread = Spread(outputs, sampler, self.largest_error, linear)
            self._input_spread.extend_to(count)

    @property
    def largest_error(self) -> float:
        """The largest relative error of one step on the way to any tensor."""
        return self.noisy_runs.largest_error(self.precision.roundoff)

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
        value, error = self.values[index].reshape(-1), self.largest_error
        terms = max(array.size for array in self.reference.arrays) / max(value.size, 1)
        summing = Noise(0, 1.0, self.precision).summing(terms)
        # Room for other sizes on top of these roundings would hide a long sum that is kept in half precision.
        roundings = _OWN_ROUNDINGS * max(error, summing) / allowances.OTHER_SIZES.factor**self.policy.resized
        steps = _OWN_HALF_STEPS if error > error_of(FLOAT32_ROUNDOFF) else 1
        conditioning = steps * self._input_spread.means.get(index, 0.0)
        return np.minimum(spread, conditioning + roundings * (magnitudes(value) + 1))

    def terms(self, index: int) -> Bound:
        if self.is_exact(index):
            return Bound()
        dtype = self.dtypes[index]
        relative = error_of(self.roundoff(index) if dtype.quantised else max(dtype.roundoff, self.declared))
        spread = self._allowed_spread(index)
        floor, floor_by = self._floor(index, relative, spread)
        underflow = dtype.underflow if allowances.UNDERFLOW else 0.0
        return Bound(relative, spread, floor, self.slack * self.headroom, underflow, floor_by)

    def _floor(self, index: int, relative: float, spread: Any) -> tuple[float, allowances.Allowance]:
        """The error that every element may have, and the allowance that gives it."""
        roundoff, hard = self.roundoff(index), self.policy.extreme and allowances.HARD_VALUES
        narrow = allowances.NARROW_REFERENCE.name in self.noisy_runs.used[roundoff]
        error = self.noisy_runs.largest_error(roundoff) if narrow else error_of(roundoff)
        natural_error = None if hard else error * self.natural_size(index)
        floor = floor_of(self.values[index], relative, spread, natural_error) if allowances.FLOOR else 0.0
        if hard and np.ndim(spread) and self._spreads[roundoff].count > 1:
            ordinary = relative * self._ordinary_sizes[index]
            if ordinary > floor:
                return ordinary, allowances.HARD_VALUES
        return floor, allowances.FLOOR

    @property
    def headroom_by(self) -> list[allowances.Allowance]:
        """The allowances by whose factors a variant's bounds are wider."""
        given = (allowances.HARD_VALUES, self.policy.extreme), (allowances.OTHER_SIZES, self.policy.resized)
        return [allowance for allowance, applies in given if applies]

    @property
    def headroom(self) -> float:
        return math.prod(allowance.factor for allowance in self.headroom_by)

    def bound(self, index: int) -> Array:
        value = self.values[index]
        return self.terms(index).at(magnitudes(value.reshape(-1) * 1.0)).reshape(value.shape)

    def widened_by(self, index: int) -> set[str]:
        """The allowances that are part of the bound of a tensor that need not be exact."""
        declared = (allowances.DECLARED, self.declared), (allowances.SLACK, self.slack > 1)
        names = {allowance.name for allowance, given in declared if given}
        return names | self.noisy_runs.used[self.roundoff(index)]

    def natural_size(self, index: int) -> float:
        """The size of an ordinary input for an output, and of a cotangent for a gradient."""
        return self._input_size if index < self.output_count else self._cotangent_size

    @cached_property
    def _input_size(self) -> float:
        return typical_size(self.reference.arrays)

    @cached_property
    def _cotangent_size(self) -> float:
        sizes = (mean_size(sampled(g)) for g in self.reference.cotangents or () if g is not None)
        return max(sizes, default=1.0)

    @cached_property
    def _ordinary_sizes(self) -> list[float]:
        """Each tensor's mean size once the large inputs are scaled back to about 1."""
        reference = self.reference
        sizes = [typical_size([array]) for array in reference.arrays]
        tamed = [array / size if size > 4 else array for array, size in zip(reference.arrays, sizes)]
        values = reference.at(tamed, reference.cotangents) if max(sizes, default=0) > 4 else None
        return [mean_size(value) for value in values] if values else [0.0] * len(self.values)
