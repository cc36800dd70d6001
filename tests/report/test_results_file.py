import json
import math
from pathlib import Path

import pytest

from harness import UsageError
from harness.model.result import STATUSES
from harness.report import results_file
from tests.report.records import HOSTILE, hostile_record, record, result

FIXTURE = Path(__file__).parents[1] / "fixtures" / "results_format_1.json"


def test_format_1_is_still_read():
    stored = results_file.read(FIXTURE)
    by_status = {each.status: each for each in stored.results}
    assert set(by_status) == set(STATUSES)
    assert (stored.shard, stored.partial, list(stored.not_run)) == ((1, 2), False, ["cuda"])
    assert by_status["passed"].margin == 0.31
    assert by_status["passed"].checks["layout"].refused == {"stride-0": "RuntimeError: x must be contiguous"}
    assert by_status["failed"].saved in by_status["failed"].replay
    assert by_status["failed"].heatmap["shape"] == [1, 4]


def test_format_1_is_still_what_is_written():
    assert json.loads(results_file.render(results_file.read(FIXTURE))) == json.loads(FIXTURE.read_text())


def test_every_result_has_the_promised_keys():
    document = json.loads(results_file.render(record(*(result(status=status) for status in STATUSES))))
    promised = {"id", "op", "case", "dtype", "backend", "device", "status", "checks", "saved"}
    assert document["format"] == 1
    assert [promised - set(entry) for entry in document["results"]] == [set()] * len(STATUSES)


def test_any_text_survives_the_round_trip_with_its_lone_surrogates_spelled_out(tmp_path):
    (tmp_path / "results.json").write_text(results_file.render(hostile_record()), encoding="ascii")
    assert results_file.read(tmp_path) == hostile_record(HOSTILE.replace("\ud800", "\\ud800"))


def test_a_number_that_is_not_finite_is_written_as_null():
    text = results_file.render(record(result(status="failed", margin=math.inf)))
    [entry] = json.loads(text, parse_constant=pytest.fail)["results"]
    assert entry["checks"]["gradient"]["margin"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    path = tmp_path / "my results.json"
    path.write_text(FIXTURE.read_text(), encoding=encoding, newline="\r\n")
    assert results_file.read(path) == results_file.read(FIXTURE)


def test_keys_from_a_later_release_are_ignored():
    document = json.loads(FIXTURE.read_text()) | {"novelty": 1}
    document["results"][0]["novelty"] = document["results"][0]["checks"]["output"]["novelty"] = 1
    assert results_file.from_json(document) == results_file.read(FIXTURE)


def with_result(**changes):
    return json.dumps({"format": 1, "results": [result().to_json() | changes]}).encode()


BAD_FILES = {
    "empty": (b"", "not JSON"),
    "truncated": (FIXTURE.read_bytes()[:700], "cut short"),
    "binary": (b"PK\x03\x04\xff\xfe\x80", "not JSON"),
    "list": (b"[1]", "not a results file"),
    "other_tool": (b'{"benchmarks": []}', "not a results file"),
    "later_format": (b'{"format": 2, "results": []}', "has format 2"),
    "results": (b'{"format": 1, "results": {}}', "`results` is not a list"),
    "shard": (b'{"format": 1, "results": [], "shard": [0, 2]}', "`shard` is"),
    "no_id": (b'{"format": 1, "results": [{}]}', "result 1: it needs `id`"),
    "status": (with_result(status="green"), "status 'green' is not one of"),
    "op": (with_result(op=3), "`op` cannot be 3"),
    "notes": (with_result(notes=[3]), "`notes` cannot be"),
    "required": (b'{"format": 1, "results": [], "required": {"Mine": "add"}}', "`required` cannot be"),
    "check": (with_result(checks={"output": "passed"}), "malformed in result 1"),
    "margin": (with_result(checks={"output": {"status": "passed", "margin": "1"}}), "`margin` cannot be"),
}


@pytest.mark.parametrize(("content", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_by_name(content, complaint, tmp_path):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(UsageError, match=complaint) as raised:
        results_file.read(path)
    assert str(path) in str(raised.value)
