"""What a comparison has found so far, as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch

from harness.comparing.inventory import Entry
from harness.comparing.recording import Described
from harness.judge.elements import ErrorStats
from harness.judge.taped import Compared
from harness.model import allowances
from harness.model.dtypes import FLOAT32_ROUNDOFF
from harness.model.errors import listed

Kind = Literal["gradient", "update", "value", "lost", "stale", "tie"]
# The checks of a result.
CHECKS: dict[Kind, str] = {"gradient": "gradients", "update": "updates", "value": "buffers"}


@dataclass(eq=False)
class Pair:
    theirs: Described
    entry: Entry
    # Pairs that share a side with it: one run ties what the other keeps apart.
    twins: list["Pair"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.theirs.names[0]

    @property
    def owner(self) -> tuple[int, str]:
        return self.theirs.owner

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return self.theirs.sample.dtype, self.entry.own.dtype

    @property
    def is_alike(self) -> bool:
        """A cache may have grown since the two were paired."""
        return self.theirs.shape == self.entry.own.shape


class Judged(NamedTuple):
    pair: Pair
    compared: Compared | None

    @property
    def is_wrong(self) -> bool:
        return bool(self.compared and self.compared.is_wrong)

    @property
    def could_have_failed(self) -> bool:
        return bool(self.compared and self.compared.stats.could_have_failed)

    @property
    def lost(self) -> float:
        """The share of the elements that the reference moved, and the candidate left as they were."""
        assert self.compared
        moved = self.compared.expected != 0
        return np.count_nonzero(moved & (self.compared.actual == 0)) / max(np.count_nonzero(moved), 1)


class Parting(NamedTuple):
    step: int
    kind: Kind
    wrong: list[Judged]
    # How many tensors of that kind could have been wrong.
    among: int


class Measure(NamedTuple):
    step: int
    kind: Kind
    pair: Pair
    # The worst error, as a multiple of its bound.
    margin: float
    stats: ErrorStats


@dataclass
class Findings:
    measures: list[Measure] = field(default_factory=list)
    parting: Parting | None = None
    incomparable: str | None = None
    roundoff: float = FLOAT32_ROUNDOFF
    allowances: set[str] = field(default_factory=set)
    # The names of what training changes in one run, and the other lacks.
    only_in_run: dict[str, None] = field(default_factory=dict)
    only_in_reference: dict[str, None] = field(default_factory=dict)

    def add(self, step: int, kind: Kind, judged: Sequence[Judged]) -> None:
        for pair, compared in judged:
            assert compared
            stats = compared.stats
            margin = float(compared.excess().max()) if compared.is_wrong else stats.margin
            if kind == "update" and stats.margin:
                stats.allowances.add(allowances.BETAS.name)
            self.measures.append(Measure(step, kind, pair, margin, stats))

    def note_unpaired(self, mine: Sequence[Described], theirs: Sequence[Entry]) -> None:
        self.only_in_run |= {described.names[0]: None for described in mine}
        for entry in theirs:
            if entry.names[0].endswith("num_batches_tracked") and allowances.IDLE_COUNT:
                self.allowances.add(allowances.IDLE_COUNT.name)
            else:
                self.only_in_reference[entry.names[0]] = None

    def unproved(self, kind: Kind) -> tuple[list[str], int]:
        """The tensors of which no step showed more than that both runs have nearly zero, and how many there are."""
        measures = [measure for measure in self.measures if measure.kind == kind]
        proved = {measure.pair for measure in measures if measure.stats.could_have_failed}
        pairs = dict.fromkeys(measure.pair for measure in measures)
        return [pair.name for pair in pairs if pair not in proved], len(pairs)

    def shortfalls(self) -> list[str]:
        """What keeps runs that never parted from a pass."""
        lines = []
        if self.only_in_reference:
            names = listed(list(self.only_in_reference))
            lines.append(f"not compared: {names}, which the reference updates and the run does not have")
        for kind in ("gradient", "update"):
            names_, count = self.unproved(kind)
            # A bias before a norm has no gradient, and half of a LoRA has none at first.
            if 3 * len(names_) > 2 * count or (kind == "update" and not count):
                lines.append(
                    f"not compared: the {kind}s of {listed(names_) or 'any parameter'}, as they are zero or "
                    "below their bounds at every step; compare more steps, or at a higher learning rate or precision"
                )
        return lines
