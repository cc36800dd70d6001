"""results.json: the record of a run, from which every other report is rendered."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.model.errors import UsageError, one_line
from harness.model.result import STATUSES, Result
from harness.report.entry_text import completed_entries

FORMAT = 1
NAME = "results.json"

_OPTIONAL_TEXT = (str, type(None))
_OPTIONAL_NUMBER = (int, float, type(None))
_RESULT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("id", "op", "case", "dtype", "backend", "device", "status", "message"), str),
    **dict.fromkeys(("saved", "replay", "hint", "group", "stale"), _OPTIONAL_TEXT),
    **dict.fromkeys(("notes", "warnings", "symptoms", "vague_entries", "shapes_only"), list),
    "heatmap": (dict, type(None)),
    "seconds": (int, float),
}
_OUTCOME_TYPES: dict[str, Any] = {
    **dict.fromkeys(("status", "message"), str),
    **dict.fromkeys(("margin", "sensitivity", "blind_share"), _OPTIONAL_NUMBER),
    **dict.fromkeys(("refused", "not_checked", "excused"), dict),
    "allowances": list,
}
_RECORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("environment", "not_run", "code", "required"), dict),
    "partial": bool,
    "gaps": list,
    "finished": str,
}


@dataclass
class RunRecord:
    environment: dict[str, Any]
    results: list[Result]
    # Whether the results fall short of the run that was asked for.
    partial: bool = False
    # (I, N), from 1.
    shard: tuple[int, int] | None = None
    # What was left out, such as a device, and why.
    not_run: dict[str, str] = field(default_factory=dict)
    # Why a merged record is partial, a sentence each.
    gaps: list[str] = field(default_factory=list)
    # When the run ended, in ISO 8601.
    finished: str = ""
    # For a shard: the digest of each file of code, which its fellows must share.
    code: dict[str, str] = field(default_factory=dict)
    # By backend: the ops that the user named or wrote, each of which needs compared numbers.
    required: dict[str, list[str]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "environment": self.environment,
            "partial": self.partial,
            "shard": self.shard and list(self.shard),
            "not_run": self.not_run,
            "gaps": self.gaps,
            **{key: value for key in ("finished", "code", "required") if (value := getattr(self, key))},
            "results": [result.to_json() for result in self.results],
        }


def excused_unseen(result: Result) -> bool:
    """Whether an earlier release called it known by an entry that would have excused any failure."""
    return any(note.startswith("its known-issues entry has no `symptoms`") for note in result.notes)


def render(record: RunRecord) -> str:
    """The file's text, with one result to a line so that grep and diff work on it."""
    document = record.to_json()
    lines = ",\n".join(map(strict_json, document.pop("results")))
    return f'{strict_json(document)[:-1]}, "results": [\n{lines}\n]}}\n'


def strict_json(value: Any) -> str:
    """ASCII JSON that any parser takes: a number that is not finite becomes null."""
    try:
        return json.dumps(value, allow_nan=False, default=str)
    except ValueError:
        return json.dumps(_parse(json.dumps(value, default=str)))


def read(path: Path | str) -> RunRecord:
    """Read a results file, or the one in an output folder."""
    path = locate(path)
    try:
        # As bytes, so that json sees a byte-order mark or UTF-16 for what it is.
        document = _parse(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is cut short, or is not JSON ({one_line(error)})") from None
    return from_json(document, str(path))


def locate(path: Path | str) -> Path:
    return Path(path) / NAME if Path(path).is_dir() else Path(path)


def locate_all(path: Path) -> list[Path]:
    """A folder with no results file of its own stands for all below it, as downloaded CI artifacts do."""
    if not path.is_dir() or (path / NAME).exists():
        return [locate(path)]
    found = sorted(each for each in path.glob(f"**/{NAME}") if not each.parent.name.startswith("."))
    if not found:
        raise UsageError(f"there is no {NAME} in or below {path}")
    return found


def from_json(document: Any, source: str = "the record") -> RunRecord:
    if not isinstance(document, dict) or "format" not in document or "results" not in document:
        raise UsageError(f'{source} is not a results file of the harness: it lacks "format" or "results"')
    if document["format"] != FORMAT:
        raise UsageError(
            f"{source} has format {document['format']!r}, and this harness reads format {FORMAT}"
        )
    place = "at its top level"
    try:
        record = RunRecord(**_known_keys({"environment": {}} | document), results=[])
        _require_types(record, _RECORD_TYPES)
        _require_text([*record.gaps, *record.not_run.values(), *record.code.values()])
        for ops in record.required.values():
            if not isinstance(ops, list):
                raise TypeError(f'"required" cannot hold {ops!r:.60}')
            _require_text(ops)
        record.shard = _shard(document.get("shard"))
        if not isinstance(document["results"], list):
            raise TypeError('"results" is not a list')
        for number, entry in enumerate(document["results"], 1):
            place = f"in result {number}"
            record.results.append(_result(entry))
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{source} is malformed {place}: {error}") from None
    return record


def _parse(text: str | bytes) -> Any:
    return json.loads(text, parse_constant=lambda _: None)


def _known_keys(document: dict[str, Any]) -> dict[str, Any]:
    return {key: document[key] for key in _RECORD_TYPES if key in document}


def _shard(stored: Any) -> tuple[int, int] | None:
    match stored:
        case None:
            return None
        case [int(index), int(count)] if 1 <= index <= count:
            return index, count
    raise ValueError(f'"shard" is {stored!r}, not [I, N] with I from 1 to N')


def _result(entry: Any) -> Result:
    if not isinstance(entry, dict):
        raise TypeError("it is not an object")
    for key in ("id", "op", "dtype", "backend", "device", "status", "checks"):
        if key not in entry:
            raise ValueError(f'"{key}" is missing')
    if not isinstance(entry["checks"], dict):
        raise TypeError('"checks" is not an object')
    result = Result.from_json(entry)
    _require_types(result, _RESULT_TYPES)
    _require_text([*result.notes, *result.warnings, *result.shapes_only])
    for outcome in result.checks.values():
        _require_types(outcome, _OUTCOME_TYPES)
        _require_text(outcome.allowances)
    if not all(isinstance(each, dict) for each in result.symptoms):
        raise TypeError("a symptom is not an object")
    try:
        completed_entries([result])
    except (LookupError, ArithmeticError):
        raise TypeError('"vague_entries" lacks a key, or has a size that is no size') from None
    if result.status not in STATUSES:
        raise ValueError(f"its status {result.status!r} is not one of {', '.join(STATUSES)}")
    return result


def _require_types(owner: Any, types: dict[str, Any]) -> None:
    for name, expected in types.items():
        if not isinstance(getattr(owner, name), expected):
            raise TypeError(f'"{name}" cannot be {getattr(owner, name)!r:.60}')


def _require_text(values: list[Any]) -> None:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"{value!r:.60} stands where text is expected")
