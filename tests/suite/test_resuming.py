import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

from harness.model.errors import UsageError
from harness.report.writing import NAMES
from harness.suite import checkpoints
from tests.suite.project import CUBES, finish, wait_for

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_format_1.pt"


def checkpoint_files():
    return list(Path("reports/checkpoints").glob("checkpoint_*.pt"))


def checkpointed():
    return sum(len(checkpoints.read(path)[1].results) for path in checkpoint_files())


def verdicts(project, out):
    return {case: (each["status"], each["checks"]) for case, each in project.results(out).items()}


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupt_leaves_partial_reports_and_no_worker(project, send, number):
    project.fate("fine", "hang", "fine2")
    process = project.start("run", *CUBES)
    wait_for(lambda: Path("waiting").exists() and checkpointed())
    send(process.pid, number)
    code, text = finish(process)
    assert (code, project.record()["partial"], project.statuses()) == (130, True, {"fine": "passed"}), text
    assert "interrupted after 1 of 3 items" in text and "--resume" in text
    assert all("partial" in Path("reports", name).read_text() for name in ("junit.xml", "summary.md"))
    assert not psutil.pid_exists(int(Path("waiting").read_text()))


@pytest.mark.slow
def test_after_kill_9_resume_ends_with_the_verdicts_of_an_unbroken_run(project):
    project.fate("fine", "wrong", "gate", "fine2")
    process = project.start("run", *CUBES)
    wait_for(lambda: checkpointed() == 2)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    Path("calls").unlink()
    project.write("open", "")
    assert project.spawn("run", *CUBES, "--resume", "-n", "2").code == 1
    assert {call[0] for call in project.calls()} == {"gate", "fine2"}
    assert not project.record()["partial"] and Path(project.results()["wrong"]["saved"]).is_file()
    project.run(*CUBES, "--out", "unbroken")
    assert verdicts(project, "reports") == verdicts(project, "unbroken")


def test_resume_refuses_other_options_changed_code_and_a_damaged_file(project):
    project.fate("fine", "wrong")
    code, text = project.run(*CUBES, "--resume")
    assert (code, "there is no checkpoint" in text) == (1, True)
    Path("calls").unlink()
    assert (project.run(*CUBES, "--resume").code, Path("calls").exists()) == (1, False)
    reports = Path("reports/results.json").read_text()

    def refusal(*arguments):
        code, text = project.run(*CUBES, "--resume", *arguments)
        assert (code, Path("reports/results.json").read_text()) == (2, reports), text
        return text

    assert "seed was 0 and is now 1" in refusal("--seed", "1")
    assert "shard was not given and is now 1/2" in refusal("--shard", "1/2")
    [path] = checkpoint_files()
    stored = torch.load(path)
    stored["environments"][0]["numpy"] = "1.0"
    torch.save(stored, path)
    assert "numpy changed from 1.0" in refusal()
    project.write("kernels.py", Path("kernels.py").read_text() + "# edited")
    assert "kernels.py changed" in refusal()
    torch.save(stored | {"format": 2}, path)
    assert "has format 2" in refusal()
    path.write_bytes(path.read_bytes()[:200])
    assert "is damaged" in refusal()


def test_format_1_is_still_read(tmp_path):
    options, state = checkpoints.read(FIXTURE)
    assert [(each.case, each.status) for each in state.parsed_results()] == [
        ("fine", "passed"),
        ("wrong", "failed"),
    ]
    store = checkpoints.Checkpoints(tmp_path, options, None)
    store.path.parent.mkdir()
    shutil.copy(FIXTURE, store.path)
    assert store.resume() == state


@pytest.mark.slow
def test_a_full_disk_is_named_and_tears_no_file(project):
    """The kernel refuses these writes as it would on a full disk."""
    project.fate("fine", "wrong")
    project.run(*CUBES, "--", "-k", "fine")
    before = {path: data for path, data in project.files().items() if data}
    code, text = project.spawn(
        "run",
        *CUBES,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (code, "not saved" in text) == (2, True), text
    assert text.endswith("Error: cannot write the reports in reports: File too large\n")
    assert sorted(data for data in project.files().values() if data) == sorted(before.values())
    assert not [name for name in NAMES if Path("reports", name).exists()]


@pytest.mark.slow
def test_two_runs_share_a_folder(project):
    project.fate("wrong", "gate", "wrong2")
    processes = [project.start("run", *CUBES, "--seed", seed) for seed in (1, 2)]
    wait_for(lambda: checkpointed() == 2)
    project.write("open", "")
    assert [finish(process).code for process in processes] == [1, 1]
    assert checkpointed() == 6
    saved = list(Path("reports/failures").rglob("*.pt"))
    assert [torch.load(path, weights_only=True)["op"] for path in saved] == ["cube"] * 4
    for each in project.record()["results"]:
        assert not each["saved"] or each["saved"] in Path("reports/junit.xml").read_text()


def test_a_checkpoint_that_names_code_is_refused(tmp_path):
    torch.save({"format": 1, "options": {}, "items": Path("x")}, tmp_path / "checkpoint.pt")
    with pytest.raises(UsageError, match="is not a checkpoint"):
        checkpoints.read(tmp_path / "checkpoint.pt")
