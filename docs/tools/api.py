"""Functions and classes, from their signatures, docstrings and the comments above their fields."""

import inspect
import pkgutil
import re
import textwrap
from typing import Any

from docs.tools.markdown import call, prose, summary, table


def entries(*names: str) -> str:
    """On the site, mkdocstrings renders what lies between the two comments: see hooks.py."""
    parts = []
    for name in names:
        thing = _found(name)
        text, _, arguments = inspect.cleandoc(thing.__doc__).partition("\n\nArgs:\n")
        parts += [f"### {name.rpartition('.')[2]}", f"<!-- ::: {thing.__module__}.{thing.__qualname__} -->"]
        if inspect.isfunction(thing):
            signature = textwrap.fill(call(name, inspect.signature(thing)), 100, subsequent_indent="    ")
            parts.append(f"```text\n{signature}\n```")
        parts.append(prose(text))
        if rows := re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE):
            parts.append(table(["argument", "meaning"], ([f"`{name}`", about] for name, about in rows)))
        parts.append("<!-- /::: -->")
    return "\n\n".join(parts)


def summaries(*names: str) -> str:
    """One row for each, with its whole docstring."""

    def row(name: str, thing: Any) -> list[str]:
        spelling = call(name, inspect.signature(thing)) if inspect.isfunction(thing) else name
        return [f"`{spelling}`", thing.__doc__]

    return table(["name", "meaning"], (row(name, _found(name)) for name in names))


def members(owner: str, *names: str) -> str:
    return table(["member", "meaning"], (_member(_found(owner), name) for name in names))


def _member(owner: type, name: str) -> list[str]:
    member = inspect.getattr_static(owner, name, None)
    if inspect.isfunction(member) or isinstance(member, staticmethod):
        method = getattr(owner, name)
        return [f"`{call(name, inspect.signature(method))}`", method.__doc__]
    if isinstance(member, property):
        return [f"`{name}`", summary(member.__doc__)]
    if not (
        comment := re.search(rf"((?:^    # .*\n)+)    {name}[: ]", inspect.getsource(owner), re.MULTILINE)
    ):
        raise ValueError(f"{owner.__name__}.{name} needs a comment above it")
    return [f"`{name}`", comment[1].replace("    # ", "")]


def _found(name: str) -> Any:
    """`name` is relative to the package."""
    return pkgutil.resolve_name(f"harness.{name}" if "." in name else f"harness:{name}")
