"""Names in a backend or a known-issues file that match nothing, and so would do nothing in silence."""

import difflib
import importlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from harness.model.case import CaseSet
from harness.model.errors import UsageError
from harness.reference import catalogue_ops
from harness.suite.targets import Target

# A name this like another is a typo. One less alike may be an op whose case file was not given.
_ALIKE = 0.8
# An entry may be for a device that this host lacks.
_DEVICES = ("cpu", "cuda", "mps", "xpu")


def unmatched(targets: Collection[Target], collected: Mapping[str, set[str]]) -> dict[str, str]:
    """What names nothing in this run, and why. `collected` has the cases of each op. A typo is an error."""
    ops = {*collected, *catalogue_ops()}
    listed = {name for target in targets for name in target.backend.ops}
    notes = {}
    for target in targets:
        backend = target.backend
        for name in backend.ops.keys() - ops:
            # An op that is listed beside the one that it resembles is a variant of it.
            _refuse_typo(f"backend {target.spec} lists the op", name, ops - backend.ops.keys())
        for table in ("precision", "slack", "pinned_errors"):
            for name in {*getattr(backend, table)} - ops - listed:
                _refuse_typo(f"`{table}` of backend {target.spec} names the op", name, backend.ops)
        for issue in target.known.entries:
            where, versions = f"the known issue at {issue.place}", backend.versions()
            for package in issue.versions.keys() - versions.keys():
                _refuse_typo(f"{where} needs a version of", package, versions)
            named = [op for op in collected if any(fnmatchcase(op, glob) for glob in issue.op)]
            missing = list(_matching_nothing(f"{where} names the op", issue.op, ops | listed))
            devices = [name.lower() for name in (*_DEVICES, *backend.devices, *target.devices)]
            kinds = [pattern.lower().partition(":")[0] for pattern in issue.device]
            missing += _matching_nothing(
                f"{where} names the device", kinds, {name.partition(":")[0] for name in devices}
            )
            if named:
                cases = {case for op in named for case in collected[op]}
                if not all(_matches(pattern, cases) for pattern in issue.case):
                    cases |= _catalogue_cases(issue.op)
                missing += _matching_nothing(f"{where} names the case", issue.case, cases)
            if missing:
                notes[where] = f"nothing here is called {' or '.join(map(repr, missing))}"
    return notes


def _matches(pattern: str, names: Collection[str]) -> bool:
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def _matching_nothing(what: str, patterns: Iterable[str], names: Collection[str]) -> Iterator[str]:
    for pattern in patterns:
        if not _matches(pattern, names):
            _refuse_typo(what, pattern, names)
            yield pattern


def _refuse_typo(what: str, name: str, names: Iterable[str]) -> None:
    by_lower_case = {known.lower(): known for known in names}
    # Two letters swapped in a short name leave it less alike than any typo in a long one.
    alike = min(_ALIKE, 1 - 1 / max(len(name), 4))
    for nearest in difflib.get_close_matches(name.lower(), by_lower_case, 1, alike):
        # A longer name that holds another, as add_rms_norm does, is meant.
        if nearest not in name or len(name) == len(nearest) + 1:
            raise UsageError(
                f"{what} {name!r}, which does not exist: did you mean {by_lower_case[nearest]!r}?"
            )


def _catalogue_cases(patterns: Collection[str]) -> set[str]:
    """For a run on other case files than the catalogue's."""
    ops = [op for name, op in catalogue_ops().items() if any(fnmatchcase(name, glob) for glob in patterns)]
    modules = {importlib.import_module(f"harness.catalogue.{op.family}") for op in ops}
    values = [value for module in modules for value in vars(module).values()]
    return {case for value in values if isinstance(value, CaseSet) for case in value.cases}
