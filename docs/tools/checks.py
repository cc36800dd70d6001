"""The checks, their variants, and the allowances."""

import ast
import inspect
from collections.abc import Mapping
from itertools import pairwise

from docs.tools.markdown import summary, table
from harness import engine
from harness.model import allowances as declared
from harness.model.settings import CHECKS, LEVELS
from harness.task_files import values
from harness.variants.variant import Variant


def checks() -> str:
    def row(name: str) -> list[str]:
        about = summary(engine.check_named(name).__doc__).removeprefix(f"`{name}`: ")
        level = next((level for level, names in LEVELS.items() if name in names), "none")
        return [f"[`{name}`](#{name})" if engine.variants_of(name) else f"`{name}`", about, level]

    return table(["check", "compares", "from level"], map(row, CHECKS))


def variants(check: str) -> str:
    return _variants(engine.variants_of(check))


def task_variants() -> str:
    return _variants(values.VARIANTS)


def _variants(by_name: Mapping[str, Variant]) -> str:
    if missing := [name for name, variant in by_name.items() if not variant.doc]:
        raise ValueError(f"these variants need a docstring or a `doc`: {', '.join(missing)}")
    return table(
        ["variant", "what it tries"],
        ([f"`{name}`", summary(variant.doc)] for name, variant in by_name.items()),
    )


def allowances() -> str:
    """A table for each comment in their module, with the docstring that follows each allowance."""
    source = inspect.getsource(declared)
    lines, groups = source.splitlines(), dict[str, list[list[str]]]()
    for node, following in pairwise([*ast.parse(source).body, None]):
        allowance = isinstance(node, ast.Assign) and getattr(declared, ast.unparse(node.targets[0]))
        if not isinstance(allowance, declared.Allowance):
            continue
        if not isinstance(following, ast.Expr):
            raise ValueError(f"the allowance {allowance.name} needs a docstring")
        if (above := lines[node.lineno - 2]).startswith("# "):
            rows = groups[above.strip("# .")] = []
        grants = ast.literal_eval(following.value).format(size=f"{allowance.size:g}")
        rows.append([f"`{allowance.name}`", grants, f"{allowance.reason[0].upper()}{allowance.reason[1:]}."])
    head = ["allowance", "lets through", "why"]
    return "\n\n".join(f"## {title}\n\n{table(head, rows)}" for title, rows in groups.items())
