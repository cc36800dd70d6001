"""The reference's run. It is judged against the candidate's recording, and kept in the candidate's state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from harness.comparing import choices
from harness.comparing.findings import Findings, Judged, Kind, Pair, Parting
from harness.comparing.inventory import Entry, digest
from harness.comparing.pairing import is_same_when_rounded, paired
from harness.comparing.recording import Described, Recording, Round, Stored, is_stale
from harness.comparing.watcher import Watcher
from harness.failures.locating import Trace
from harness.judge.taped import Compared, array_of, held_in, judge
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array
from harness.model.errors import listed
from harness.model.settings import PRECISIONS
from harness.oracles.op_log import ROUNDOFFS, tensors_in
from harness.oracles.tape import Mark, Tape
from harness.oracles.tape_replay import replay
from harness.process.scripts import Enough


@dataclass
class _Gradient:
    mark: Mark
    values: Array


class Follower(Watcher):
    def __init__(self, recording: Recording, control: Recording | None, steps: int, on_step: Callable[[int], None]) -> None:
        """`control` is a first step of the reference, from before the candidate ran in this process."""
        super().__init__(steps, on_step)
        self.findings, self.pairs = Findings(), list[Pair]()
        self._recording, self._control = recording, control
        # The candidate's values as this round began, and the reference's where they could not be made those.
        self._before, self._own_before = dict(recording.starts), dict[Entry, torch.Tensor]()
        self._partners: dict[Entry, list[Pair]] = {}
        self._begin_round()

    def _begin_round(self) -> None:
        self.tape = Tape()
        self.trace = Trace(self.tape.mark)
        self._gradients: dict[Entry, _Gradient | None] = {}
        self._unseen: set[Entry] = set()
        # The order in which the forward first reads each tensor, by id.
        self.read: dict[int, int] = {}

    @property
    def theirs(self) -> Round:
        rounds = self._recording.rounds
        return rounds[self.round] if self.round < len(rounds) else Round()

    @property
    def roundoff(self) -> float:
        """What the forward and the backward are judged in: the coarser of the two runs' precisions."""
        dtypes = [dtype for pair in self.pairs if pair.entry in self.used for dtype in pair.dtypes]
        held = (ROUNDOFFS.get(dtype, 0.0) for dtype in dtypes)
        return max(self.evidence.roundoff, self.theirs.evidence.roundoff, *held)

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        super().enter(module, args)
        self.trace.enter(module, args)

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        super().leave(module, args, output)
        self.trace.leave(module, args, output)

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.started:
            return func(*args, **kwargs)
        for tensor in (x for x in tensors_in(args) if x.requires_grad and x.is_leaf):
            self.read.setdefault(id(tensor), len(self.read))
        if stored := self.theirs.choices.get(choices.kind_of(func, args)):
            made = [(scores.load(), indices.load()) for scores, indices in stored]
            own = func(*args, **kwargs)
            result = choices.followed(args, own, made, self.roundoff, self.tape.run)
            if not torch.equal(*(choices.choice_of(args, chosen)[1] for chosen in (own, result))):
                self.findings.allowances.add(allowances.NEAR_KINK.name)
                # The reference's first run made its own choices.
                self._control = None
            return result
        return self.tape.run(func, args, kwargs)

    def gradients_used(self, gradients: dict[Entry, torch.Tensor | None], scale: Any, by_hand: bool) -> None:
        if self.round >= len(self._recording.rounds):
            raise Enough
        self._pair(by_hand)
        forced = []
        for entry, gradient in gradients.items():
            if gradient is None:
                self._gradients[entry] = None
                self._unseen.update([entry] * by_hand)
                continue
            own = gradient if scale is None else self.tape.run(torch.ops.aten.div.Tensor, (gradient, scale), {})
            kept = self._gradients[entry] = _Gradient(mark := self.tape.mark(own), array_of(own).copy())
            pairs = self._partners[entry]
            if not (stored := pairs and self.theirs.gradients.get(pairs[0].theirs.key)):
                continue
            if rewritten := self.theirs.rewritten.get(pairs[0].theirs.key):
                # An optimizer that clips its gradients stands for a loop that does.
                stored = min(stored, rewritten, key=lambda x: float(np.abs(array_of(x.load()) - kept.values).sum()))
                self.theirs.gradients[pairs[0].theirs.key] = stored
            given = stored.load().to(gradient.device, gradient.dtype)
            if not by_hand:
                given = given if scale is None else given * scale
                gradient.data.copy_(given.sparse_mask(gradient.coalesce()) if gradient.is_sparse else given)
                forced.append(gradient)
            elif not gradient.is_sparse and not torch.equal(given, gradient):
                # A hand-written optimizer has read it by now, so its update is made again at the end.
                self.tape.overrides.setdefault(mark.position, []).append((mark.view, given))
        self.tape.forget(forced)

    def _pair(self, by_hand: bool) -> None:
        """Pairs what is new, and starts it from the candidate's values."""
        if not (new := {entry.key: entry for entry in self.inventory.entries if entry not in self._partners}):
            return
        taken = {pair.theirs.key for pair in self.pairs}
        free = [theirs for key, theirs in self._recording.catalog.items() if key not in taken]
        own = [Described.of(entry, self.before_update(entry)) for entry in new.values()]
        self._partners |= {entry: [] for entry in new.values()}
        pairs = [Pair(theirs, new[mine.key]) for theirs, mine in paired(free, own)]
        for pair in pairs:
            self._partners[pair.entry].append(pair)
        self.pairs += pairs
        for pair in pairs:
            pair.twins = [x for x in pairs if x is not pair and (x.entry is pair.entry or x.theirs is pair.theirs)]
        others = []
        for pair in (pair for pair in pairs if pair.entry.is_parameter and pair.entry.active and pair.theirs.active):
            start, value = self._before[pair.theirs.key].load(), self.before_update(pair.entry)
            if not is_same_when_rounded(start, value, *pair.dtypes):
                others.append(pair)
            elif by_hand or pair.twins:
                self._own_before[pair.entry] = value.clone()
            else:
                self._force(pair.entry, start)
        if untied := [pair for pair in others if pair.twins]:
            self._part("tie", [Judged(pair, None) for pair in untied])
        self._require_partners()
        if others:
            names = listed([pair.name for pair in others])
            self._give_up(f"the runs start from other weights: {names}. Seed both alike, or load one state_dict")

    def _require_partners(self) -> None:
        taken = {pair.theirs.key for pair in self.pairs}
        trained = [key for key, gradient in self.theirs.gradients.items() if gradient and key not in taken]
        # A tensor that is in no module is not known before its update.
        mine = [self._recording.catalog[key] for key in trained if self._recording.catalog[key].model >= 0]
        graded = (entry for entry in self._partners if entry in self.used and entry.tensor.grad is not None)
        theirs = [entry for entry in graded if not self._partners[entry]]
        sides = {
            "the run": [f"{x.names[0]} {tuple(x.shape)}" for x in mine],
            "the reference": [f"{x.names[0]} {tuple(x.own.shape)}" for x in theirs],
        }
        if alone := [f"only {side} has {listed(names)}" for side, names in sides.items() if names]:
            self._give_up(f"the parameters do not pair, by name or by order and shape: {'; '.join(alone)}")

    def round_ended(self, changed: dict[Entry, torch.Tensor], starts: dict[Entry, torch.Tensor]) -> None:
        self._pair(by_hand=True)
        self._require_partners()
        self._own_before |= starts
        theirs, roundoff = self.theirs, self.roundoff
        self.findings.roundoff = max(self.findings.roundoff, roundoff)
        if self.evidence.has_half_sums or theirs.evidence.has_half_sums:
            self.findings.allowances.add(allowances.STOCK_HALF_SUM.name)
        used = {key for key, gradient in theirs.gradients.items() if gradient} | theirs.unseen
        trained = [pair for pair in self.pairs if pair.entry in self.used or pair.theirs.key in used]
        self._judge_gradients(trained, roundoff)
        live = list(self.tape.following_overrides())
        for index, value in replay(self.tape, [mark for _, mark in live], None):
            live[index][0].copy_(value)
        self._judge_updates(trained, roundoff)
        rest = [pair for pair in self.pairs if pair.entry not in self.used and pair.theirs.key not in used]
        rest = [pair for pair in rest if pair.entry in changed or pair.theirs.key in theirs.values]
        self._judge("value", {pair: self._state(pair) for pair in rest if pair.is_alike}, roundoff)
        taken = {pair.theirs.key for pair in self.pairs}
        self.findings.note_unpaired(
            [self._recording.catalog[key] for key in theirs.values if key not in taken],
            [entry for entry in changed if not self._partners[entry]],
        )
        self._before |= theirs.values
        self._own_before.clear()
        for pair in (pair for pair in (*trained, *rest) if pair.is_alike):
            self._force(pair.entry, self._before[pair.theirs.key].load())
        self._begin_round()

    def _judge_gradients(self, pairs: list[Pair], roundoff: float) -> None:
        gradients = {pair: self._gradient(pair, self.theirs.gradients.get(pair.theirs.key)) for pair in pairs}
        compared = {pair: gradient for pair, gradient in gradients.items() if gradient}
        if names := [pair.name for pair, x in compared.items() if not np.isfinite(x.expected).all()]:
            self._give_up(f"at step {self.step} the reference's own gradient is not finite, in {listed(names)}")
        if self._control and self.round == 0:
            self._require_repeating(self._control, list(compared), roundoff)
        self._judge("gradient", compared, roundoff)
        if roundoff == PRECISIONS["float16"]:
            # Its bound lets what underflows be zero. Loss scaling is there to keep that, as bfloat16 does.
            blind = [pair for pair, gradient in compared.items() if gradient.stats.doubt]
            again = {pair: self._gradient(pair, self.theirs.gradients.get(pair.theirs.key)) for pair in blind}
            self._judge("gradient", {pair: x for pair, x in again.items() if x}, PRECISIONS["bfloat16"])
        for gradient in filter(None, self._gradients.values()):
            gradient.values = np.zeros(0)

    def _gradient(self, pair: Pair, stored: Stored | None) -> Compared | None:
        """No gradient counts as zero. One that only one run uses is compared if it moves the parameter."""
        own, key = self._gradients.get(pair.entry), pair.theirs.key
        if not (own or stored) or pair.entry in self._unseen or key in self.theirs.unseen:
            return None
        if not (pair.entry in self._gradients and key in self.theirs.gradients):
            update = self._update(pair)
            if not (update.actual.any() or update.expected.any()):
                return None
        if own is None:
            zeros = torch.zeros_like(pair.entry.tensor)
            own = _Gradient(self.tape.mark(zeros), array_of(zeros))
        actual = array_of(stored.load()) if stored else np.zeros_like(own.values)
        error = held_in(self.roundoff, own.mark.view.memory.dtype, *([stored.dtype] if stored else []))
        return Compared(f"the gradient to {pair.name}", own.mark, actual, own.values, error)

    def _require_repeating(self, control: Recording, pairs: list[Pair], roundoff: float) -> None:
        first = control.rounds[0].gradients if control.rounds else {}
        compared = (self._gradient(pair, first[pair.entry.key]) for pair in pairs if pair.entry.key in first)
        alike = (x for x in compared if x and x.actual.shape == x.expected.shape)
        if wrong := [x.subject for x in judge(self.tape, alike, roundoff) if x.is_wrong]:
            self._give_up(
                f"the reference does not repeat itself: {wrong[0]} is another after the run than before it. Either "
                "its batches or random numbers are not seeded, or the run has patched something that both use. "
                "`harness compare` keeps two scripts in two processes"
            )

    def _judge_updates(self, pairs: list[Pair], roundoff: float) -> None:
        groups: dict[float, list[Pair]] = {}
        for pair in pairs:
            unseen = pair.entry in self._unseen or pair.theirs.key in self.theirs.unseen
            groups.setdefault(roundoff if unseen else self._update_roundoff(pair), []).append(pair)
        lost: list[Judged] = []

        def updates(group: list[Pair]) -> Iterator[Compared]:
            for pair in group:
                update = self._update(pair)
                narrower = self._after(pair).dtype.itemsize < min(pair.entry.tensor.itemsize, 4)
                if narrower and 2 * Judged(pair, update).lost > 1:
                    lost.append(Judged(pair, self._update(pair)))
                yield update

        for own, group in groups.items():
            exact = {self.tape.mark(pair.entry.tensor).view.memory for pair in group}
            judged = list(map(Judged, group, judge(self.tape, updates(group), own, exact)))
            self.findings.add(self.step, "update", judged)
            if wrong := [x for x in judged if x.is_wrong]:
                self._part("update", wrong)
        if lost:
            self._part("lost", lost)
        if stale := [pair for pair in pairs if pair.theirs.key in self.theirs.stale and not is_stale(pair.entry)]:
            self._part("stale", [Judged(pair, None) for pair in stale])

    def _update_roundoff(self, pair: Pair) -> float:
        """An optimizer may compute in the dtype of the parameter, or of the gradient."""
        gradient = self.theirs.gradients.get(pair.theirs.key) or self._after(pair)
        dtypes = [gradient.dtype, self._after(pair).dtype, pair.entry.tensor.dtype]
        dtypes += [own.mark.view.memory.dtype] if (own := self._gradients.get(pair.entry)) else []
        return max(FLOAT32_ROUNDOFF, *(ROUNDOFFS.get(dtype, 0.0) for dtype in dtypes))

    def _update(self, pair: Pair) -> Compared:
        tensor, before, after = pair.entry.tensor, self._before[pair.theirs.key].load(), self._after(pair)
        base = array_of(self._own_before.get(pair.entry, before).to(tensor.dtype))
        actual, expected = array_of(after.load()) - array_of(before), array_of(tensor) - base
        error = max(held_in(self._update_roundoff(pair)), allowances.BETAS.factor * FLOAT32_ROUNDOFF)
        stored = held_in(FLOAT32_ROUNDOFF, tensor.dtype, after.dtype)
        if (compensated := self._compensated(pair, actual, expected)) is not None:
            # The remainder is rounded too.
            actual, stored = compensated, max(stored * stored, held_in(FLOAT32_ROUNDOFF, tensor.dtype))
        return Compared(f"the update of {pair.name}", self.tape.mark(tensor), actual, expected, error, base, stored)

    def _compensated(self, pair: Pair, actual: Array, expected: Array) -> Array | None:
        """The update along with the change in a remainder, if that accounts for what the parameter lost."""
        now = self.theirs.remainders.get(pair.theirs.key, [])
        before = self._recording.rounds[self.round - 1].remainders.get(pair.theirs.key, []) if self.round else []
        olds = [0.0, *(array_of(old.load()) for old in before)]
        sums = (actual + sign * (array_of(new.load()) - old) for new in now for old in olds for sign in (1, -1))
        best = min(sums, key=lambda total: float(np.abs(total - expected).sum()), default=actual)
        return best if now and 4 * np.abs(best - expected).sum() < np.abs(actual - expected).sum() else None

    def _state(self, pair: Pair) -> Compared:
        own, after = pair.entry.tensor, self._after(pair)
        error = held_in(FLOAT32_ROUNDOFF, own.dtype, after.dtype)
        return Compared(f"the value of {pair.name}", self.tape.mark(own), array_of(after.load()), array_of(own).copy(), error)

    def _after(self, pair: Pair) -> Stored:
        return self.theirs.values.get(pair.theirs.key) or self._before[pair.theirs.key]

    def _judge(self, kind: Kind, compared: dict[Pair, Compared], roundoff: float) -> None:
        judged = list(map(Judged, compared, judge(self.tape, compared.values(), roundoff)))
        self.findings.add(self.step, kind, judged)
        if wrong := [x for x in judged if x.is_wrong]:
            self._part(kind, wrong, sum(x.is_wrong or x.could_have_failed for x in judged))

    def _force(self, entry: Entry, value: torch.Tensor) -> None:
        """Through `.data`, so that a graph which is kept for a second backward stays valid."""
        tensors = [x for x in (entry.own, entry.master) if x is not None and x.shape == value.shape]
        for tensor in tensors:
            tensor.data.copy_(value)
        self.tape.forget(tensors)
        entry.digest = digest(entry.tensor)

    def _part(self, kind: Kind, wrong: list[Judged], among: int = 0) -> NoReturn:
        self.findings.parting = Parting(self.step, kind, wrong, among)
        raise Enough

    def _give_up(self, why: str) -> NoReturn:
        self.findings.incomparable = why
        raise Enough
