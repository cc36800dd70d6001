"""`harness check`: a verdict on a generated kernel."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from harness.commands.options import Names, option
from harness.model.errors import UsageError


def check(
    context: typer.Context,
    task: Annotated[
        Path,
        typer.Argument(metavar="TASK.py", help="Has Model, get_inputs and get_init_inputs. Or a folder."),
    ],
    solution: Annotated[Path, typer.Argument(metavar="SOLUTION.py", help="Has ModelNew. Or a folder.")],
    dtype: Annotated[str | None, option("T", "Cast the models and the inputs.", "the task's")] = None,
    device: Annotated[str | None, option("D", "Where both run.", "cuda if there is one")] = None,
    overrides: Annotated[
        Names, option("NAME=VALUE", "Override a constant, such as a size.", False, "--set")
    ] = None,
    require_gradient: Annotated[
        bool, typer.Option("--require-gradient", help="Fail a solution that lacks a gradient.")
    ] = False,
    forward_only: Annotated[bool, typer.Option("--forward-only", help="Check no gradient.")] = False,
    layouts: Annotated[bool, typer.Option("--layouts", help="Try other memory layouts too.")] = False,
    shapes: Annotated[bool, typer.Option("--shapes", help="Try other sizes too.")] = False,
    skip: Annotated[Names, option("NAME", "Leave out this variant or tensor. May repeat.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict/--no-strict", help="Exit 2 if anything was not compared, or only warn.")
    ] = True,
    eval: Annotated[bool, typer.Option("--eval", help="Put both models in eval mode.")] = False,
    precision: Annotated[str | None, option("P", "What a solution may compute in, such as tf32.")] = None,
    slack: Annotated[float, option("X", "A factor on the bound.", "1")] = 1.0,
    seed: Annotated[int, option("N", "The seed of the models and the inputs.", "0")] = 0,
    timeout: Annotated[
        float | None, option("SECONDS", "The limit for one call of the solution.", "60 or more")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as one JSON record.")] = False,
    out: Annotated[
        str | None, option("DIR", "For failing inputs, and the reports of folders.", "reports for folders")
    ] = None,
    workers: Annotated[
        str, option("N", "Processes for folders: a number or auto.", "1", "-n", "--workers")
    ] = "1",
) -> None:
    """Check a solution against its task, both in KernelBench's format.

    The solution runs in another process, but this is no sandbox for hostile code.

    Exits 0 if everything was compared and nothing failed, 1 on a failure, and otherwise 2.
    """
    from harness.task_files.options import Options

    folders = task.is_dir() or solution.is_dir()
    out = out or ("reports" if folders else None)
    # Most arguments go to `Options` under their own names.
    given = {name: value for name, value in context.params.items() if value is not None}
    known = {field.name: given[field.name] for field in fields(Options) if field.name in given}
    options = Options(**known, error_dir=out and str(Path(out, "failures")))
    if folders:
        from harness.suite.task_folders import launch_pairs

        if as_json:
            results = Path(str(out), "results.json")
            raise UsageError(f"--json is for one pair of files; for folders, read {results}")
        raise typer.Exit(launch_pairs(task, solution, options, str(out), workers))

    from harness.report.text import printable
    from harness.task_files.judging import judge

    verdict = judge(task, solution, options)
    if as_json:
        from harness.report.results_file import strict_json

        typer.echo(strict_json(verdict.to_json()))
    elif verdict.status == "error":
        raise UsageError(printable(verdict.message))
    else:
        typer.echo(str(verdict))
    raise typer.Exit(verdict.exit_code)
