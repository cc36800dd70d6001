"""Runs of the reference with the rounding errors that a kernel may make."""

from collections import defaultdict
from functools import cached_property

from harness.judge.reference_run import ReferenceRun
from harness.judge.spread import NoisyRun
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.oracles.rounding.native_dtypes import NativeDtypes
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision, error_of


class NoisyRuns:
    """Throughout, `roundoff` is that of the tensors which the run is to judge."""

    def __init__(self, reference: ReferenceRun, declared: float) -> None:
        self._reference, self._declared = reference, declared
        # By roundoff: the allowances that have added to the errors.
        self.used: dict[float, set[str]] = defaultdict(set)
        # Whether some run took a step that may have a kink.
        self.has_kinks = False

    @cached_property
    def _native(self) -> NativeDtypes | None:
        reference = self._reference
        return reference.oracle.native_dtypes(reference.call, reference.dtypes[: reference.output_count])

    def largest_error(self, roundoff: float) -> float:
        """The largest relative error of any one step."""
        return error_of(max([roundoff, *(self._native.roundoffs if self._native else ())]))

    def noise(self, roundoff: float, seed: int, scale: float) -> Noise:
        pulled = (dtype.roundoff for dtype in self._reference.cotangent_dtypes)
        narrowest = max(self._reference.call.roundoff, FLOAT32_ROUNDOFF, *pulled)
        return Noise(seed, scale, Precision(min(roundoff, narrowest), self._declared), self._native)

    def rounded_inputs(self, noise: Noise) -> list[Array]:
        """A kernel may scale or cast an input before it uses it, so the inputs have errors too."""
        arrays = list(self._reference.arrays)
        for at, dtype in enumerate(self._reference.call.dtypes):
            if dtype.inexact:
                roundoff = noise.precision.of(dtype.roundoff)
                if noise.narrowed(at) > roundoff and noise.grants(allowances.NARROW_REFERENCE):
                    roundoff = noise.narrowed(at)
                arrays[at] = noise.relative(arrays[at], error_of(roundoff))
        return arrays

    def of_every_step(self, roundoff: float, backward: bool, seed: int, scale: float) -> NoisyRun:
        reference = self._reference
        noise, spare = self.noise(roundoff, seed, scale), self.noise(roundoff, seed, scale)
        cotangents = None
        if backward:
            cotangents = [
                None if g is None else noise.relative(g, error_of(noise.precision.of(dtype.roundoff)))
                for g, dtype in zip(reference.cotangents or (), reference.dtypes)
            ]
        found = reference.at(self.rounded_inputs(noise), cotangents, noise)
        smooth = bool(found) and noise.smooth and reference.oracle.independent
        self.has_kinks |= not smooth
        # Noise can carry an input or an intermediate result out of the domain, as in a probability above 1.
        found = found or reference.at(reference.arrays, cotangents, spare)
        found = found or reference.at(self.rounded_inputs(spare), cotangents)
        self.used[roundoff] |= noise.used | spare.used
        return NoisyRun(found, smooth)

    def of_inputs_alone(self, roundoff: float, seed: int, scale: float) -> NoisyRun:
        noise, error = self.noise(roundoff, seed, scale), self.largest_error(roundoff)
        arrays = [noise.relative(x, error) if x.dtype.kind in "fc" else x for x in self._reference.arrays]
        return NoisyRun(self._reference.at(arrays, None))
