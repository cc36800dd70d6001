"""A run as it went. Its tensors are on disk, so that memory does not grow with the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from harness.comparing import choices
from harness.comparing.evidence import Evidence
from harness.comparing.inventory import Entry, Inventory, Part, is_rounded
from harness.comparing.watcher import Watcher
from harness.failures.locating import Point, Trace
from harness.process.scripts import Enough
from harness.report.files import os_errors_as

_SAMPLE = 64


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def load(self) -> torch.Tensor:
        if not (count := self.shape.numel() * self.dtype.itemsize):
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        data = np.fromfile(self.path, np.uint8, count, offset=self.offset)
        return torch.from_numpy(data).view(self.dtype).view(self.shape)


@dataclass
class Described:
    """An Entry, and what it held before its first update."""

    key: int
    names: list[str]
    model: int
    active: bool
    is_parameter: bool
    shape: torch.Size
    # A few elements of the tensor that the forward reads.
    sample: torch.Tensor
    # When a forward first read it. None if that was not seen.
    read: int | None

    @property
    def owner(self) -> tuple[int, str]:
        """Its model, and its module's name there."""
        return self.model, self.names[0].rpartition(".")[0]

    @classmethod
    def of(cls, entry: Entry, value: torch.Tensor, inventory: Inventory) -> "Described":
        sample = value.reshape(-1)[:: value.numel() // _SAMPLE | 1].to("cpu", entry.own.dtype, copy=True)
        return cls(
            entry.key,
            entry.names,
            entry.model,
            entry.active,
            entry.is_parameter,
            value.shape,
            sample,
            inventory.read.get(id(entry.own)),
        )


@dataclass
class Round:
    """By key."""

    # None for a parameter that an optimizer holds, and that got none.
    gradients: dict[int, Stored | None] = field(default_factory=dict)
    # As an optimizer that changes them has left them.
    rewritten: dict[int, Stored] = field(default_factory=dict)
    # What was updated or has changed, as the round left it.
    values: dict[int, Stored] = field(default_factory=dict)
    # Those that were updated from a gradient that was never in `.grad`.
    unseen: set[int] = field(default_factory=set)
    frozen: set[int] = field(default_factory=set)
    # Those that the model has not taken from their master weights.
    stale: set[int] = field(default_factory=set)
    # An optimizer's state that may hold what rounding took from a half-precision parameter, as Kahan's does.
    remainders: dict[int, list[Stored]] = field(default_factory=dict)
    choices: dict[Any, list[tuple[Stored, Stored]]] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)


@dataclass
class Recording:
    catalog: dict[int, Described] = field(default_factory=dict)
    starts: dict[int, Stored] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    steps: int = 0
    # Of the traced round. A point's module is its Part.
    points: list[Point] = field(default_factory=list)
    recomputed: list[Point] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


class Recorder(Watcher):
    """With a `last` round it stops there, once it has the gradients, and may trace that round's modules."""

    def __init__(
        self,
        path: Path,
        steps: int,
        on_step: Callable[[int], None],
        last: int | None = None,
        keeps: Literal["all", "gradients", "modules"] = "all",
    ) -> None:
        super().__init__(steps, on_step)
        self.recording, self._path, self._last, self._keeps = Recording(), path, last, keeps
        self._round = Round()
        self._trace = Trace(lambda tensor: self.aside(self._store, tensor))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code would run eagerly, and the run would be another.
        return True

    def enter(self, module: torch.nn.Module, args: Any) -> None:
        super().enter(module, args)
        if self._keeps == "modules" and self.round == self._last:
            self._trace.enter(module, args)

    def leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        super().leave(module, args, output)
        if self._keeps == "modules" and self.round == self._last:
            self._trace.leave(module, args, output)

    def run_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if self._keeps == "all" and self.started and (kind := choices.kind_of(func, args)):
            stored = self.aside(lambda: tuple(map(self._store, choices.choice_of(args, result))))
            self._round.choices.setdefault(kind, []).append(stored)
        return result

    def gradients_used(self, gradients: dict[Entry, torch.Tensor | None], scale: Any, by_hand: bool) -> None:
        for entry in self.inventory.entries if self._keeps == "all" else ():
            if entry.key not in self.recording.catalog:
                self.recording.catalog[entry.key] = Described.of(
                    entry, self.before_update(entry), self.inventory
                )
                self.recording.starts[entry.key] = self._store(self.before_update(entry))
        for entry, gradient in gradients.items() if self._keeps != "modules" else ():
            if gradient is None and by_hand:
                self._round.unseen.add(entry.key)
                continue
            unscaled = gradient if gradient is None or scale is None else gradient / scale
            self._round.gradients[entry.key] = None if unscaled is None else self._store(unscaled)

    def gradients_rewritten(self, entries: Sequence[Entry]) -> None:
        for entry in entries if self._keeps == "all" else ():
            if (gradient := entry.tensor.grad) is not None:
                self._round.rewritten[entry.key] = self._store(gradient)

    def round_ended(self, changed: dict[Entry, torch.Tensor], starts: dict[Entry, torch.Tensor]) -> None:
        recording, ended = self.recording, self._round
        if self._keeps == "all":
            self.gradients_used({}, None, False)
            recording.starts |= {entry.key: self._store(start) for entry, start in starts.items()}
            ended.values = {entry.key: self._store(value) for entry, value in changed.items()}
            if masters := self.masters:
                ended.remainders = {x.key: list(map(self._store, masters.remainders(x))) for x in self.used}
            ended.frozen = {entry.key for entry in self.inventory.entries if not entry.own.requires_grad}
            ended.stale = {entry.key for entry in self.used if self.goes_on and is_stale(entry)}
        ended.evidence, recording.steps, self._round = self.evidence, self.step, Round()
        recording.rounds.append(ended)
        if self.round == self._last:
            part = self.inventory.parts.get
            recording.parts = list(self.inventory.parts.values())
            recording.points = [replace(at, module=part(at.module), within=()) for at in self._trace.points]
            recording.recomputed = [replace(at, module=part(at.module)) for at in self._trace.recomputed]
            raise Enough

    def _store(self, tensor: torch.Tensor) -> Stored:
        dense = tensor.detach().to_dense().resolve_conj().to("cpu").contiguous()
        with os_errors_as(f"cannot record the run in {self._path.parent}"), self._path.open("ab") as file:
            stored = Stored(self._path, file.tell(), dense.shape, dense.dtype)
            if dense.numel():
                file.write(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data)
        return stored


def is_stale(entry: Entry) -> bool:
    return entry.master is not None and not is_rounded(entry.master, entry.own)
