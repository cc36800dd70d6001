"""What a comparison has found so far, as data."""

from collections.abc import Mapping, Sequence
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
        return float(np.mean(self.compared.actual[moved] == 0)) if moved.any() else 0.0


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
    # By name: what training changes in one run and the other lacks. The run may keep a cache or an average.
    only_in_run: dict[str, None] = field(default_factory=dict)
    uncompared: dict[str, str] = field(default_factory=dict)
    # Parameters whose gradients were never in `.grad`.
    unseen: dict[str, None] = field(default_factory=dict)

    def add(self, step: int, kind: Kind, judged: Sequence[Judged]) -> None:
        for pair, compared in judged:
            assert compared
            stats = compared.stats
            margin = float(compared.excess().max()) if compared.is_wrong else stats.margin
            if kind == "update" and stats.margin:
                stats.allowances.add(allowances.BETAS.name)
            self.measures.append(Measure(step, kind, pair, margin, stats))

    def note_unpaired(self, mine: Mapping[str, bool], theirs: Sequence[str]) -> None:
        """What changed in the run, with whether it is trained, and what changed in the reference."""
        self.only_in_run |= {name: None for name, trained in mine.items() if not trained}
        self.uncompared |= {name: "run" for name, trained in mine.items() if trained}
        for name in theirs:
            if name.endswith("num_batches_tracked") and allowances.IDLE_COUNT:
                self.allowances.add(allowances.IDLE_COUNT.name)
            else:
                self.uncompared[name] = "reference"

    def unproved(self, kind: Kind) -> tuple[list[str], int]:
        """The tensors that were about zero at every step, and how many were compared."""
        measures = [measure for measure in self.measures if measure.kind == kind]
        proved = {measure.pair for measure in measures if measure.stats.could_have_failed}
        pairs = dict.fromkeys(measure.pair for measure in measures)
        return [pair.name for pair in pairs if pair not in proved], len(pairs)

    def shortfalls(self) -> list[str]:
        """What keeps runs that never parted from a pass."""
        lines = [
            f"not compared: {listed(names)}, which only the {side} has and updates"
            for side in ("run", "reference")
            if (names := [name for name, own in self.uncompared.items() if own == side])
        ]
        for kind in ("gradient", "update"):
            names, count = self.unproved(kind)
            # A bias before a norm has no gradient, and half of a LoRA has none at first.
            if 3 * len(names) > 2 * count or (kind == "update" and not count):
                lines.append(
                    f"not compared: the {kind}s of {listed(names) or 'any parameter'}, as they are zero "
                    "or below their bounds at every step; compare more steps, or in a finer dtype"
                )
        return lines
