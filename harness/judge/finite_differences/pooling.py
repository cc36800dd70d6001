"""Many gradients along one direction through all their tensors, so that more tensors take no more runs.

Such a reading can only confirm. It confirms a gradient if the error of the whole is within what that gradient
would be allowed alone: the directions are independent, so a fault is no likelier to slip through than alone.
The others are read again in smaller groups, and in the end alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.judge.finite_differences.readings import Differencer, Reading
from harness.judge.finite_differences.slopes import Slope, Step, steps_for
from harness.model.dtypes import Array, as_array

# Fewer than this are read alone.
_FEWEST = 3
# An output that is left out for one tensor's kink might have shown another's fault, so next to none may be.
_WHOLE = 0.999
# A tensor that is read alone has about this many of the outputs' roundings for its noise, or more.
_ROUNDINGS = 12.0


@dataclass(frozen=True, eq=False)
class Part:
    """The elements of one input that move together: its zeros, or the rest."""

    position: int
    moved: Array
    of_zeros: bool
    # Whether the gradient counts as confirmed once this part is.
    is_main: bool


class Pool:
    """`parts` must be asked for in their order. A group is read only when one of its parts is."""

    def __init__(self, differencer: Differencer, parts: Sequence[Part]) -> None:
        self._differencer, self.parts = differencer, parts
        self._is_variant = bool(differencer.comparison.sample.variant)
        self._confirmed: dict[tuple[Part, Step], Reading] = {}
        # The group in which each part is to be read next.
        self._groups: dict[tuple[Part, Step], Sequence[Part]] = {}
        # The parts that need no further step.
        self._done: set[Part] = set()

    def reading(self, part: Part, step: Step) -> Reading | None:
        """One that agrees, or None if the part must be read alone."""
        if (part, step) not in self._groups:
            later = (other for other in self.parts[self.parts.index(part) + 1 :] if other not in self._done)
            self._plan([part, *(other for other in later if other.of_zeros == part.of_zeros)], step)
        while (part, step) not in self._confirmed and len(group := self._groups[part, step]) >= _FEWEST:
            confirmed = self._read(group, step)
            self._confirmed |= {(member, step): reading for member, reading in confirmed.items()}
            self._done |= {member for member, reading in confirmed.items() if reading.is_sharp}
            rest = [member for member in group if member not in confirmed]
            # Small gradients may only have been drowned by the large ones that are now out of the way.
            cut = len(rest) if 2 * len(rest) <= len(group) else len(rest) // 2
            self._plan(rest[:cut], step)
            self._plan(rest[cut:], step)
        return self._confirmed.get((part, step))

    def _plan(self, group: Sequence[Part], step: Step) -> None:
        self._groups |= {(part, step): group for part in group}

    def _slopes(self, group: Sequence[Part], step: Step) -> tuple[dict[int, Array], list[Slope]]:
        direction = self._differencer.direction
        displacements = {
            part.position: as_array(direction(part.position, step) * part.moved) for part in group
        }
        return displacements, self._differencer.slopes(displacements)

    def _read(self, group: Sequence[Part], step: Step) -> dict[Part, Reading]:
        differencer = self._differencer
        displacements, found = self._slopes(group, step)
        cotangents, gradients, coverage = differencer.without_kinks(found, step)
        is_rough = coverage < _WHOLE and not self._crosses_by_chance(group, step)
        if is_rough and not self._is_second_look(group, step):
            return {}
        blanks = {}
        for part, (at, displacement) in zip(group, displacements.items()):
            gradient = differencer.structures[at].folded(gradients[at])
            blanks[part] = Reading(at, step, displacement, cotangents, gradient, coverage)
        predictions = {part: blank.prediction() for part, blank in blanks.items()}
        change = differencer.change(cotangents, found)
        error = change.measured - sum(predicted for predicted, _ in predictions.values())
        if not np.isfinite(error + change.noise):
            return {}

        @cache
        def noise_alone() -> float:
            """What a part would have alone: the outputs' rounding, or on a variant the weakest one's."""
            noise = _ROUNDINGS * change.level
            if abs(error) > noise and self._is_variant:
                weakest = min(group, key=lambda part: predictions[part][1])
                noise = differencer.change(cotangents, self._slopes([weakest], step)[1]).noise
            return min(noise, change.noise)

        # The example leaves no gradient in doubt without a reading of its own.
        must_be_sharp = not self._is_variant and step == steps_for(differencer.roundoff)[-1]
        confirmed = {}
        for part, (predicted, size) in predictions.items():
            allowed = differencer.allowed_share * size
            is_clear = abs(error) <= allowed and change.noise + allowed < step.roughness * size
            noise = change.noise if is_clear or is_rough else noise_alone()
            if abs(error) <= allowed + noise:
                own = change._replace(measured=predicted + error, noise=noise, size=0.0)
                reading = differencer.judged(blanks[part], own)
                if not reading.disagrees and (reading.is_sharp or not must_be_sharp):
                    confirmed[part] = reading
        return confirmed

    def _crosses_by_chance(self, group: Sequence[Part], step: Step) -> bool:
        """Whether no tensor is at a kink, so that a shorter step than the usual one crosses none."""
        usual, *others = steps_for(self._differencer.roundoff)
        if step != usual or not others:
            return False
        return self._differencer.without_kinks(self._slopes(group, others[0])[1], others[0])[2] >= _WHOLE

    def _is_second_look(self, group: Sequence[Part], step: Step) -> bool:
        """Whether the usual step has confirmed them all on a variant, whose values may spoil a longer one."""
        usual = steps_for(self._differencer.roundoff)[0]
        return self._is_variant and step != usual and all((part, usual) in self._confirmed for part in group)
