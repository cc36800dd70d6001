"""`harness bench`: time the ops that verify."""

from pathlib import Path
from typing import Annotated

import typer


def bench(
    backend: Annotated[
        str, typer.Option(metavar="B", help="A built-in name, file.py:Class, module:Class or an entry point.")
    ] = "torch",
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this op. May repeat.")] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="T", help="May repeat.", show_default="float32")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="Where to run.", show_default="a GPU if there is one")
    ] = None,
    cases: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Time this file's cases: your own sizes or ops.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="On a backend with many ops, time all and not just the common ones.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For bench.json and saved failures.")] = Path(
        "reports"
    ),
) -> None:
    """Time forward and backward at model-like sizes, beside eager torch.

    Each op is verified at that size first. Exits 1 if one is wrong, or 2 if nothing could be timed.
    """
    from harness.bench.running import run_bench

    raise typer.Exit(run_bench(backend, op or [], dtype or [], device, cases, everything, out))
