"""`harness replay`: run saved failures again."""

import faulthandler
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.commands.options import option
from harness.model.errors import UsageError

if TYPE_CHECKING:
    from harness.failures.replaying import ReplayOptions

_FAILING = ("failed", "crashed")
_NOT_REPLAYED = "not replayed"


def replay(
    path: Annotated[
        Path, typer.Argument(metavar="FILE_OR_DIR", help="A saved failure, or a folder of them.")
    ],
    backend: Annotated[
        str | None, option("B", "Needed unless the failure was on a built-in backend.")
    ] = None,
    device: Annotated[str | None, option("D", "In place of the device that failed.")] = None,
    cases: Annotated[
        list[Path] | None, option("PATH", "The file or folder that defines your own op.")
    ] = None,
    script: Annotated[
        bool,
        typer.Option("--script", help="Print a script that shows the failure without the harness."),
    ] = False,
    prune: Annotated[
        bool,
        typer.Option("--prune", help="Delete the files that now pass on the backend and device that failed."),
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, help="How long a saved crash or hang may run.")
    ] = 120,
) -> None:
    """Run saved failures again.

    Exits 1 while any still fails, 0 if every one passed, and 2 if one could not be judged.
    """
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    if script and (prune or path.is_dir()):
        raise UsageError("--script takes one file, and does not go with --prune")
    files = sorted(filter(Path.is_file, path.rglob("T_*.pt"))) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no saved failure (T_*.pt)")

    from harness.failures import store
    from harness.failures.replaying import ReplayOptions
    from harness.failures.script import script_for

    target = ReplayOptions(backend, device, [str(file) for file in cases or ()], timeout)
    target.validate()
    if not faulthandler.is_enabled() and sys.__stderr__:
        faulthandler.enable(sys.__stderr__)
    if script:
        saved = store.load(path)
        typer.echo(script_for(target.task(saved), saved, path))
        return
    counts = (
        _replay_folder(files, target, prune) if path.is_dir() else Counter([_replay(path, target, prune)])
    )
    raise typer.Exit(1 if counts.keys() & _FAILING else 0 if set(counts) == {"passed"} else 2)


def _replay_folder(files: list[Path], target: "ReplayOptions", prune: bool) -> Counter[str]:
    counts = Counter[str]()
    for file in files:
        # Named before it runs, so that a kernel which takes the process down leaves its file on the screen.
        typer.echo(file)
        try:
            counts[_replay(file, target, prune)] += 1
        except UsageError as error:
            typer.echo(f"{_NOT_REPLAYED}: {error}")
            counts[_NOT_REPLAYED] += 1
        typer.echo()
    typer.echo(", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    return counts


def _replay(file: Path, target: "ReplayOptions", prune: bool) -> str:
    from harness.failures import store
    from harness.failures.replaying import replay_file
    from harness.report.files import os_errors_as

    saved = store.load(file)
    if saved.backend == "audit":
        from harness.auditing.replaying import replay_op

        result = replay_op(saved, target.device)
    else:
        result = replay_file(file, saved, target)
    typer.echo(f"{result.status.upper()} {result.message or result.id}")
    if prune and result.status == "passed":
        same_device = result.device.partition(":")[0] == saved.device.partition(":")[0]
        # A pass on another backend or device does not show that it is fixed.
        if result.backend == saved.backend and same_device:
            with os_errors_as(f"cannot prune {file}"):
                file.unlink()
            typer.echo("  pruned")
        else:
            typer.echo(f"  kept: it failed on {saved.backend} and {saved.device}, which this did not run")
    return result.status
