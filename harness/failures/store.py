"""Saved failures on disk: where they go, and how they are read back."""

import io
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import torch

from harness.failures.record import (
    FORMAT,
    FORMATS_READ,
    Record,
    SavedFailure,
    crash_record,
    digest,
    saved_failure,
    task_record,
)
from harness.helpers.saving import PathLike, save_permutation_error, saved_cases
from harness.model.errors import UsageError, one_line
from harness.model.result import Result

if TYPE_CHECKING:
    from harness.engine import Task

FILES_PER_FOLDER = 50


def read(path: PathLike) -> Record:
    """Nothing that the file names is imported or run."""
    try:
        with open(path, "rb") as file:
            return _read(file, str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def load(path: PathLike) -> SavedFailure:
    record = read(path)
    try:
        return saved_failure(record)
    except UsageError as error:
        raise UsageError(f"{path} cannot be replayed: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise UsageError(f"{path} is not a whole saved failure ({one_line(error)})") from None


def _read(file: BinaryIO, name: str) -> Record:
    try:
        record = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        # Torch's own message advises weights_only=False, which would run the file's code.
        raise UsageError(
            f"{name} is not a saved failure: it is truncated, damaged, or not a torch file of plain data"
        ) from None
    if not (isinstance(record, dict) and {"format", "op", "inputs"} <= record.keys()):
        raise UsageError(f"{name} is a torch file, but not a failure that the harness saved")
    if type(record["format"]) is not int or record["format"] not in FORMATS_READ:
        raise UsageError(f"{name} has format {record['format']!r}; this version reads up to {FORMAT}")
    return record


def save(record: Record, error_dir: Path) -> Path | None:
    return save_permutation_error(record, _folder(record, error_dir), FILES_PER_FOLDER, digest=digest(record))


def why_not_saved(record: Record, error_dir: Path) -> str:
    folder = _folder(record, error_dir)
    if len(saved_cases(folder)) >= FILES_PER_FOLDER:
        return f"not saved: {folder} is at its cap of {FILES_PER_FOLDER} failures"
    return f"not saved: could not write to {folder}"


def _folder(record: Record, error_dir: Path) -> Path:
    if record["from_check"]:
        return Path(error_dir)
    return Path(error_dir) / re.sub(r"[^\w.-]|^\.", "_", record["op"])


def replay_command(path: PathLike, replay_options: Sequence[str] | None) -> str:
    """What to type: a shell command, or with no options, Python for a failure of `harness.check`."""
    if replay_options is None:
        quoted = str(path).replace("\\", "\\\\").replace('"', '\\"')
        return f'harness.replay("{quoted}", fn, reference=...)'
    return shlex.join(["harness", "replay", str(path), *map(str, replay_options)])


def save_crash(task: "Task", message: str, error_dir: Path, replay_options: Sequence[str]) -> Path | None:
    """Store the inputs of a task that took its process down. Replaying them runs the whole task."""
    return save(task_record(task, message, replay_options) | crash_record(task.call), error_dir)


def attach(record: Record, result: Result, error_dir: Path) -> None:
    """Save the record, and end the result's message with the command that replays it, or with why not."""
    path = save(record, error_dir)
    if path is not None:
        result.saved = str(path)
        result.replay = replay_command(path, None if record["from_check"] else record["replay_options"])
    result.amend(saved=result.replay or why_not_saved(record, error_dir))


def adopt(data: bytes, result: Result, error_dir: Path) -> None:
    """Store the file that a remote worker saved for `result`, and point the result at this copy."""
    result.message = result.message.removesuffix(f"\n  {result.replay}")
    result.saved = result.replay = None
    try:
        attach(_read(io.BytesIO(data), "the worker's file"), result, error_dir)
    except Exception as error:
        result.remark(f"not saved: {one_line(error)}")
