import json
import re
from pathlib import Path

import pytest
import torch
import typer

from harness import UsageError
from harness.bench import timing
from harness.commands.bench import bench
from tests.bench import kernels

KERNELS = Path(kernels.__file__)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "bench_format_1.json"


@pytest.fixture(autouse=True)
def brief_and_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "WARM_UP_SECONDS", 0.002)
    monkeypatch.setattr(timing, "TIMED_SECONDS", 0.002)


def stored():
    return json.loads(Path("reports/bench.json").read_text())


def run(backend, cases=KERNELS, **options):
    """The exit code, and the stored results by op."""
    with pytest.raises(typer.Exit) as raised:
        bench(f"{KERNELS}:{backend}", cases=cases, **{"device": "cpu"} | options)
    return raised.value.exit_code, {each["op"]: each for each in stored()["results"]}


def test_each_op_is_timed_beside_torch_in_the_phases_that_it_has(capsys):
    code, results = run("Sound")
    both = ["forward", "backward"]
    assert code == 0
    assert {op: (list(each["times"]), list(each["torch_times"])) for op, each in results.items()} == {
        "argmax": (["forward"], ["forward"]),
        "cube": (both, []),
        "softmax": (both, both),
        "tanh": (both, both),
    }
    text = capsys.readouterr().out
    assert re.search(r"^tanh float32( +~?[\d.]+ ms +~?[\d.]+ ms +[\d.]+x){2}  8 x 16$", text, re.M)
    assert "PyTorch has no op of this name" in text


def test_time_goes_to_the_phase_and_the_side_that_spent_it():
    _, results = run("Delayed")
    slow = {
        (op, side, phase)
        for op, each in results.items()
        for side in ("times", "torch_times")
        for phase, measured in each[side].items()
        if measured["least"] >= kernels.DELAY
    }
    assert slow == {("softmax", "times", "backward"), ("tanh", "times", "forward")}


def test_torch_may_use_tf32_only_beside_a_kernel_that_declares_it(monkeypatch):
    allowed = []

    def measure(*arguments):
        allowed.append(torch.backends.cuda.matmul.allow_tf32)
        return timing.measure(*arguments)

    monkeypatch.setattr("harness.bench.jobs.measure", measure)
    run("InTF32", op=["softmax"])
    assert allowed == [False] * 4
    run("InTF32", op=["tanh"])
    assert sorted(allowed[4:]) == [False, False, True, True]


def test_a_backend_without_torch_is_timed_through_the_protocol(capsys):
    code, results = run("PlainNumPy")
    times = results["tanh"]["times"]
    assert code == 0
    assert times["forward"]["least"] < kernels.DELAY <= times["backward"]["least"]
    assert list(results["tanh"]["torch_times"]) == ["forward", "backward"]
    assert "conversions included" in capsys.readouterr().out


@pytest.mark.slow
def test_an_op_that_is_wrong_only_at_model_size_gets_no_time(capsys):
    assert run("WrongWhenLarge")[0] == 0
    capsys.readouterr()
    code, results = run("WrongWhenLarge", cases=None)
    assert (code, results["exp"]["status"], results["tanh"]["status"]) == (1, "passed", "failed")
    assert results["tanh"]["times"] == results["tanh"]["torch_times"] == {}
    assert Path(results["tanh"]["saved"]).is_file()
    text = capsys.readouterr().out
    assert re.search("^tanh float32 +failed, not timed: the gradient to x is wrong$", text, re.M)
    assert "harness replay" in text


def test_an_op_that_raises_while_timed_gets_no_time():
    code, results = run("GivesOut")
    assert (code, results["softmax"]["status"], results["tanh"]["times"]) == (1, "passed", {})
    assert "out of workspace" in results["tanh"]["message"]


def test_nothing_timed_is_not_success():
    code, results = run("Unfinished")
    assert (code, results["tanh"]["status"], results["tanh"]["times"]) == (2, "unsupported", {})


def test_ctrl_c_keeps_the_rows_so_far():
    code, results = run("Interrupted")
    assert (code, list(results), stored()["partial"]) == (130, ["softmax"], True)


def test_the_users_pytest_settings_do_not_reach_it(monkeypatch):
    Path("pytest.ini").write_text("[pytest]\naddopts = --benchmark-disable -n 2")
    Path("conftest.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--benchmark-skip")
    monkeypatch.setenv("PYTEST_XDIST_WORKER", "gw0")
    assert run("Sound", op=["tanh"])[1]["tanh"]["times"]["forward"]["rounds"] >= timing.MIN_ROUNDS
    assert {path.name for path in Path().iterdir()} == {"pytest.ini", "conftest.py", "reports"}


def test_format_1_is_still_what_is_written():
    def key_paths(value):
        if not isinstance(value, dict):
            return {()}
        return {(key, *rest) for key, inner in value.items() for rest in key_paths(inner)}

    run("Sound", op=["tanh"])
    old, new = json.loads(FIXTURE.read_text()), stored()
    assert new["format"] == old["format"]
    assert key_paths(old) <= key_paths(new)
    assert key_paths(old["results"][0]) <= key_paths(new["results"][0])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"op": ["sofmax"]}, "did you mean 'softmax'"),
        ({"op": ["relu"]}, "Sound does not list relu"),
        ({"op": ["cube"]}, "no case to time cube on"),
        ({"dtype": ["flaot32"]}, "did you mean 'float32'"),
        ({"op": ["softmax"], "dtype": ["int64"]}, "No case in int64: softmax"),
        ({"device": "cuda:99"}, "cannot run on cuda:99"),
        ({"cases": Path("absent.py")}, "no file absent.py"),
        ({"cases": Path(timing.__file__)}, "holds no cases"),
        ({"out": KERNELS / "out"}, "cannot write in"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        run("Sound", **{"cases": None} | options)
    assert list(Path().iterdir()) == []
