"""Known-issues files: reading them, applying them to results, and drafting new entries."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from harness.backends.protocol import Backend
from harness.helpers.saving import write_atomically
from harness.model.dtypes import DTYPES
from harness.model.errors import UsageError, unknown_name
from harness.model.result import Result
from harness.model.settings import CHECKS
from harness.model.toml_files import read_toml

FORMAT = 1
_PATTERN_KEYS = ("op", "case", "dtype", "check", "device")
_FLAG_KEYS = ("crashes", "intermittent")
_NOTE = "known issue: "


@dataclass(frozen=True, eq=False)
class Issue:
    op: tuple[str, ...]
    case: tuple[str, ...]
    dtype: tuple[str, ...]
    check: tuple[str, ...]
    device: tuple[str, ...]
    versions: dict[str, SpecifierSet]
    crashes: bool
    intermittent: bool
    # The reason, and where the entry is.
    label: str

    def names(self, op: str, case: str, dtype: str, device: str) -> bool:
        return (
            _matches(op, self.op)
            and _matches(case, self.case)
            and _matches(dtype, self.dtype)
            and (_matches(device, self.device) or _matches(device.partition(":")[0], self.device))
        )

    def holds_for(self, versions: Mapping[str, str]) -> bool:
        try:
            return all(
                package in versions and wanted.contains(versions[package], prereleases=True)
                for package, wanted in self.versions.items()
            )
        except InvalidVersion:
            return False


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class KnownIssues:
    """The entries that hold for one backend at its installed versions."""

    def __init__(self, backend: Backend, extra_files: Iterable[Path] = ()) -> None:
        files = [*_own_file(backend), *extra_files]
        self.files = list({file.resolve(): file for file in files}.values())
        versions = backend.versions()
        self._issues = [issue for file in self.files for issue in read(file) if issue.holds_for(versions)]
        self._by_op: dict[str, list[Issue]] = {}

    def naming(self, op: str, case: str, dtype: str, device: str) -> list[Issue]:
        if op not in self._by_op:
            self._by_op[op] = [issue for issue in self._issues if _matches(op, issue.op)]
        return [issue for issue in self._by_op[op] if issue.names(op, case, dtype, device)]


def _own_file(backend: Backend) -> list[Path]:
    """A relative `known_issues` lies beside the class that declares it."""
    if backend.known_issues is None:
        return []
    owner = next((kind for kind in type(backend).__mro__ if vars(kind).get("known_issues")), type(backend))
    return [Path(inspect.getfile(owner)).parent / backend.known_issues]


def apply(issues: Sequence[Issue], result: Result) -> None:
    """Make `result` known if `issues` name every check that failed, and flag an entry that did not fail."""
    unexplained = {name for name, outcome in result.checks.items() if outcome.status == "failed"}
    confirmed = []
    for issue in issues:
        named = {name: each.status for name, each in result.checks.items() if _matches(name, issue.check)}
        if "failed" in named.values():
            confirmed.append(issue)
            unexplained -= set(named)
        elif "passed" in named.values() and not issue.intermittent:
            result.stale = issue.label
    result.notes += [_NOTE + issue.label for issue in confirmed]
    if result.status == "failed" and confirmed and not unexplained:
        result.status = "known"
        result.message = "\n  ".join([*(issue.label for issue in confirmed), result.message])


def settle_stale(results: Sequence[Result]) -> None:
    """An entry that names several items is stale only if none of them fails."""
    confirmed = {(result.backend, note) for result in results for note in result.notes}
    for result in results:
        if result.stale and (result.backend, _NOTE + result.stale) in confirmed:
            result.stale = None


def read(path: Path) -> list[Issue]:
    where = f"known-issues file {path}"
    document = read_toml(path, where)
    if document.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{where} has format {document['format']!r}; this version reads format {FORMAT}")
    for key in document.keys() - {"format", "issue"}:
        raise UsageError(f"{where}: {unknown_name('key', key, ['format', 'issue'])}")
    entries = document.get("issue", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{where}: each entry must start with [[issue]]")
    issues = []
    for number, entry in enumerate(entries, 1):
        try:
            issues.append(_parse(entry, f"{path.name}, entry {number}"))
        except UsageError as error:
            raise UsageError(f"{where}, entry {number}: {error}") from None
    return issues


def _parse(entry: dict[str, Any], place: str) -> Issue:
    keys = (*_PATTERN_KEYS, *_FLAG_KEYS, "versions", "reason")
    for key in entry:
        if key not in keys:
            raise unknown_name("key", key, keys)
    reason = entry.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError("it has no reason; give the wrong and the right value")
    for key in _FLAG_KEYS:
        if not isinstance(entry.get(key, False), bool):
            raise UsageError(f"`{key}` must be true or false")
    return Issue(
        op=_patterns("op", entry.get("op")),
        case=_patterns("case", entry.get("case")),
        dtype=_patterns("dtype", entry.get("dtype"), tuple(DTYPES)),
        check=_patterns("check", entry.get("check"), CHECKS),
        device=_patterns("device", entry.get("device", "*")),
        versions=_specifiers(entry.get("versions", {})),
        crashes=entry.get("crashes", False),
        intermittent=entry.get("intermittent", False),
        label=f"{reason.strip()} ({place})",
    )


def _patterns(key: str, value: Any, choices: Sequence[str] = ()) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value
    if not patterns or not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise UsageError(f'it needs `{key}`: a string or a list of strings, where "*" matches anything')
    for pattern in patterns:
        if choices and not any(fnmatchcase(choice, pattern) for choice in choices):
            raise unknown_name(key, pattern, choices)
    return tuple(patterns)


def _specifiers(versions: Any) -> dict[str, SpecifierSet]:
    advice = '`versions` must look like { torch = "<2.15" }'
    if not isinstance(versions, dict) or not all(isinstance(each, str) for each in versions.values()):
        raise UsageError(advice)
    try:
        return {package: SpecifierSet(wanted) for package, wanted in versions.items()}
    except InvalidSpecifier as error:
        raise UsageError(f"{advice}: {error}") from None


def write_draft(path: Path, results: Iterable[Result]) -> int:
    """Add to `path` the drafted entries that it lacks, and return how many those were."""
    text = read_draft(path)
    entries = [entry for entry in draft(results) if _identity(entry) not in text]
    if entries:
        text = (text or f"format = {FORMAT}\n") + "".join(entries)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, lambda file: file.write(text.encode()))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return len(entries)


def read_draft(path: Path) -> str:
    """The text that drafts are added to. Its entries may still lack reasons, but no other file will do."""
    if not path.exists():
        return ""
    if read_toml(path, f"known-issues file {path}").keys() - {"format", "issue"}:
        raise UsageError(f"{path} is not a known-issues file, so no draft is added to it")
    return path.read_text(encoding="utf-8")


def _identity(entry: str) -> str:
    return entry[entry.rindex("\n[[issue]]") : entry.rindex("reason = ")]


def draft(results: Iterable[Result]) -> list[str]:
    """An entry for each failing case, with the reason left empty: the file is refused until it is given."""
    groups: dict[tuple[str, str, str, tuple[str, ...]], list[Result]] = {}
    for result in results:
        if result.status in ("failed", "crashed"):
            failing = tuple(name for name, outcome in result.checks.items() if outcome.status == "failed")
            checks = failing if result.status == "failed" else ()
            groups.setdefault((result.op, result.case, result.device, checks), []).append(result)
    entries = []
    for (op, case, device, checks), group in groups.items():
        dtypes = list(dict.fromkeys(result.dtype for result in group))
        fields = {"op": op, "case": case, "dtype": dtypes, "check": checks or "*", "device": device}
        fields = fields | ({} if checks else {"crashes": True}) | {"reason": ""}  # type: ignore
        comments = ["".join(filter(str.isprintable, line)) for line in group[0].message.splitlines()[:3]]
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()]
        entries.append("\n".join(["", *(f"# {line}" for line in comments), "[[issue]]", *lines, ""]))
    return entries
