"""`harness compare`: run two training scripts under `harness.compare`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from harness.model.errors import UsageError


def compare(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help='A script and its arguments: "train.py --fused".')
    ],
    reference: Annotated[
        str, typer.Argument(metavar="REFERENCE", help='The one that you trust: "train.py".')
    ],
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Stop each after N optimizer steps.")] = 3,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the report.")] = Path("reports/compare"),
) -> None:
    """Tell whether two training runs are the same training, and name the step and module where they part.

    Exits 0 if they were compared and agree, 1 if they part, and otherwise 2.
    """
    commands = _words(run), _words(reference)

    from harness.comparing.compare import REPORT, verdict
    from harness.comparing.running import Script
    from harness.report.text import printable

    candidate, trusted = (Script(Path(script), tuple(arguments)) for script, *arguments in commands)
    result = verdict(candidate, trusted, steps, out)
    lines = [f"{result.status.upper()} {result.message}", *(f"note: {note}" for note in result.notes)]
    print(printable("\n".join([*lines, f"wrote {out / REPORT}"])))
    raise typer.Exit({"passed": 0, "failed": 1}.get(result.status, 2))


def _words(command: str) -> list[str]:
    try:
        words = [command] if Path(command[:255]).is_file() else shlex.split(command)
    except ValueError as error:
        raise UsageError(f"cannot read the command {command!r}: {error}") from None
    if words[1:] and Path(words[0]).name.startswith("python") and not words[0].endswith(".py"):
        del words[0]
    if not words or not Path(words[0]).is_file():
        problem = f"there is no file {words[0]}" if words else "a command is empty"
        raise UsageError(f'{problem}; give a Python script and its arguments, as in "train.py --fused"')
    return words
