"""Keeping a record's saved failures usable when its folder has moved, as a CI artifact does."""

import shutil
from functools import partial
from pathlib import Path, PureWindowsPath

from harness.helpers.saving import write_atomically
from harness.model.result import Result
from harness.report.files import os_errors_as
from harness.report.messages import point_at


def gather(results: list[Result], home: Path, out_dir: Path) -> int:
    """Copy the failures saved under `home` into `out_dir`, and point `results` at the copies.

    Returns how many files were not found; their results are left as they were.
    """
    lost = set()
    for result in results:
        if result.saved is None:
            continue
        # A Windows path splits at either slash. The file is only ever sought inside the run's own folder.
        parts = PureWindowsPath(result.saved).parts[-2:]
        source, copy = home.joinpath("failures", *parts), out_dir.joinpath("failures", *parts)
        if ".." not in parts and source.suffix == ".pt" and source.is_file():
            _copy(source, copy)
            point_at(result, str(copy))
        elif not Path(result.saved).is_file():
            lost.add(result.saved)
    return len(lost)


def _copy(source: Path, copy: Path) -> None:
    with os_errors_as(f"cannot copy {source} to {copy.parent}"):
        # A saved failure's name holds its digest, so a file of that name is the same failure.
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as file:
                write_atomically(copy, partial(shutil.copyfileobj, file))
