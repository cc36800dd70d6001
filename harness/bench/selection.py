"""Which ops, cases and dtypes a bench run covers."""

from collections.abc import Sequence
from pathlib import Path

from harness.backends.loading import implementation, import_file
from harness.bench.jobs import Bench, Job
from harness.bench.sizes import COMMON_OPS, model_sized_cases
from harness.model.case import CaseSet, Invalid
from harness.model.errors import UsageError, unknown_name


def select(
    bench: Bench, ops: Sequence[str], dtypes: Sequence[str], case_file: Path | None, everything: bool
) -> tuple[list[Job], list[str]]:
    """The jobs, and remarks on what was left out."""
    backend, remarks = bench.backend, []
    case_sets = _cases_in(case_file) if case_file else list(model_sized_cases().values())
    sized = {case_set.op.name for case_set in case_sets}
    for name in ops:
        if name not in sized and name not in backend.ops:
            raise unknown_name("op", name, sized)
        if name not in sized:
            raise UsageError(f"there is no case to time {name} on: give a file with one to --cases")
        if implementation(backend, name) is None:
            raise UsageError(f"backend {backend.name} does not list {name}")
    names = set(ops) or {name for name in sized if implementation(backend, name) is not None}
    if not (ops or case_file):
        if unsized := sorted(set(backend.ops) - sized):
            remarks.append(f"Not in the catalogue, so not timed without --cases: {', '.join(unsized)}.")
        if not everything and len(names) > len(COMMON_OPS) and (common := names.intersection(COMMON_OPS)):
            remarks.append(
                f"These are {len(common)} common ops of {len(names)}; --all or --op times the others."
            )
            names = common
    jobs = [
        Job(bench, case_set, name, dtype)
        for case_set in sorted(case_sets, key=lambda case_set: case_set.op.name)
        if case_set.op.name in names
        for name, case in case_set.cases.items()
        if not isinstance(case, Invalid)
        for dtype in _dtypes(case_set.dtypes(name), dtypes)
    ]
    if untimed := sorted(names - {job.op for job in jobs}):
        remarks.append(f"No case in {' or '.join(dtypes) or 'any dtype'}: {', '.join(untimed)}.")
    if not jobs:
        raise UsageError(" ".join([f"there is nothing to time on {backend.name}.", *remarks]))
    return jobs, remarks


def _dtypes(offered: Sequence[str], asked: Sequence[str]) -> Sequence[str]:
    if asked:
        return [dtype for dtype in offered if dtype in asked]
    return ["float32"] if "float32" in offered else offered[:1]


def _cases_in(path: Path) -> list[CaseSet]:
    found = [value for value in vars(import_file(path)).values() if isinstance(value, CaseSet)]
    if not found:
        raise UsageError(f"{path} holds no cases: assign `harness.cases(op, ...)` to a name in it")
    return found
