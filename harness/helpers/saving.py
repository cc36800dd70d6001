"""Saves that are whole or absent, whatever interrupts them."""

import os
import secrets
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, write: Callable[[BinaryIO], object]) -> None:
    """Replace `path` with what `write` writes. If that fails, the old file stays and no other is left."""
    path = Path(path)
    temporary = path.with_name(f".{path.name[:48]}.{secrets.token_hex(6)}.tmp")
    try:
        # Not mkstemp, whose files only their owner can read.
        with temporary.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        if os.path.lexists(temporary):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def save_checkpoint(state: Any, is_best: bool, filename: PathLike) -> None:
    """Save `state` with torch.save. With `is_best`, also keep a copy beside it named `best_<name>`."""
    write_checkpoint(Path(filename), partial(_torch_save, state), is_best)


def write_checkpoint(path: Path, save: Callable[[BinaryIO], object], is_best: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)

    def write(file: BinaryIO) -> None:
        save(file)
        if is_best:
            # Copied before the rename: after it, `path` may already hold another process's checkpoint.
            file.flush()
            with open(file.name, "rb") as saved:
                write_atomically(path.with_name(f"best_{path.name}"), partial(shutil.copyfileobj, saved))

    write_atomically(path, write)


def save_permutation_error(
    data: Any, error_dir: PathLike | None = None, max_cases: int = 50, *, digest: str | None = None
) -> Path | None:
    """Save `data` with torch.save as `T_<YYYYmmdd_HHMMSS>_<digest>.pt` in `error_dir`, and return the path.

    Returns None with no `error_dir`, once `max_cases` are there, or, with a warning, if the save fails.
    If a case with the given `digest` is already there, its path is returned and nothing is written.
    """
    if not error_dir:
        return None
    if digest is not None and not digest.isalnum():
        raise ValueError(f"digest must be letters and digits, not {digest!r}")
    try:
        return _save_case(data, Path(error_dir), max_cases, digest or secrets.token_hex(8))
    except Exception as error:
        _warn(f"could not save the failing case in {error_dir}: {type(error).__name__}: {error}")
        return None


def saved_cases(error_dir: PathLike) -> list[Path]:
    """The cases in `error_dir` that count towards the cap, oldest first."""
    return sorted(path for path in Path(error_dir).glob("T_*.pt") if path.is_file())


def _save_case(data: Any, folder: Path, max_cases: int, digest: str) -> Path | None:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        saved = saved_cases(folder)
        for path in saved:
            if path.name.endswith(f"_{digest}.pt"):
                return path
        if len(saved) >= max_cases:
            return None
        # Every writer holds the lock, so these were left by one that was killed.
        for abandoned in folder.glob(".T_*.tmp"):
            abandoned.unlink()
        path = folder / f"T_{time.strftime('%Y%m%d_%H%M%S')}_{digest}.pt"
        write_atomically(path, partial(_torch_save, data))
        return path


def _torch_save(data: Any, file: BinaryIO) -> None:
    import torch

    try:
        torch.save(data, file)
    except RuntimeError as error:
        # Closing the archive after a failed write raises again, and buries "No space left on device".
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise


def _warn(message: str) -> None:
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:
        # Under `-W error` the warning would take the place of the failure that is being reported.
        print(f"RuntimeWarning: {message}", file=sys.stderr)
