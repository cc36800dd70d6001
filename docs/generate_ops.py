"""Writes docs/ops.md from the catalogue: `python docs/generate_ops.py`."""

import importlib
import inspect
import pkgutil
from pathlib import Path

from harness import catalogue
from harness.model.case import CaseSet
from harness.model.dtypes import COMPLEX, FLOATS, INTEGERS
from harness.model.op import Op

PAGE = Path(__file__).with_name("ops.md")
DTYPE_GROUPS = {"floats": FLOATS, "complex": COMPLEX, "integers": INTEGERS}
INTRODUCTION = """\
# Ops

The catalogue has {ops} ops, {differentiable} of them differentiable, and {cases} cases.
`harness list` prints them, and `harness run --op NAME` runs one.
This page is written by `python docs/generate_ops.py`.

An op has PyTorch's name and arguments wherever PyTorch has it. Your kernel gets the arguments before `*` by
position and the others by keyword; an argument that a case does not set is not passed.

As the `reference` of `harness.check`, an op also takes PyTorch's own spelling, such as `input` for `x`, or
`scaled_dot_product_attention(q, k, v, None, 0.0, True)`. A parameter that the op lacks, as it does
`dropout_p`, is taken only at the value at which it has no effect; any other is a `UsageError`.

Under dtypes, `floats` is float64, float32, float16 and bfloat16, `complex` is complex128 and complex64, and
`integers` is int64 and int32. The count of cases includes invalid input that a backend must refuse.
"""


def signature(op: Op) -> str:
    parameters = [each.replace(annotation=each.empty) for each in op.signature.parameters.values()]
    return f"{op.name}{inspect.Signature(parameters)}"


def dtypes(op: Op) -> str:
    groups = {name: members for name, members in DTYPE_GROUPS.items() if set(members) <= set(op.dtypes)}
    rest = [dtype for dtype in op.dtypes if not any(dtype in members for members in groups.values())]
    return ", ".join([*groups, *rest])


def described(thing: object) -> str:
    """Its docstring on one line, as a table's cell needs it."""
    return " ".join((thing.__doc__ or "").split()).replace("|", r"\|")


def page() -> str:
    case_sets = [
        value
        for module in pkgutil.iter_modules(catalogue.__path__)
        for value in vars(importlib.import_module(f"{catalogue.__name__}.{module.name}")).values()
        if isinstance(value, CaseSet)
    ]
    lines = [
        INTRODUCTION.format(
            ops=len(case_sets),
            differentiable=sum(each.op.differentiable for each in case_sets),
            cases=sum(len(each.cases) for each in case_sets),
        )
    ]
    for family in sorted({each.op.family for each in case_sets}):
        lines += [f"## {family}", "", described(importlib.import_module(f"harness.reference.{family}")), ""]
        lines += ["| op | dtypes | gradient | cases | notes |", "|---|---|---|---|---|"]
        for each in sorted(case_sets, key=lambda each: each.op.name):
            if each.op.family == family:
                gradient = "yes" if each.op.differentiable else "no"
                cells = (
                    f"`{signature(each.op)}`",
                    dtypes(each.op),
                    gradient,
                    len(each.cases),
                    described(each.op),
                )
                lines.append(f"| {' | '.join(map(str, cells))} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
