"""A run's progress on disk. Each set of options has its own checkpoint and its own best run."""

import hashlib
import json
import pickle
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from harness.helpers.saving import write_checkpoint
from harness.model.errors import UsageError
from harness.model.result import Result
from harness.report import results_file
from harness.report.results_file import RunRecord

FORMAT = 1
FOLDER = "checkpoints"
KEPT = 32
_ABANDONED_AFTER_SECONDS = 3600


@dataclass
class State:
    # A digest of the items' ids.
    items: str = ""
    # One for each kind of host.
    environments: list[dict[str, Any]] = field(default_factory=list)
    # The digest of each file of code.
    code: dict[str, str] = field(default_factory=dict)
    # Why an item could not be judged, where its reference or its case is at fault.
    faults: list[str] = field(default_factory=list)
    # Each result as JSON, by id: text is quick to save again and again.
    results: dict[str, str] = field(default_factory=dict)

    def parsed_results(self) -> list[Result]:
        return [results_file.loads(text) for _, text in sorted(self.results.items())]


class Checkpoints:
    def __init__(self, out: Path, options: Mapping[str, Any], shard: Sequence[int] | None) -> None:
        # --strict changes the exit code, and no item's verdict.
        self._options = {key: value for key, value in options.items() if key != "strict"}
        self._options["shard"] = "{}/{}".format(*shard) if shard else None
        digest = hashlib.sha256(json.dumps(self._options, sort_keys=True).encode()).hexdigest()[:12]
        self.path = out / FOLDER / f"checkpoint_{digest}.pt"

    def save(self, state: State, is_best: bool = False) -> None:
        def save(file: BinaryIO) -> None:
            # The archive that torch.save would write. To import torch for it takes seconds.
            stored = {"format": FORMAT, "options": self._options, **vars(state)}
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("archive/data.pkl", pickle.dumps(stored, protocol=2))
                archive.writestr("archive/version", "3\n")

        write_checkpoint(self.path, save, is_best)

    def resume(self) -> State | None:
        """The last state of this run, or None if no run has left any."""
        candidates = [self.path] if self.path.exists() else self._newest_first()
        if not candidates:
            return None
        try:
            options, state = read(candidates[0])
        except UsageError as error:
            raise UsageError(f"cannot resume: {error}; leave out --resume to start afresh") from None
        differences = [
            f"{key} was {_shown(options.get(key))} and is now {_shown(self._options.get(key))}"
            for key in {**options, **self._options}
            if options.get(key) != self._options.get(key)
        ]
        if differences:
            raise UsageError(f"cannot resume: the checkpoint is from other options: {'; '.join(differences)}")
        return state

    def best(self) -> RunRecord | None:
        """The last whole run with these options in which nothing failed."""
        path = self.path.with_name(f"best_{self.path.name}")
        with suppress(UsageError, OSError):
            if path.is_file():
                return RunRecord({}, read(path)[1].parsed_results())
        return None

    def prune(self) -> None:
        """Drop the options that have gone longest unused, and what a killed run had half written."""
        with suppress(OSError):
            for path in self._newest_first()[KEPT:]:
                path.with_name(f"best_{path.name}").unlink(missing_ok=True)
                path.unlink()
            for path in self.path.parent.glob(".*.tmp"):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()

    def _newest_first(self) -> list[Path]:
        return sorted(self.path.parent.glob("checkpoint_*.pt"), key=lambda path: -path.stat().st_mtime)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def read(path: Path) -> tuple[dict[str, Any], State]:
    """The options and the state in a checkpoint."""
    damaged = UsageError(f"{path} is damaged, or is not a checkpoint of the harness")
    try:
        with zipfile.ZipFile(path) as archive:
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            stored = dict(_PlainData(archive.open(name)).load())
        version = stored.pop("format")
    except Exception:
        raise damaged from None
    if version != FORMAT:
        raise UsageError(f"{path} has format {version!r}, and this harness reads format {FORMAT}")
    try:
        options, state = dict(stored.pop("options")), State(**stored)
        results_file.from_json({"format": 1, "results": list(map(json.loads, state.results.values()))})
    except (LookupError, TypeError, ValueError, AttributeError):
        raise damaged from None
    return options, state


def _shown(value: Any) -> str:
    if value in (None, [], {}):
        return "not given"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
