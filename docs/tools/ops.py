"""The catalogue's ops, by family."""

import importlib
import pkgutil

from docs.tools.markdown import call, table
from harness import catalogue
from harness.model.case import CaseSet
from harness.model.dtypes import COMPLEX, FLOATS, INTEGERS
from harness.model.op import Op

DTYPE_GROUPS = {"floats": FLOATS, "complex": COMPLEX, "integers": INTEGERS}


def ops() -> str:
    case_sets = [
        value
        for module in pkgutil.iter_modules(catalogue.__path__)
        for value in vars(importlib.import_module(f"{catalogue.__name__}.{module.name}")).values()
        if isinstance(value, CaseSet)
    ]
    counts = {case_set.op: len(case_set.cases) for case_set in case_sets}
    differentiable = sum(op.differentiable for op in counts)
    cases = sum(counts.values())
    parts = [f"There are {len(counts)} ops, {differentiable} of them differentiable, and {cases:,} cases."]
    for family in sorted({op.family for op in counts}):
        members = sorted((op for op in counts if op.family == family), key=lambda op: op.name)
        about = importlib.import_module(f"harness.reference.{family}").__doc__ or ""
        rows = [_row(op, counts[op]) for op in members]
        parts += [
            f"## {family}",
            " ".join(about.split()),
            table(["op", "dtypes", "gradient", "cases", "notes"], rows),
        ]
    return "\n\n".join(parts)


def _row(op: Op, cases: int) -> list[object]:
    groups = {name: members for name, members in DTYPE_GROUPS.items() if set(members) <= set(op.dtypes)}
    rest = [dtype for dtype in op.dtypes if not any(dtype in members for members in groups.values())]
    gradient = "yes" if op.differentiable else "no"
    return [
        f"`{call(op.name, op.signature)}`",
        ", ".join([*groups, *rest]),
        gradient,
        cases,
        op.__doc__ or "",
    ]
