"""`harness check` on two folders: each pair of files is one item of a run."""

import json
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

from harness.model.errors import UsageError, encodable, unknown_name
from harness.suite.launching import launch
from harness.task_files.loading import constants_of
from harness.task_files.options import Options

# What the workers are to run, as JSON. task_pairs.py reads it.
REQUEST = "HARNESS_TASK_FOLDERS"
# A solution has its own limit, for each call. This one ends a task that hangs.
_ITEM_SECONDS = 3600.0


def launch_pairs(tasks: Path, solutions: Path, options: Options, out: str, workers: str) -> int:
    from harness.task_files.judging import usable_device

    options.validate()
    constants = {name for task, _ in pairs(tasks, solutions).values() if task for name in constants_of(task)}
    for name in options.constants.keys() - constants:
        raise UsageError(f"--set, for {tasks}: {unknown_name('constant', name, constants)}")
    options = replace(options, device=usable_device(options.device))
    request = json.dumps([str(tasks), str(solutions), asdict(options)])
    given = {
        "paths": [str(Path(__file__).with_name("task_pairs.py"))],
        "backend": ["harness.suite.task_pairs:Solutions"],
        "device": [options.device],
        "out": out,
        "workers": workers,
        "timeout": _ITEM_SECONDS,
    }
    with mock.patch.dict(os.environ, {REQUEST: request}):
        # At the root, as the defaults in a project's [tool.harness] are for its own cases.
        return launch(given, [], Path(Path.cwd().anchor))


def pairs(tasks: Path, solutions: Path) -> dict[str, tuple[Path | None, Path | None]]:
    """By the name of the item. A file pairs with the one at the same place in the other folder."""
    for folder in (tasks, solutions):
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder: give two files, or two folders")
    found = [
        {path.relative_to(folder): path for path in folder.rglob("*.py")} for folder in (tasks, solutions)
    ]
    places = sorted(place for place in found[0].keys() | found[1].keys() if _is_ours(place, found))
    if not any(place in found[0] and place in found[1] for place in places):
        raise UsageError(f"no file in {tasks} has a solution of the same name in {solutions}")
    names = (encodable(place.with_suffix("").as_posix()) for place in places)
    return {name: (found[0].get(place), found[1].get(place)) for name, place in zip(names, places)}


def _is_ours(place: Path, found: list[dict[Path, Path]]) -> bool:
    """A file without a partner may be a helper that the others import."""
    if any(part.startswith((".", "_")) for part in place.parts):
        return False
    files = [side[place] for side in found if place in side and side[place].is_file()]
    return len(files) == 2 or any(re.search(rb"\bModel(New)?\b", file.read_bytes()) for file in files)
