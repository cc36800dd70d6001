"""Declaring a command's options."""

from typing import Any

import typer

Names = list[str] | None


def option(metavar: str, help: str, default: str | bool = False, *names: str) -> Any:
    """An option that takes a value. `default` is what the help says of it, or True for the value itself."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=default)
