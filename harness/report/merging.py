"""One record from several, with whatever is missing or doubled put on that record."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from harness.model.result import Result
from harness.report.matrix import MARKS
from harness.report.results_file import RunRecord
from harness.report.text import counted, first_few

# Each record with the name by which the user knows it.
Sources = list[tuple[str, RunRecord]]

_MISSING = "missing"
_GRAVITY = {status: rank for rank, status in enumerate(MARKS)}


def merge(sources: Sources) -> RunRecord:
    """Of an item that several records hold, the gravest verdict is kept, so a rerun hides no failure."""
    records = [record for _, record in sources]
    results: dict[str, Result] = {}
    for record in records:
        for result in record.results:
            if result.id not in results or _mildness(result) < _mildness(results[result.id]):
                results[result.id] = result
    gaps = [*_unfinished(sources), *_missing_or_repeated(sources)]
    ran_on = {result.device.partition(":")[0] for result in results.values() if result.status != "skipped"}
    not_run = {
        device: why for record in records for device, why in record.not_run.items() if device not in ran_on
    }
    environment = merged_settings([record.environment for record in records])
    shard, code = (records[0].shard, records[0].code) if len(records) == 1 else (None, {})
    finished = max(record.finished for record in records)
    required = {
        backend: sorted({op for other in records for op in other.required.get(backend, ())})
        for record in records
        for backend in record.required
    }
    return RunRecord(
        environment, list(results.values()), bool(gaps), shard, not_run, gaps, finished, code, required
    )


def _mildness(result: Result) -> tuple[int, bool]:
    return _GRAVITY[result.status], bool(result.vague_entries)


def _unfinished(sources: Sources) -> Iterator[str]:
    for name, record in sources:
        if record.partial:
            # Which shards are missing is worked out afresh, since they may have been added now.
            stored = [gap for gap in record.gaps if not (record.shard and gap.endswith(_MISSING))]
            yield from stored if record.gaps else [f"the run that wrote {name} stopped before its end"]


def _missing_or_repeated(sources: Sources) -> Iterator[str]:
    # The shards of one run share their count and their options.
    runs: dict[tuple[int, str], dict[int, Sources]] = defaultdict(lambda: defaultdict(list))
    for name, record in sources:
        if record.shard:
            index, count = record.shard
            options = json.dumps(record.environment.get("options"), sort_keys=True)
            runs[count, options][index].append((name, record))
    for (count, _), shards in runs.items():
        fellow = next(iter(shards.values()))[0][0]
        run = f" of the run that wrote {fellow}" if len(runs) > 1 else ""
        absent = [f"{index}/{count}" for index in range(1, count + 1) if index not in shards]
        if len(absent) == 1:
            yield f"shard {absent[0]}{run} is {_MISSING}"
        elif absent:
            yield f"shards {first_few(absent, 12)}{run} are {_MISSING}"
        for index, copies in sorted(shards.items()):
            if len(copies) > 1:
                names = ", ".join(name for name, _ in copies)
                yield f"shard {index}/{count} is repeated: {names}"
        held = [{result.id for result in copies[0][1].results} for copies in shards.values()]
        if doubled := sum(map(len, held)) - len(set().union(*held)):
            yield f"the shards{run} overlap in {counted(doubled, 'item')}, so they were not cut from one run"
        yield from _from_other_code([copy for copies in shards.values() for copy in copies])


def _from_other_code(shards: Sources) -> Iterator[str]:
    """Each shard loads only what it needs, so any two are compared on what both have."""
    first: dict[str, tuple[str, Any]] = {}
    for name, record in shards:
        for what, value in (dict(_backend_versions(record.environment)) | record.code).items():
            other, was = first.setdefault(what, (name, value))
            if was != value:
                how = f"{what} differs" if what in record.code else f"{what} is {was} and {value}"
                yield f"{other} and {name} did not test the same code: {how}"
                break


def _backend_versions(environment: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    backends = environment.get("backends")
    for facts in backends.values() if isinstance(backends, dict) else ():
        if isinstance(facts, dict):
            yield from ((key, value) for key, value in facts.items() if key not in ("level", "devices"))


def merged_settings(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the mappings disagree, the value is the list of their distinct values."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        values = [mapping[key] for mapping in mappings if key in mapping]
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        if all(isinstance(value, dict) for value in values):
            merged[key] = merged_settings(values)
        else:
            merged[key] = distinct if len(distinct) > 1 else distinct[0]
    return merged
