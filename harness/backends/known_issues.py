"""Known-issues files: reading them, and applying them to results."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion
from pydantic import AfterValidator, BeforeValidator, Field

from harness.backends import hardware
from harness.backends.protocol import Backend
from harness.backends.symptoms import Pin, Symptom, failed_checks, in_words, symptoms_of
from harness.model.dtypes import DTYPES
from harness.model.errors import UsageError, unknown_name
from harness.model.failure import Failure
from harness.model.result import Outcome, Result
from harness.model.schemas import validated
from harness.model.settings import CHECKS, LEVELS
from harness.model.toml_files import read_toml

FORMAT = 2
_REQUIRED = ("op", "case", "dtype", "check")
_KEYS = (*_REQUIRED, "device", "hardware", "versions", "crashes", "intermittent", "symptoms", "reason")
_NOTE = "known issue: "

Flag = Annotated[bool, "true or false"]
Patterns = Annotated[
    Sequence[str],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(tuple),
    'a string or a list of strings, where "*" matches anything',
]
Specifiers = Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))]
Versions = Annotated[dict[str, Specifiers], 'like { torch = "<2.15" }']
Symptoms = Annotated[
    Sequence[dict[str, Any]], Field(min_length=1), 'like [{ tensor = "output", kind = "value", size = 0.01 }]'
]


@dataclass(frozen=True, eq=False, kw_only=True)
class Issue:
    op: Patterns
    case: Patterns
    dtype: Patterns
    check: Patterns
    device: Patterns = ("*",)
    # Empty for any machine.
    hardware: Patterns = ()
    versions: Versions = field(default_factory=dict)
    crashes: Flag = False
    intermittent: Flag = False
    symptoms: Symptoms = ()
    reason: str
    pins: tuple[Pin, ...]
    # The file, and the entry's number in it.
    place: str
    # The entry as it was read, less the symptoms that are too vague to excuse anything.
    table: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.reason} ({self.place})"

    @property
    def note(self) -> str:
        """What a result that confirms it carries."""
        return _NOTE + self.label

    def names_check(self, check: str) -> bool:
        return _matches(check, self.check)

    def covers(self, symptom: Symptom) -> bool:
        """Whether it may mean `symptom`. Only an entry that describes it excuses it."""
        return not self.pins or any(pin.covers(symptom) for pin in self.pins)

    def describes(self, symptom: Symptom) -> bool:
        return any(pin.describes(symptom) for pin in self.pins)

    def crashes_in(self, checks: Sequence[str]) -> bool:
        """A crash that only the thorough level meets leaves the item to run at the others."""
        wanted = {*checks, *LEVELS["standard"]}
        return self.crashes and any(map(self.names_check, wanted))

    def fits_hardware(self, device: str) -> bool:
        wanted = [pattern.lower() for pattern in self.hardware]
        return not wanted or any(_matches(name.lower(), wanted) for name in hardware.names(device))

    def fits_device(self, device: str) -> bool:
        wanted = [pattern.lower() for pattern in self.device]
        return any(_matches(name.lower(), wanted) for name in (device, device.partition(":")[0]))

    def names(self, op: str, case: str, dtype: str) -> bool:
        return _matches(case, self.case) and _matches(dtype, self.dtype) and _matches(op, self.op)

    def holds_for(self, versions: Mapping[str, str]) -> bool:
        try:
            return all(
                package in versions and SpecifierSet(wanted).contains(versions[package], prereleases=True)
                for package, wanted in self.versions.items()
            )
        except InvalidVersion:
            return False


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any(map(partial(fnmatchcase, name), filterfalse(str.isidentifier, patterns)))


class KnownIssues:
    """The entries of one backend's files."""

    def __init__(self, backend: Backend, extra_files: Iterable[Path] = ()) -> None:
        files = [*_own_file(backend), *extra_files]
        self.files = list({file.resolve(): file for file in files}.values())
        self.entries = [issue for file in self.files for issue in read(file)]
        self._versions = backend.versions()
        self._by_op: dict[str, list[Issue]] = {}

    def naming(self, op: str, case: str, dtype: str, device: str) -> list[Issue]:
        return [issue for issue in self._named(op, case, dtype) if not self._obstacle(issue, device)]

    def near_misses(self, op: str, case: str, dtype: str, device: str) -> list[str]:
        """Why each entry that names the item for another device, hardware or version does not hold."""
        obstacles = ((issue, self._obstacle(issue, device)) for issue in self._named(op, case, dtype))
        return [f"the known issue at {issue.place} is only for {what}" for issue, what in obstacles if what]

    def _named(self, op: str, case: str, dtype: str) -> list[Issue]:
        if op not in self._by_op:
            self._by_op[op] = [issue for issue in self.entries if _matches(op, issue.op)]
        return [issue for issue in self._by_op[op] if issue.names(op, case, dtype)]

    def _obstacle(self, issue: Issue, device: str) -> str | None:
        if not issue.fits_device(device):
            return f"the device {' or '.join(map(repr, issue.device))}, not {device!r}"
        if not issue.holds_for(self._versions):
            return " and ".join(f"{package} {wanted}" for package, wanted in issue.versions.items())
        if not issue.fits_hardware(device):
            return f"the hardware {' or '.join(map(repr, issue.hardware))}"
        return None


def _own_file(backend: Backend) -> list[Path]:
    """A relative `known_issues` lies beside the class that declares it."""
    if backend.known_issues is None:
        return []
    owner = next((kind for kind in type(backend).__mro__ if vars(kind).get("known_issues")), type(backend))
    return [Path(inspect.getfile(owner)).parent / backend.known_issues]


def apply(issues: Sequence[Issue], result: Result, hidden: Sequence[tuple[str, Outcome]] = ()) -> None:
    """Make `result` known if `issues` describe every symptom, and flag an entry that did not fail.

    `hidden` are the failures, each with its check, that show only once those in `result` are set aside.
    """
    failures = [*failed_checks(result), *hidden]
    confirmed, uncovered = [], []
    undescribed: dict[Issue, list[Symptom]] = {}
    for check, outcome in failures:
        naming = [issue for issue in issues if issue.names_check(check)]
        seen, new = symptoms_of(check, outcome, failures), []
        confirmed += [issue for issue in naming if not seen or any(map(issue.covers, seen))]
        for symptom in seen:
            covering = [issue for issue in naming if issue.covers(symptom)]
            if not covering:
                new.append(symptom)
            elif not any(issue.describes(symptom) for issue in covering):
                undescribed.setdefault(covering[0], []).append(symptom)
        if new or not naming:
            uncovered.append((check, outcome, new))
    for issue in issues:
        if _no_longer_fails(issue, result):
            result.stale = issue.label
    confirmed = list(dict.fromkeys(confirmed))
    result.notes += [issue.note for issue in confirmed]
    if result.status != "failed":
        return
    for check, outcome, new in uncovered:
        if pinned := [
            issue for issue in issues if issue.pins and (issue in confirmed or issue.names_check(check))
        ]:
            what = "; ".join(map(in_words, new)) or f"{check} fails"
            result.remark(f"not the known issue at {pinned[0].place}: {what}")
        if outcome is not result.checks.get(check):
            result.remark(f"behind that, {outcome.message}")
    if uncovered:
        return
    for issue, symptoms in undescribed.items():
        result.vague_entries.append({"place": issue.place, "entry": issue.table, "symptoms": symptoms})
        result.remark(f"the known issue at {issue.place} excuses this only once it has its `symptoms`")
    if not undescribed:
        result.fail(
            Failure(confirmed[0].label, [*(issue.label for issue in confirmed[1:]), result.message]), "known"
        )


def _no_longer_fails(issue: Issue, result: Result) -> bool:
    statuses = {outcome.status for name, outcome in result.checks.items() if issue.names_check(name)}
    # A crash or a variant may lie in any check that its entry names, so a run without one cannot tell.
    by_variant = any(pin.variant for pin in issue.pins)
    named = set(filter(issue.names_check, LEVELS["thorough" if by_variant else "standard"]))
    unrun = named - {"forms", "errors", *result.checks}
    if issue.intermittent or ((issue.crashes or by_variant) and unrun and "errors" not in result.checks):
        return False
    return "passed" in statuses and "failed" not in statuses


def settle_stale(results: Sequence[Result]) -> None:
    """An entry that names several items is stale only if none of them fails."""
    confirmed = {(result.backend, note) for result in results for note in result.notes}
    for result in results:
        if result.stale and (result.backend, _NOTE + result.stale) in confirmed:
            result.stale = None


def read(path: Path) -> list[Issue]:
    where = f"known-issues file {path}"
    document = read_toml(path, where)
    version = document.get("format", FORMAT)
    if version not in range(1, FORMAT + 1):
        raise UsageError(f"{where} has format {version!r}; this version reads formats up to {FORMAT}")
    for key in document.keys() - {"format", "issue"}:
        raise UsageError(f"{where}: {unknown_name('key', key, ['format', 'issue'])}")
    entries = document.get("issue", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UsageError(f"{where}: each entry must start with [[issue]]")
    issues = []
    for number, entry in enumerate(entries, 1):
        try:
            # `symptoms` are let in, so that a completed entry can be pasted where the old one was.
            if version == 1 and "hardware" in entry:
                raise UsageError("`hardware` needs `format = 2` at the top of the file")
            issues.append(_parse(entry, f"{path.name}, entry {number}"))
        except UsageError as error:
            raise UsageError(f"{where}, entry {number}: {error}") from None
    return issues


def _parse(entry: dict[str, Any], place: str) -> Issue:
    given = validated(Issue, entry, _REQUIRED, _KEYS)
    if not (reason := given.pop("reason", "").strip()):
        raise UsageError("it has no reason; give the wrong and the right value")
    for key, choices in (("dtype", DTYPES), ("check", CHECKS)):
        for pattern in given[key]:
            if not any(fnmatchcase(choice, pattern) for choice in choices):
                raise unknown_name(key, pattern, choices)
    symptoms = entry.get("symptoms", ())
    pins = tuple(map(Pin.parse, symptoms))
    specific = [symptom for symptom, pin in zip(symptoms, pins) if not pin.is_vague]
    return Issue(**given, reason=reason, pins=pins, place=place, table=entry | {"symptoms": specific})
