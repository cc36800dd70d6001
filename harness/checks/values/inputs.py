"""The example's inputs, as the variants of `values` edit them."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from harness.judge.bounds import typical_size
from harness.judge.comparison import Comparison
from harness.judge.crash_context import watched
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, widen
from harness.model.errors import Refusal
from harness.model.finding import Sample
from harness.oracles.rounding.noise import pattern
from harness.variants import ops_seen
from harness.variants.controls import compare
from harness.variants.dimensions import Resizer
from harness.variants.edits import free_positions, like
from harness.variants.grouping import groups_of, names_of
from harness.variants.judging import free_sizes, reduced
from harness.variants.traits import Range, has, range_in
from harness.variants.validity import alike, asks_the_cpu, on_the_cpu, outputs_on, refuses_harmlessly
from harness.variants.variant import Trial, variant

# A blocked kernel meets a block that is all masked only in a row as long as this.
LONG_ROW = 192
# A sum in bfloat16 stops growing before it has this many terms.
LONG_SEGMENT = 600
# Sampling the subgradients of many ties is slow, and may not decide.
_TIED_SIZE = 512
_ASKED = 8
# It is given a 64-bit copy.
Change = Callable[[Array], Array]


class Inputs(Resizer):
    def __init__(self, base: Comparison) -> None:
        self.base = base
        super().__init__(base.task, base.call)
        self.floating = free_positions(self.call)
        # The inputs without a gradient are often targets and masks, with narrow domains.
        pulled = self.call.wrt if base.seen.gradients is not None or not self.call.mutates else ()
        self.varied = [at for at in self.floating if at in pulled] or self.floating
        others = [at for at in self.floating if at not in (*self.varied, *self.call.mutates)]
        self.frozen = others if self.task.treatment.infers_contract else []
        self.sound_changes = self.task.context.sound_changes
        self.is_logits, self.is_pointwise = cache(self._ignores_a_shift), cache(self._is_pointwise)

    @cached_property
    def few(self) -> Call:
        """A copy that is small enough for ties."""
        return reduced(self.base, _TIED_SIZE).call

    def sound_values(self) -> list[tuple[str, Any]]:
        """Those of `sound_changes` that changed one argument, each as its path and its value."""
        return [item for change in self.sound_changes if len(change) == 1 for item in change.items()]

    def groups(self, suits: Callable[[int], object] = lambda _: True) -> list[list[int]]:
        return groups_of(list(filter(suits, self.varied)))

    def edited(self, positions: Sequence[int], change: Change, words: str, call: Call | None = None) -> Trial:
        """`words` has {} for the names of the inputs."""
        everything, contract = len(positions) > 1 and positions is self.varied, self.contract
        for at in positions:
            # Logits that happen to be drawn from a range are not bound to it.
            has_range = has(contract.traits[at], Range) and len(contract.traits[at]) == 1
            if has_range and self.task.once(ops_seen.may_exponentiate) and self.is_logits(at):
                contract = contract.without(at, Range)
        name = "the inputs" if everything else names_of(self.call, positions)
        return Trial(contract.edited(call or self.call, positions, change), f"with {words.format(name)}")

    def passes(self, name: str, call: Call | None) -> bool:
        """Whether the outputs are right on an input that the contract may rule out, so no failure counts."""
        if call is None:
            return False
        sample = Sample("values", call.with_wrt(()), None, name, "on a trial input")
        return watched(self.task.backend, sample, compare, self.task, sample).status == "passed"

    def binds_backward(self, name: str, call: Call | None) -> bool:
        """Whether there is a hand-written one, and its forward `passes`."""
        return bool(self.call.wrt) and self.task.has_own_backward and self.passes(name, call)

    @property
    def may_be_loosened(self) -> bool:
        task = self.task
        return task.treatment.infers_contract and task.oracle.independent and refuses_harmlessly(task)

    def with_long_rows(self, at: int, size: int = LONG_ROW, axis: int = -1) -> Call | None:
        if "shapes" in self.task.settings.skip:
            return None
        groups = itertools.chain(*reversed(self.base.once(free_sizes)))
        place = at, axis % (self.call.arrays[at].ndim or 1)
        group = next((group for group in groups if place in group.axes), None)
        return self.valid_at({group: size}, 1 << 17) if group and group.size < size else None

    def reference_on(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The reference's outputs and gradients on other values. Both are empty if it refuses them."""
        call, portable = self.call, asks_the_cpu(self.task)
        cotangents = [None if g is None else widen(g) for g in self.base.seen.cotangents or ()]
        try:
            with on_the_cpu(call) if portable else nullcontext():
                found = self.task.oracle.evaluate(replace(call, device="cpu") if portable else call, arrays)
                return list(found.outputs), list(found.pullback(cotangents) if cotangents else ())
        except Refusal:
            return [], []

    def reach_of(self, call: Call, at: int, change: Change) -> list[Array] | None:
        """Which elements of the reference's outputs differ after a change to one input."""
        changed = call.with_array(at, like(change(widen(call.arrays[at]).copy()), call.arrays[at]))
        before = self.base.evaluation.outputs if call is self.call else outputs_on(self.task, call)
        after = outputs_on(self.task, changed)
        if before is None or after is None or [y.shape for y in before] != [y.shape for y in after]:
            return None
        return [~np.isclose(a, b, 1e-9, 0, equal_nan=True) for a, b in zip(before, after)]

    def _is_pointwise(self, at: int) -> bool:
        """Whether each of this input's elements goes to the same place in the output, and nowhere else."""
        x, outputs = self.call.arrays[at], self.base.evaluation.outputs
        if x.size < 4 or dtype_of(x).complex or [y.shape for y in outputs] != [x.shape]:
            return False
        moved = pattern(x.shape, 1) > 0
        reach = self.reach_of(self.call, at, lambda values: np.where(moved, 0.75 * values, values))
        return bool(reach and reach[0].any() and not (reach[0] & ~moved).any())

    def _ignores_a_shift(self, at: int) -> bool:
        """As a softmax does: its gradient, or else its output, ignores a shift but not a scale."""
        if not refuses_harmlessly(self.task) and range_in(self.contract.traits[at]).high < math.inf:
            return False
        lists = [name.partition("[")[0] for name in self.call.names]
        peers = [other for other in self.floating if lists[other] == lists[at]]
        # The middle of a long list is asked only if its start holds logits.
        if at in peers[_ASKED:-1] and not any(map(self.is_logits, peers[:_ASKED])):
            return False

        def result(change: Change) -> list[Array]:
            arrays = [change(x) if index == at else x for index, x in enumerate(self.base.arrays)]
            outputs, gradients = self.reference_on(arrays)
            return gradients or outputs

        shift = 0.5 * max(1.0, typical_size([self.base.arrays[at]]))
        room, shifted = max(1e-6, 100 * self.base.oracle.own_roundoff), result(lambda x: x + shift)
        before = result(lambda x: x) if shifted else []
        if not (before and alike(shifted, before, room)):
            return False
        return not alike(result(lambda x: 1.5 * x), before, room)


# For a variant whose function is given the Inputs.
value_variant = partial(variant, view=Inputs)
# Small values and zeros reach a pole or an epsilon only while no state or bias is added to them.
special_value_variant = partial(value_variant, start=reduced)
