"""`harness audit`: run a training script under `harness.audit`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.model.errors import UsageError


def audit(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file that trains a model.")],
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Stop it after N optimizer steps.", show_default="its end"),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For the report, the case file and saved failures.")
    ] = Path("reports/audit"),
    calls: Annotated[
        str | None,
        typer.Option(
            metavar="N|all",
            help="How many calls of each signature in each module to judge.",
            show_default="3 of an ATen op, all of custom code",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An op, Function or module to leave out.")
    ] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OP=REFERENCE",
            help="For a Function or custom op: file.py:function, module:function, or a catalogue op.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict/--no-strict", help="Exit 2 if something was not compared, or only warn.")
    ] = True,
) -> None:
    """Run a training script, judge each op on its own inputs, and name the first that is wrong.

    What follows -- goes to the script.

    Exits 0 if everything was compared and nothing failed, 1 if a call was wrong, and otherwise 2.
    """
    if not script.is_file():
        raise UsageError(f"there is no file {script}")

    from harness.auditing.choices import Choices
    from harness.auditing.script import audit_script, parse_reference

    count = int(calls) if calls and calls.isdecimal() else calls
    choices = Choices(dict(map(parse_reference, reference or [])), skip or [], count, command=True)
    raise typer.Exit(audit_script(script, context.obj or [], steps, out, choices, strict))
