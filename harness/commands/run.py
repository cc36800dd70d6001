"""`harness run`: the suite."""

from pathlib import Path
from typing import Annotated

import typer

from harness.commands.options import Names, option


def run(
    context: typer.Context,
    paths: Annotated[
        Names, typer.Argument(metavar="PATH", help="Your own case files, in place of the catalogue.")
    ] = None,
    backend: Annotated[
        Names, option("B", "A built-in name, file.py:Class, module:Class or an entry point.", "torch")
    ] = None,
    device: Annotated[Names, option("D", "A device that must be present.", "each one that is")] = None,
    dtype: Annotated[Names, option("T", "Only this dtype.")] = None,
    op: Annotated[Names, option("NAME", "Only this op.")] = None,
    check: Annotated[Names, option("NAME", "Only this check.")] = None,
    level: Annotated[str | None, option("L", "quick, standard or thorough.", "the backend's")] = None,
    known: Annotated[Names, option("FILE", "A known-issues file, beside the backend's own.")] = None,
    draft_known: Annotated[
        str | None, option("FILE", "Add an entry to FILE for each failure, with the reason left to you.")
    ] = None,
    seed: Annotated[int | None, option("N", "The seed of the inputs.", "0")] = None,
    out: Annotated[str | None, option("DIR", "For reports and saved failures.", "reports")] = None,
    strict: Annotated[
        bool | None,
        typer.Option(
            help="Also fail on inconclusive items, stale known issues and stock ops that were never "
            "compared. --no-strict lets even your own ops go uncompared."
        ),
    ] = None,
    timeout: Annotated[float | None, option("SECONDS", "The limit for one item; 0 is none.", "300")] = None,
    shard: Annotated[str | None, option("I/N", "Run the I-th of N parts, from 1.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint.")] = False,
    workers: Annotated[
        str | None,
        option(
            "N", "Processes: a number or auto. 0 runs in this one, for a debugger.", "1", "-n", "--workers"
        ),
    ] = None,
) -> None:
    """Check the catalogue's cases, or your own, on a backend.

    The selecting options may repeat. Defaults come from [tool.harness] in pyproject.toml, and
    what follows -- goes to pytest.

    Exits 0 if numbers were compared and nothing failed, 1 if something failed or crashed, 130 if
    interrupted, and otherwise 2.
    """
    given = {name: value for name, value in locals().items() if name != "context"}

    from harness.suite.launching import launch

    raise typer.Exit(launch(given, context.obj or [], Path.cwd()))
