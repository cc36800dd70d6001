"""results.json: the record of a run, from which every other report is rendered."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.model.errors import UsageError, encodable, one_line
from harness.model.result import STATUSES, Outcome, Result
from harness.model.schemas import validated
from harness.report.entry_text import completed_entries
from harness.report.files import os_errors_as

FORMAT = 1
NAME = "results.json"
# The keys at the top level that are taken as they stand.
_PLAIN_KEYS = ("environment", "partial", "not_run", "gaps", "finished", "code", "required")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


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


def platform_versions() -> dict[str, Any]:
    """How the `environment` of every stored format starts."""
    return {"python": platform.python_version(), "platform": platform.platform()}


def render(record: RunRecord) -> str:
    """The file's text, with one result to a line so that grep and diff work on it."""
    head = {key: getattr(record, key) for key in ("environment", "partial", "shard", "not_run", "gaps")}
    head |= {key: value for key in ("finished", "code", "required") if (value := getattr(record, key))}
    lines = ",\n".join(map(dumps, record.results))
    return f'{strict_json({"format": FORMAT} | head)[:-1]}, "results": [\n{lines}\n]}}\n'


def dumps(result: Result) -> str:
    return strict_json(result.to_json())


def loads(text: str) -> Result:
    return Result.from_json(json.loads(text))


def strict_json(value: Any) -> str:
    """ASCII JSON that any parser takes: a number that is not finite becomes null, a lone surrogate text."""
    with suppress(ValueError):
        if "\\ud" not in (text := json.dumps(value, allow_nan=False, default=str)):
            return text
    text = json.dumps(value, default=str, ensure_ascii=False)
    return json.dumps(_parse(_SURROGATE.sub(lambda found: f"\\{encodable(found[0])}", text)))


def read(path: Path | str) -> RunRecord:
    """Read a results file, or the one in an output folder."""
    path = locate(path)
    with os_errors_as(f"cannot read {path}"):
        # As bytes, so that json sees a byte-order mark or UTF-16 for what it is.
        data = path.read_bytes()
    try:
        document = _parse(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is cut short, or is not JSON ({one_line(error)})") from None
    return from_json(document, str(path))


def locate(path: Path | str) -> Path:
    return Path(path) / NAME if Path(path).is_dir() else Path(path)


def locate_all(path: Path) -> list[Path]:
    """A folder with no results file of its own stands for all below it, as downloaded CI artifacts do."""
    if not path.is_dir() or (path / NAME).exists():
        return [locate(path)]
    found = sorted(file for file in path.glob(f"**/{NAME}") if not file.parent.name.startswith("."))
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
        stored = validated(RunRecord, {key: document[key] for key in _PLAIN_KEYS if key in document})
        record = RunRecord(stored.pop("environment", {}), [], **stored, shard=_shard(document.get("shard")))
        if not isinstance(document["results"], list):
            raise TypeError("`results` is not a list")
        for number, entry in enumerate(document["results"], 1):
            place = f"in result {number}"
            record.results.append(_result(entry))
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{source} is malformed {place}: {error}") from None
    return record


def _parse(text: str | bytes) -> Any:
    return json.loads(text, parse_constant=lambda _: None)


def _shard(stored: Any) -> tuple[int, int] | None:
    match stored:
        case None:
            return None
        case [int(index), int(count)] if 1 <= index <= count:
            return index, count
    raise ValueError(f"`shard` is {stored!r}, not [I, N] with I from 1 to N")


def _result(entry: Any) -> Result:
    if not isinstance(entry, dict):
        raise TypeError("it is not an object")
    validated(Result, entry | {"checks": {}}, required=("id", "op", "dtype", "backend", "device", "status"))
    if not isinstance(entry.get("checks"), dict):
        raise TypeError("`checks` is missing, or is not an object")
    for outcome in entry["checks"].values():
        validated(Outcome, outcome, required=["status"])
    result = Result.from_json(entry)
    try:
        completed_entries([result])
    except (LookupError, ArithmeticError):
        raise TypeError("`vague_entries` lacks a key, or has a size that is no size") from None
    if result.status not in STATUSES:
        raise ValueError(f"its status {result.status!r} is not one of {', '.join(STATUSES)}")
    return result
