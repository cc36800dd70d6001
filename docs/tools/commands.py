"""The flags of the `harness` command and of the pytest plugin, in the words of `--help`."""

import inspect
from types import SimpleNamespace
from typing import Any

import typer

import gradient_harness_plugin
from docs.tools.markdown import table
from harness.cli import app


def commands() -> str:
    parts = []
    for name, command in typer.main.get_command(app).commands.items():
        rows = [[f"`{_spelling(param)}`", param.help or "", _default(param)] for param in command.params]
        parts += [
            f"## harness {name}",
            inspect.cleandoc(command.help),
            table(["argument", "meaning", "default"], rows),
        ]
    return "\n\n".join(parts)


def _spelling(param: Any) -> str:
    flags = [*param.opts, *param.secondary_opts] if param.param_type_name == "option" else []
    return f"{', '.join(flags)} {param.metavar or ''}".strip()


def _default(param: Any) -> str:
    if isinstance(param.show_default, str):
        return param.show_default
    if param.default is True:
        return f"`{param.opts[0]}`"
    return str(param.default) if param.show_default and param.default else ""


def pytest_options() -> str:
    rows = []

    def addoption(flag: str, help: str, metavar: str = "", **_: Any) -> None:
        if help != "==SUPPRESS==":
            rows.append([f"`{f'{flag} {metavar}'.strip()}`", help])

    parser = SimpleNamespace(getgroup=lambda *_: SimpleNamespace(addoption=addoption))
    gradient_harness_plugin.pytest_addoption(parser)
    return table(["option", "meaning"], rows)
