"""One round's gradients, updates and buffers of both runs, made ready for the judge."""

from dataclasses import dataclass, field

import numpy as np
import torch

from harness.comparing.findings import Pair
from harness.comparing.inventory import Entry
from harness.comparing.recording import Round, Stored
from harness.judge.taped import Compared, array_of, held_in
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.oracles.op_log import ROUNDOFFS
from harness.oracles.tape import Mark, Tape


@dataclass
class Gradient:
    """The reference's own, from before the candidate's took its place."""

    mark: Mark
    values: Array


@dataclass
class Tensors:
    # The candidate's: this round, the one before, and its values as this one began.
    theirs: Round
    previous: Round
    before: dict[int, Stored]
    # The reference's.
    tape: Tape = field(default_factory=Tape)
    gradients: dict[Entry, Gradient | None] = field(default_factory=dict)
    unseen: set[Entry] = field(default_factory=set)
    # Where it did not start from the candidate's values.
    own_before: dict[Entry, torch.Tensor] = field(default_factory=dict)

    def after(self, pair: Pair) -> Stored:
        return self.theirs.values.get(pair.theirs.key) or self.before[pair.theirs.key]

    def is_unseen(self, pair: Pair) -> bool:
        """Whether a run updates it from a gradient that was never in `.grad`."""
        return pair.entry in self.unseen or pair.theirs.key in self.theirs.unseen

    def gradient(self, pair: Pair, roundoff: float, instead: Stored | None = None) -> Compared | None:
        """No gradient counts as zero. One that only one run uses is compared if it moves the parameter."""
        own, stored = self.gradients.get(pair.entry), instead or self.theirs.gradients.get(pair.theirs.key)
        if not (own or stored) or self.is_unseen(pair):
            return None
        if not (pair.entry in self.gradients and pair.theirs.key in self.theirs.gradients):
            update = self.update(pair)
            if not (update.actual.any() or update.expected.any()):
                return None
        if own is None:
            zeros = torch.zeros_like(pair.entry.tensor)
            own = Gradient(self.tape.mark(zeros), array_of(zeros))
        actual = array_of(stored.load()) if stored else np.zeros_like(own.values)
        error = held_in(roundoff, own.mark.view.memory.dtype, *([stored.dtype] if stored else []))
        return Compared(f"the gradient to {pair.name}", own.mark, actual, own.values, error)

    def update_roundoff(self, pair: Pair) -> float:
        """An optimizer may compute in the dtype of the parameter, or of the gradient."""
        gradient = self.theirs.gradients.get(pair.theirs.key) or self.after(pair)
        dtypes = [gradient.dtype, self.after(pair).dtype, pair.entry.tensor.dtype]
        dtypes += [own.mark.view.memory.dtype] if (own := self.gradients.get(pair.entry)) else []
        return max(FLOAT32_ROUNDOFF, *(ROUNDOFFS.get(dtype, 0.0) for dtype in dtypes))

    def update(self, pair: Pair) -> Compared:
        tensor, before, after = pair.entry.tensor, self.before[pair.theirs.key].load(), self.after(pair)
        base = array_of(self.own_before.get(pair.entry, before).to(tensor.dtype))
        actual, expected = array_of(after.load()) - array_of(before), array_of(tensor) - base
        error = max(held_in(self.update_roundoff(pair)), allowances.BETAS.factor * FLOAT32_ROUNDOFF)
        stored = held_in(FLOAT32_ROUNDOFF, tensor.dtype, after.dtype)
        if (compensated := self._compensated(pair, actual, expected)) is not None:
            # The remainder is rounded too.
            actual, stored = compensated, max(stored * stored, held_in(FLOAT32_ROUNDOFF, tensor.dtype))
        arrays = np.asarray(actual), np.asarray(expected)
        return Compared(f"the update of {pair.name}", self.tape.mark(tensor), *arrays, error, base, stored)

    def _compensated(self, pair: Pair, actual: Array, expected: Array) -> Array | None:
        """The update along with the change in a remainder, if that accounts for what the parameter lost."""
        if not (news := [array_of(new.load()) for new in self.theirs.remainders.get(pair.theirs.key, ())]):
            return None
        olds = [0.0, *(array_of(old.load()) for old in self.previous.remainders.get(pair.theirs.key, ()))]
        sums = (actual + sign * (new - old) for new in news for old in olds for sign in (1, -1))
        best = min(sums, key=lambda total: float(np.abs(total - expected).sum()))
        return best if 4 * np.abs(best - expected).sum() < np.abs(actual - expected).sum() else None

    def value(self, pair: Pair) -> Compared:
        own, after = pair.entry.tensor, self.after(pair)
        arrays = array_of(after.load()), array_of(own).copy()
        error = held_in(FLOAT32_ROUNDOFF, own.dtype, after.dtype)
        return Compared(f"the value of {pair.name}", self.tape.mark(own), *arrays, error)
