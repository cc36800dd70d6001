"""The `harness` command. Each subcommand imports what it needs only when it runs."""

import atexit
import gc
import sys

import typer

from harness.commands.audit import audit
from harness.commands.bench import bench
from harness.commands.check import check
from harness.commands.compare import compare
from harness.commands.listing import list_ops
from harness.commands.replay import replay
from harness.commands.report import report
from harness.commands.run import run
from harness.model.errors import UsageError

app = typer.Typer(
    help="Check the outputs and gradients of kernels against float64 references.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run)
app.command()(check)
app.command("list")(list_ops)
app.command()(replay)
app.command()(report)
app.command()(bench)
app.command()(audit)
app.command()(compare)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        # Or Python would walk all of torch's objects, twice, on its way out.
        atexit.register(gc.freeze)
    # The parser would drop the `--`, and take pytest's arguments for paths.
    cut = (
        arguments.index("--")
        if arguments[:1] in (["run"], ["audit"]) and "--" in arguments
        else len(arguments)
    )
    try:
        app(arguments[:cut], prog_name="harness", obj=arguments[cut + 1 :])
    except UsageError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
