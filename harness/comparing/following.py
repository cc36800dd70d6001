"""The reference's run. It is judged against the candidate's recording, and kept in the candidate's state."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from harness.comparing import choices
from harness.comparing.findings import Findings, Judged, Kind, Pair, Parting
from harness.comparing.inventory import Entry, digest
from harness.comparing.pairing import is_same_when_rounded, paired
from harness.comparing.recording import Described, Recording, Round, Stored, is_stale
from harness.comparing.tensors import Gradient, Tensors
from harness.comparing.watcher import Watcher
from harness.failures.locating import Trace
from harness.judge.taped import Compared, array_of, judge
from harness.model import allowances
from harness.model.errors import listed
from harness.model.settings import PRECISIONS
from harness.oracles.op_log import ROUNDOFFS
from harness.oracles.tape_replay import replay
from harness.process.scripts import Enough


class Follower(Watcher):
    def __init__(
        self, recording: Recording, control: Recording | None, steps: int, on_step: Callable[[int], None]
    ) -> None:
        """`control` is a first step of the reference, from before the candidate ran in this process."""
        super().__init__(steps, on_step)
        self.findings, self.pairs = Findings(), list[Pair]()
        self._recording, self._control = recording, control
        self._partners: dict[Entry, list[Pair]] = {}
        self._begin_round(0, Round(), recording.starts)

    def _begin_round(self, index: int, previous: Round, before: dict[int, Stored]) -> None:
        self.theirs = next(iter(self._recording.rounds[index:]), Round())
        self.tensors = Tensors(self.theirs, previous, before | previous.values)
        self.tape = self.tensors.tape
        self.trace = Trace(self.tape.mark)

    @property
    def roundoff(self) -> float:
        """What the forward and the backward are judged in: the coarser of the two runs' precisions."""
        dtypes = {dtype for pair in self.pairs if pair.entry in self.used for dtype in pair.dtypes}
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
        if not (stored := self.theirs.choices.get(choices.kind_of(func, args))):
            return self.tape.run(func, args, kwargs)
        own, made = func(*args, **kwargs), [(scores.load(), indices.load()) for scores, indices in stored]
        result = choices.followed(args, own, made, self.roundoff, self.tape.run)
        if not torch.equal(choices.choice_of(args, own)[1], choices.choice_of(args, result)[1]):
            self.findings.allowances.add(allowances.NEAR_KINK.name)
            # The reference's first run made its own choices.
            self._control = None
        return result

    def gradients_used(self, gradients: dict[Entry, torch.Tensor | None], scale: Any, by_hand: bool) -> None:
        if self.round >= len(self._recording.rounds):
            raise Enough
        self._pair(by_hand)
        forced = []
        for entry, gradient in gradients.items():
            if gradient is None:
                self.tensors.gradients[entry] = None
                self.tensors.unseen.update([entry] if by_hand else [])
                continue
            unscaled = (
                gradient if scale is None else self.tape.run(torch.ops.aten.div.Tensor, (gradient, scale), {})
            )
            own = self.tensors.gradients[entry] = Gradient(
                self.tape.mark(unscaled), array_of(unscaled).copy()
            )
            if not (stored := self._given(entry, own)):
                continue
            given = stored.load().to(gradient.device, gradient.dtype)
            if not by_hand:
                given = given if scale is None else given * scale
                gradient.data.copy_(given.sparse_mask(gradient.coalesce()) if gradient.is_sparse else given)
                forced.append(gradient)
            elif not gradient.is_sparse and not torch.equal(given, gradient):
                # A hand-written optimizer has read it by now, so its update is made again at the end.
                self.tape.overrides.setdefault(own.mark.position, []).append((own.mark.view, given))
        self.tape.forget(forced)

    def _given(self, entry: Entry, own: Gradient) -> Stored | None:
        """The candidate's gradient. An optimizer that clips it stands for a loop that does."""
        gradients, key = self.theirs.gradients, next((pair.theirs.key for pair in self._partners[entry]), -1)
        if (used := gradients.get(key)) and (rewritten := self.theirs.rewritten.get(key)):
            gradients[key] = min(
                used, rewritten, key=lambda x: float(np.abs(array_of(x.load()) - own.values).sum())
            )
        return gradients.get(key)

    def _pair(self, by_hand: bool) -> None:
        """Pairs what is new, and starts it from the candidate's values."""
        if not (new := {entry.key: entry for entry in self.inventory.entries if entry not in self._partners}):
            return
        taken = {pair.theirs.key for pair in self.pairs}
        free = [theirs for key, theirs in self._recording.catalog.items() if key not in taken]
        # Of several copies of a model, the one that is trained pairs first.
        trained = {*self.theirs.gradients, *self.theirs.unseen}
        models = {x.model for x in free if x.key in trained}, {entry.model for entry in self.used}
        own = [Described.of(entry, self.before_update(entry), self.inventory) for entry in new.values()]
        free.sort(key=lambda x: x.model not in models[0])
        own.sort(key=lambda x: x.model not in models[1])
        pairs = [Pair(theirs, new[mine.key]) for theirs, mine in paired(free, own, trained)]
        self.pairs += pairs
        self._partners |= {entry: [] for entry in new.values()}
        others = []
        for pair in pairs:
            self._partners[pair.entry].append(pair)
            sharing = (x for x in pairs if (x.entry is pair.entry) != (x.theirs is pair.theirs))
            pair.twins = [x for x in sharing if x.theirs.model == pair.theirs.model]
            if not (pair.entry.is_parameter and pair.entry.active and pair.theirs.active):
                continue
            start, value = self.tensors.before[pair.theirs.key].load(), self.before_update(pair.entry)
            if not is_same_when_rounded(start, value, *pair.dtypes):
                others.append(pair)
            elif by_hand or pair.twins:
                self.tensors.own_before[pair.entry] = value.clone()
            else:
                self._force(pair.entry, start)
        if others and all(pair.twins for pair in others):
            self._part("tie", [Judged(pair, None) for pair in others])
        self._require_partners()
        if others:
            names = listed([pair.name for pair in others])
            self._give_up(
                f"the runs start from other weights: {names}. Seed both alike, or load one state_dict"
            )

    def _require_partners(self) -> None:
        taken = {pair.theirs.key for pair in self.pairs}
        trained = [
            self._recording.catalog[key]
            for key, got in self.theirs.gradients.items()
            if got and key not in taken
        ]
        sides = {
            # A tensor that is in no module is not known before its update.
            "the run": [f"{x.names[0]} {tuple(x.shape)}" for x in trained if x.model >= 0],
            "the reference": [
                f"{entry.names[0]} {tuple(entry.own.shape)}"
                for entry, pairs in self._partners.items()
                if entry in self.used and not pairs
            ],
        }
        if alone := [f"only {side} has {listed(names)}" for side, names in sides.items() if names]:
            self._give_up(f"the parameters do not pair, by name or by order and shape: {'; '.join(alone)}")

    def round_ended(self, changed: dict[Entry, torch.Tensor], starts: dict[Entry, torch.Tensor]) -> None:
        self._pair(by_hand=True)
        self._require_partners()
        self.tensors.own_before |= starts
        theirs, roundoff, findings = self.theirs, self.roundoff, self.findings
        findings.roundoff = max(findings.roundoff, roundoff)
        if self.evidence.has_half_sums or theirs.evidence.has_half_sums:
            findings.allowances.add(allowances.STOCK_HALF_SUM.name)
        used = {key for key, gradient in theirs.gradients.items() if gradient} | theirs.unseen
        moved = [pair for pair in self.pairs if pair.entry in changed or pair.theirs.key in theirs.values]
        trained = dict.fromkeys(pair for pair in moved if pair.entry in self.used or pair.theirs.key in used)
        self._judge_gradients(list(trained), roundoff)
        live = list(self.tape.following_overrides())
        for index, value in replay(self.tape, [mark for _, mark in live], None):
            live[index][0].copy_(value)
        self._judge_updates(list(trained), roundoff)
        # A cache may grow otherwise in each run.
        alike = [pair for pair in moved if self.tensors.after(pair).shape == pair.entry.own.shape]
        self._judge(
            "value", {pair: self.tensors.value(pair) for pair in alike if pair not in trained}, roundoff
        )
        taken, judged = {pair.theirs.key for pair in alike}, {pair.entry for pair in alike}
        findings.note_unpaired(
            {self._recording.catalog[key].names[0]: key in used for key in theirs.values if key not in taken},
            [entry.names[0] for entry in changed if entry not in judged],
        )
        for pair in alike:
            self._force(pair.entry, self.tensors.after(pair).load())
        self._begin_round(self.round + 1, theirs, self.tensors.before)

    def _judge_gradients(self, pairs: list[Pair], roundoff: float) -> None:
        self.findings.unseen |= {pair.name: None for pair in pairs if self.tensors.is_unseen(pair)}
        compared = {pair: x for pair in pairs if (x := self.tensors.gradient(pair, roundoff))}
        if names := [pair.name for pair, x in compared.items() if not np.isfinite(x.expected).all()]:
            self._give_up(
                f"at step {self.step} the reference's own gradient is not finite, in {listed(names)}"
            )
        if self._control and self._control.rounds and self.round == 0:
            self._require_repeating(self._control.rounds[0], list(compared), roundoff)
        self._judge("gradient", compared, roundoff)
        if roundoff == PRECISIONS["float16"]:
            # Its bound lets what underflows be zero. Loss scaling is there to keep that, as bfloat16 does.
            blind, wide = [pair for pair, x in compared.items() if x.stats.doubt], PRECISIONS["bfloat16"]
            self._judge(
                "gradient", {pair: x for pair in blind if (x := self.tensors.gradient(pair, wide))}, wide
            )
        for gradient in filter(None, self.tensors.gradients.values()):
            gradient.values = np.zeros(0)

    def _require_repeating(self, first: Round, pairs: list[Pair], roundoff: float) -> None:
        stored = ((pair, first.gradients.get(pair.entry.key)) for pair in pairs)
        alike = (
            self.tensors.gradient(pair, roundoff, x)
            for pair, x in stored
            if x and x.shape == pair.theirs.shape
        )
        if wrong := [x.subject for x in judge(self.tape, filter(None, alike), roundoff) if x.is_wrong]:
            self._give_up(
                f"the reference does not repeat itself: {wrong[0]} is another after the run than before it. "
                "Either its batches or random numbers are not seeded, or the run has patched something that "
                "both use. `harness compare` keeps two scripts in two processes"
            )

    def _judge_updates(self, pairs: list[Pair], roundoff: float) -> None:
        tensors, lost = self.tensors, list[Judged]()
        groups: dict[float, list[Pair]] = {}
        for pair in pairs:
            groups.setdefault(
                roundoff if tensors.is_unseen(pair) else tensors.update_roundoff(pair), []
            ).append(pair)

        def updates(group: list[Pair]) -> Iterator[Compared]:
            for pair in group:
                update = tensors.update(pair)
                # The bound of a narrow parameter allows each loss, and they add up to no training.
                narrower = tensors.after(pair).dtype.itemsize < min(pair.entry.tensor.itemsize, 4)
                if narrower and Judged(pair, update).lost > 0.5:
                    lost.append(Judged(pair, tensors.update(pair)))
                yield update

        for own, group in groups.items():
            exact = {self.tape.mark(pair.entry.tensor).view.memory for pair in group}
            self._keep("update", list(map(Judged, group, judge(self.tape, updates(group), own, exact))))
        if lost and self.theirs.evidence.has_random_update:
            self._give_up(f"{lost[0].pair.name} is rounded at random, so a few steps cannot show its update")
        if lost:
            self._part("lost", lost)
        if stale := [
            pair for pair in pairs if pair.theirs.key in self.theirs.stale and not is_stale(pair.entry)
        ]:
            self._part("stale", [Judged(pair, None) for pair in stale])

    def _judge(self, kind: Kind, compared: Mapping[Pair, Compared], roundoff: float) -> None:
        self._keep(kind, list(map(Judged, compared, judge(self.tape, compared.values(), roundoff))))

    def _keep(self, kind: Kind, judged: list[Judged]) -> None:
        self.findings.add(self.step, kind, judged)
        if wrong := [x for x in judged if x.is_wrong]:
            self._part(kind, wrong, sum(x.is_wrong or x.could_have_failed for x in judged))

    def _force(self, entry: Entry, value: torch.Tensor) -> None:
        """Through `.data`, so that a graph which is kept for a second backward stays valid."""
        tensors = [x for x in (entry.own, entry.master) if x is not None]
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
