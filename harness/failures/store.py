"""Saved failures on disk: where they go, and how they are read back."""

import io
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from harness.failures.record import FORMAT, FORMATS_READ, Record, SavedFailure, digest, saved_failure
from harness.helpers.saving import PathLike, save_permutation_error, saved_cases
from harness.model.errors import UsageError, one_line
from harness.model.result import Result
from harness.report.files import os_errors_as
from harness.report.messages import mark_unsaved, point_at
from harness.report.results_file import dumps, loads

FILES_PER_FOLDER = 50


def read(path: PathLike) -> Record:
    """Nothing that the file names is imported or run."""
    with os_errors_as(f"cannot read {path}"), open(path, "rb") as file:
        return _read(file, str(path))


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


def _save(record: Record, error_dir: Path) -> Path | None:
    return save_permutation_error(record, _folder(record, error_dir), FILES_PER_FOLDER, digest=digest(record))


def _why_not_saved(record: Record, error_dir: Path) -> str:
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


def attach(record: Record, result: Result, error_dir: Path) -> None:
    """Save the record, and end the result's message with the command that replays it, or with why not."""
    path = _save(record, error_dir)
    if path is not None:
        result.saved = str(path)
        result.replay = replay_command(path, None if record["from_check"] else record["replay_options"])
    result.amend(saved=result.replay or _why_not_saved(record, error_dir))


def adopt(data: bytes, result_json: str, error_dir: Path) -> str:
    """Store the file that a remote worker saved, and return its result, pointed at this copy."""
    result = loads(result_json)
    try:
        record = _read(io.BytesIO(data), "the worker's file")
    except UsageError as error:
        mark_unsaved(result, f"not saved: {one_line(error)}")
        return dumps(result)
    if path := _save(record, error_dir):
        point_at(result, str(path))
    else:
        mark_unsaved(result, _why_not_saved(record, error_dir))
    return dumps(result)
