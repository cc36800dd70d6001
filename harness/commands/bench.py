"""`harness bench`: time the ops that verify."""

from pathlib import Path
from typing import Annotated

import typer

from harness.commands.options import Names, option


def bench(
    backend: Annotated[
        str, option("B", "A built-in name, file.py:Class, module:Class or an entry point.", True)
    ] = "torch",
    op: Annotated[Names, option("NAME", "Only this op. May repeat.")] = None,
    dtype: Annotated[Names, option("T", "May repeat.", "float32")] = None,
    device: Annotated[str | None, option("D", "Where to run.", "a GPU if there is one")] = None,
    cases: Annotated[Path | None, option("FILE", "Time this file's cases: your own sizes or ops.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="On a backend with many ops, time all and not just the common ones.")
    ] = False,
    out: Annotated[Path, option("DIR", "For bench.json and saved failures.", True)] = Path("reports"),
) -> None:
    """Time forward and backward at model-like sizes, beside eager torch.

    Each op is verified at that size first. Exits 1 if one is wrong, or 2 if nothing could be timed.
    """
    from harness.bench.running import run_bench

    raise typer.Exit(run_bench(backend, op or [], dtype or [], device, cases, everything, out))
