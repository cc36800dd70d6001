"""`harness list`: the ops that have cases."""

import inspect
import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.model.errors import UsageError

if TYPE_CHECKING:
    from harness.model.op import Op


def list_ops(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Your own case files, in place of the catalogue."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the ops, with their arguments and how many cases each has."""
    from harness.suite import case_files

    modules = map(case_files.load, case_files.find(paths or []).values())
    # One set of cases may be imported into several files.
    case_sets = {id(cases): cases for module in modules for cases in case_files.case_sets(module)}
    counts = Counter["Op"]()
    for case_set in case_sets.values():
        counts[case_set.op] += len(case_set.cases)
    if not counts:
        raise UsageError(f"there are no cases in {', '.join(paths or [])}")
    rows = [_row(op, counts[op]) for op in sorted(counts, key=lambda op: (op.family, op.name))]
    typer.echo(json.dumps(rows, indent=2) if as_json else _table(rows))


def _row(op: "Op", cases: int) -> dict[str, Any]:
    parameters = [part.replace(annotation=part.empty) for part in op.signature.parameters.values()]
    return {
        "op": op.name,
        "family": op.family,
        "differentiable": op.differentiable,
        "signature": f"{op.name}{inspect.Signature(parameters)}",
        "cases": cases,
    }


def _table(rows: list[dict[str, Any]]) -> str:
    width = max(len(name) for name in ["family", *(row["family"] for row in rows)])
    lines = [f"{'family':<{width}}  cases  gradient  op"]
    for row in rows:
        gradient = "yes" if row["differentiable"] else "no"
        lines.append(f"{row['family']:<{width}}  {row['cases']:>5}  {gradient:<8}  {row['signature']}")
    differentiable, cases = (sum(row[key] for row in rows) for key in ("differentiable", "cases"))
    return "\n".join([*lines, f"\nops: {len(rows)} ({differentiable} differentiable); cases: {cases:,}"])
