"""The driver behind `make cuda`, without a GPU."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.devices.hardware import environment, steps
from tests.devices.hardware.driver import Run, code_digest
from tests.devices.hardware.environment import ROOT, CannotStart, prepare, requirements, unmet

SOUND = "def test_sound(): pass\n"


def never():
    return False


def step_of(folder, name, source, **options):
    (file := folder / f"test_{name}.py").write_text(f"import os, pathlib, time, pytest\n{source}")
    return steps.Tests(name, (str(file), f"--rootdir={folder}"), **options)


def run_of(folder, *its_steps, selection=(), code="first"):
    settings = steps.Settings("cpu", 1, selection)
    return Run(Path(sys.executable), folder / "out", settings, its_steps, {"code": code})


def report_in(folder):
    return (folder / "out" / "report.md").read_text()


def test_every_requirement_is_met_here_and_each_unmet_one_is_named():
    assert not unmet([name for name in requirements() if "setuptools" not in name], sys.path)
    lacking = unmet(["pytest>=999", "pytest-xdist>=3.6", "not_there>=1"], sys.path)
    assert lacking == {"pytest>=999": f"{pytest.__version__} is installed", "not_there>=1": "not installed"}


def test_versions_are_compared_as_numbers():
    ordered = ["2.9.1", "2.10", "2.11.0+cu130", "2.11.1.dev3"]
    assert sorted(ordered, key=environment._release) == ordered
    assert environment._release("2.10.0a0+git") == environment._release("2.10")


def test_missing_dependencies_are_listed_with_the_command_that_gets_them(tmp_path):
    with pytest.raises(CannotStart, match=r"(?s)one>=1 \(not installed.*pip download.*'one>=1' 'two>=2'"):
        prepare(tmp_path / "venv", tmp_path / "wheels", ["one>=1", "pytest>=1", "two>=2"])


def test_a_folder_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "zoo").mkdir()
    with pytest.raises(CannotStart, match="not a virtual environment"):
        prepare(tmp_path, tmp_path, [])
    with pytest.raises(CannotStart, match="remove it"):
        Run(Path(), tmp_path, steps.Settings("cpu", 1), steps.STEPS, {}).part(never)
    assert (tmp_path / "zoo").exists()


def test_an_edited_file_of_known_issues_is_other_code(tmp_path):
    (known := tmp_path / "known.toml").write_text("format = 2")
    before = code_digest([f"--known={known}"])
    known.write_text("format = 1")
    assert code_digest([f"--known={known}"]) != before


@pytest.mark.slow
def test_it_starts_offline_with_carried_wheels_and_one_step_is_no_pass(tmp_path, monkeypatch):
    # pip obeys --no-index. Were it left out, this index would have nothing.
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "no-index").as_uri())
    monkeypatch.delenv("PYTHONPATH", raising=False)
    with zipfile.ZipFile(tmp_path / "carried-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
        info = {"METADATA": "Metadata-Version: 2.1\nName: carried\nVersion: 1.0\n", "RECORD": ""}
        for name, text in (info | {"WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}).items():
            wheel.writestr(f"carried-1.0.dist-info/{name}", text)
    python = prepare(tmp_path / "venv", tmp_path, [*requirements(), "carried>=1"])
    subprocess.run([python, "-c", "import carried"], check=True)

    arguments = f"--venv {tmp_path / 'venv'} --out {tmp_path / 'out'} --step every-op --op tanh --op erf"
    command = ["make", "cuda", f"PYTHON={sys.executable}", "DEVICE=cpu", "WORKERS=1", f"ARGS={arguments}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "every-op: passed" in done.stdout, done.stdout + done.stderr
    assert "UNFINISHED: device-tests, entry-points, zoo, catalogue." in report_in(tmp_path)


@pytest.mark.slow
def test_a_part_that_is_cut_off_resumes_and_a_missing_one_is_no_pass(tmp_path):
    calls, waiting = tmp_path / "calls", tmp_path / "waiting"
    source = f"""
def test_first():
    print("ran", file=open({str(calls)!r}, "a"), flush=True)

def test_second():
    if not (waiting := pathlib.Path({str(waiting)!r})).exists():
        waiting.write_text(str(os.getpid()))
        time.sleep(100)
"""
    both = step_of(tmp_path, "long", source), step_of(tmp_path, "later", SOUND)
    journal = tmp_path / "out" / "long" / "journal.jsonl"
    assert (
        run_of(tmp_path, *both).part(lambda: waiting.exists() and bool(steps.read_journal(journal)[1])) == 2
    )
    assert "| long | unfinished | 1 passed, 1 not run |" in report_in(tmp_path)
    with journal.open("a") as file:
        file.write('\n{"id": "torn')
    assert run_of(tmp_path, *both).part(never) == 0
    assert calls.read_text() == "ran\n" and "| long | passed | 2 passed |" in report_in(tmp_path)

    def out_of_time():
        return True

    assert run_of(tmp_path, *both).part(out_of_time) == 0
    shutil.rmtree(tmp_path / "out" / "later")
    assert run_of(tmp_path, *both).part(out_of_time) == 2
    assert run_of(tmp_path, both[0]).part(out_of_time) == 0
    assert run_of(tmp_path, both[0], code="edited").part(out_of_time) == 2


@pytest.mark.slow
def test_a_failure_or_a_dead_device_fails_the_run_and_stops_nothing(tmp_path):
    source = """
import sys, types

# In place of torch, which is slow to import.
torch = sys.modules["torch"] = types.SimpleNamespace(value=1, item=lambda: torch.value)
torch.ones = lambda *_, **__: torch

@pytest.fixture
def device(): return "cpu"

def test_wrong(): assert 1 == 2
def test_kills_the_device(device): torch.value = None
def test_gets_a_live_one(device): assert torch.value == 1
"""
    run = run_of(tmp_path, step_of(tmp_path, "faulty", source), step_of(tmp_path, "later", SOUND))
    assert run.part(never) == 1
    report = report_in(tmp_path)
    assert "| faulty | failed | 2 failed, 1 passed |" in report and "| later | passed |" in report
    assert "assert 1 == 2" in report and "test_kills_the_device` failed" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "may_skip", "code"),
    [
        (f"{SOUND}def test_skipped(): pytest.skip('no Triton')", False, 2),
        (f"{SOUND}def test_skipped(): pytest.skip('only the stand-in')", True, 0),
        ("def test_skipped(): pytest.skip('only the stand-in')", True, 2),
        ("", False, 2),
        ("import not_there", False, 1),
    ],
    ids=["skip", "allowed-skip", "only-skips", "no-tests", "no-import"],
)
def test_what_did_not_run_is_no_pass(tmp_path, source, may_skip, code):
    assert run_of(tmp_path, step_of(tmp_path, "one", source, may_skip=may_skip)).part(never) == code


@pytest.mark.slow
def test_the_entry_points_pass_on_the_cpu(tmp_path):
    # Triton's interpreter is slow, and the example has a test of its own.
    step = next(step for step in steps.STEPS if step.name == "entry-points")
    step = replace(step, arguments=(*step.arguments, "-k", "not triton"))
    assert run_of(tmp_path, step).part(never) == 0, report_in(tmp_path)


BACKEND = """
import pathlib, time, torch
from harness.backends.torch import TorchBackend

def tanh(x):
    if not (waiting := pathlib.Path({waiting!r})).exists():
        waiting.touch()
        time.sleep(100)
    return x.tanh()

class Mine(TorchBackend):
    ops = {{"sigmoid": lambda x: 2 * x.sigmoid(), "tanh": tanh}}
"""


@pytest.mark.slow
def test_the_catalogue_resumes_and_leaves_draft_known_issues(tmp_path):
    (tmp_path / "mine.py").write_text(BACKEND.format(waiting=str(waiting := tmp_path / "waiting")))
    selection = ("--backend", f"{tmp_path / 'mine.py'}:Mine", "--dtype", "float32")
    every_op = next(step for step in steps.STEPS if step.name == "every-op")
    assert run_of(tmp_path, every_op, selection=selection).part(waiting.exists) in (1, 2)
    assert "UNFINISHED: every-op" in report_in(tmp_path)
    assert run_of(tmp_path, every_op, selection=selection).part(never) == 1
    assert "| every-op | failed | 1 failed, 1 passed |" in report_in(tmp_path)
    (issue,) = tomllib.loads((tmp_path / "out" / "draft-known.toml").read_text())["issue"]
    assert (issue["op"], issue["device"], issue["reason"]) == ("sigmoid", "cpu", "")
