import shlex
from pathlib import Path

import pytest
import typer

from harness import UsageError
from harness.commands.report import report
from harness.report import results_file
from tests.report.records import record, result


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(folder, *results, **fields):
    path = Path(folder) / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(results_file.render(record(*results, **fields)))
    return path


def shard(index, count=3, folder="shards", **fields):
    return stored(f"{folder}/{index}", result(case=f"case{index}"), shard=(index, count), **fields)


def exit_code(*paths, **options):
    with pytest.raises(typer.Exit) as raised:
        report(list(map(Path, paths)), **options)
    return raised.value.exit_code


def test_a_folder_of_shards_merges_into_a_whole_run():
    for index in (1, 2, 3):
        shard(index, environment={"host": f"runner{index}", "python": "3.11"})
    assert exit_code("shards") == 0
    merged = results_file.read("reports")
    assert (len(merged.results), merged.partial, merged.shard) == (3, False, None)
    assert merged.environment == {"host": ["runner1", "runner2", "runner3"], "python": "3.11"}


def test_a_missing_shard_is_named_in_every_report(capsys):
    assert exit_code(shard(1), shard(3)) == 2
    assert "shard 2/3 is missing" in capsys.readouterr().out
    for name in ("results.json", "junit.xml", "summary.md", "report.html"):
        assert "shard 2/3 is missing" in Path("reports", name).read_text()


def test_a_shard_of_another_run_does_not_fill_the_gap(capsys):
    one, other = ({"options": {"seed": seed}} for seed in (0, 1))
    assert exit_code(shard(1, 2, environment=one), shard(2, 2, environment=other)) == 2
    assert "shard 2/2 of the run that wrote" in capsys.readouterr().out


def test_repeated_overlapping_and_interrupted_shards_are_noticed(capsys):
    assert exit_code(shard(1, 2), shard(1, 2, "again"), shard(2, 2)) == 2
    assert "shard 1/2 is repeated" in capsys.readouterr().out
    assert exit_code(shard(1, 2), stored("other", result(case="case1"), shard=(2, 2))) == 2
    assert "overlap in 1 item" in capsys.readouterr().out
    assert exit_code(shard(1, 2), shard(2, 2, partial=True)) == 2
    assert "stopped before its end" in capsys.readouterr().out


def test_a_shard_rendered_in_place_still_merges():
    assert exit_code(shard(1, 2), out=Path("shards/1")) == 2
    assert exit_code("shards/1", shard(2, 2)) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_rerun_hides_no_failure(order):
    assert exit_code(*[stored("a", result(status="failed")), stored("b", result())][::order]) == 1


def test_a_gpu_run_answers_for_the_device_that_a_cpu_run_lacked():
    cpu = stored("cpu", result(), result(device="cuda", status="skipped"), not_run={"cuda": "no GPU"})
    assert exit_code(cpu, stored("gpu", result(device="cuda"))) == 0
    merged = results_file.read("reports")
    assert ([each.status for each in merged.results], merged.not_run) == (["passed"] * 2, {})


def test_nothing_verified_is_not_success():
    assert exit_code(stored("run", result(status="unsupported"))) == 2


def test_the_baseline_is_compared_and_never_overwritten(capsys):
    baseline = stored("reports", result(), result("relu"))
    before = baseline.read_text()
    assert exit_code(stored("run", result(status="failed")), baseline=baseline) == 1
    text = capsys.readouterr().out
    assert "newly failing: 1\n  softmax-plain-float32-Mine-cpu: passed -> failed" in text
    assert "no longer run: 1\n  relu-" in text
    with pytest.raises(UsageError, match="would overwrite"):
        report([Path("run")], baseline=baseline, out=Path("reports"))
    assert baseline.read_text() == before


def test_saved_failures_follow_a_downloaded_artifact(capsys):
    saved = "/runner/reports/failures/softmax/T_1.pt"
    failure = result(status="failed", saved=saved, replay=f"harness replay {saved} --backend k.py:Mine")
    lost = result("relu", status="failed", saved="reports/failures/relu/T_2.pt")
    stored("artifact", failure, lost)
    Path("artifact/failures/softmax").mkdir(parents=True)
    Path("artifact/failures/softmax/T_1.pt").write_text("inputs")
    assert exit_code("artifact", out=Path("my reports")) == 1
    moved = results_file.read("my reports").results[0]
    assert Path(moved.saved).read_text() == "inputs"
    assert shlex.split(moved.replay)[2] == moved.saved == "my reports/failures/softmax/T_1.pt"
    assert "1 saved failure not found" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"results": [Path("run"), Path("typo.json")]}, "cannot read typo.json"),
        ({"results": [Path("empty")]}, "no results.json in or below empty"),
        ({"results": [Path("run")], "baseline": Path("notes.txt")}, "notes.txt is cut short, or is not JSON"),
        ({"results": [Path("run")], "out": Path("notes.txt/out")}, "cannot write the reports"),
    ],
)
def test_bad_input_leaves_earlier_reports_alone(arguments, complaint):
    earlier = stored("reports", result("relu")).read_text()
    stored("run", result())
    Path("empty").mkdir()
    Path("notes.txt").write_text("notes")
    with pytest.raises(UsageError, match=complaint):
        report(**arguments)
    assert [path.read_text() for path in Path("reports").iterdir()] == [earlier]
