import json
import shlex
import tomllib
from pathlib import Path

import pytest

from harness.reference import catalogue_ops
from harness.suite import checkpoints
from tests.suite.project import CUBES

SOFTMAX = ("--op", "softmax", "--dtype", "float32", "--level", "quick")


def test_a_wrong_gradient_fails_and_replays_as_failing_on_it_and_passing_on_torch(project):
    code, text = project.spawn("run", "--backend", "kernels.py:WrongSoftmax", *SOFTMAX)
    result = project.results()["middle_axis"]
    assert (code, result["id"]) == (1, "softmax-middle_axis-float32-WrongSoftmax-cpu"), text
    assert "3 items, 1 likely cause" in text
    assert result["message"].endswith(f"harness replay {result['saved']} --backend kernels.py:WrongSoftmax")
    assert project.harness(*shlex.split(result["replay"])[1:]).code == 1
    assert project.harness("replay", result["saved"], "--backend", "torch").code == 0


def test_stock_torch_passes_and_every_report_is_written(project):
    code, text = project.run(*SOFTMAX, "--out", "some where")
    assert (code, set(project.statuses("some where").values())) == (0, {"passed"})
    assert "torch on cpu: 3 passed" in text
    assert {"results.json", "junit.xml", "summary.md", "report.html"} <= {
        path.name for path in project.files("some where")
    }


def test_a_missing_device_is_reported_and_is_an_error_only_if_asked_for(project):
    project.fate("fine")
    code, text = project.run("my_cases.py", "--backend", "kernels.py:TwoDevices")
    assert (code, "cpu:1: not run: this host has no GPU" in text) == (0, True)
    assert project.run("my_cases.py", "--backend", "kernels.py:TwoDevices", "--device", "cpu:1").code == 2


def test_nothing_verified_is_not_success(project):
    project.fate("refused")
    assert (project.run(*CUBES).code, project.statuses()) == (2, {"refused": "unsupported"})


def test_a_faulty_reference_blames_no_kernel_and_does_not_pass(project):
    project.write(
        "my_cases.py",
        "from kernels import *\ncube_cases = cases(cube, fine=Case(normal(2)), faulty=Case('text'))",
    )
    code, text = project.run(*CUBES)
    assert (code, project.statuses()) == (2, {"fine": "passed", "faulty": "skipped"})
    assert "INCOMPLETE" in text


def test_the_best_run_is_the_default_baseline(project):
    project.fate("fine")
    assert "baseline" not in project.run(*CUBES).text
    project.write("broken", "")
    for _ in range(2):
        assert "newly failing: 1\n  cube-fine-float32-Cubes-cpu: passed -> failed" in project.run(*CUBES).text
    assert "newly failing: 1" in project.harness("report", "reports").text
    assert "baseline" not in project.run(*CUBES, "--seed", "1").text


def test_old_checkpoints_are_dropped(project, monkeypatch):
    monkeypatch.setattr(checkpoints, "KEPT", 2)
    project.fate("fine")
    assert [project.run(*CUBES, "--seed", seed).code for seed in range(3)] == [0, 0, 0]
    kept = Path("reports/checkpoints").iterdir()
    assert sorted(checkpoints.read(path)[0]["seed"] for path in kept) == [1, 1, 2, 2]


def test_shards_are_even_and_merge_into_the_whole_run(project):
    fates = [f"fine{index}" for index in range(7)]
    project.fate(*fates)
    for index in (1, 2, 3):
        assert project.run(*CUBES, "--shard", f"{index}/3", "--out", f"shards/{index}").code == 0
    assert [len(project.results(f"shards/{index}")) for index in (1, 2, 3)] == [2, 2, 3]
    assert project.harness("report", "shards").code == 0
    assert sorted(project.results()) == fates
    code, text = project.harness("report", "shards/1", "shards/3")
    assert (code, "shard 2/3 is missing" in text) == (2, True)


def test_defaults_come_from_pyproject_and_give_way_to_options(project, monkeypatch):
    project.fate("fine")
    table = 'paths = "my_cases.py"\nbackend = "kernels.py:Cubes"\nout = "checks"\nseed = 4\nstrict = true'
    project.write("pyproject.toml", f"[tool.harness]\n{table}")
    project.write("inner/empty", "")
    monkeypatch.chdir("inner")
    assert project.run("--seed", "0", "--no-strict").code == 0
    options = project.record("checks")["environment"]["options"]
    assert (options["backend"], options["seed"], options["strict"]) == (["../kernels.py:Cubes"], 0, False)


def test_pytest_arguments_follow_two_dashes_and_the_users_settings_do_not_apply(project):
    project.fate("fine", "wrong", "wrong2")
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option")
    project.write("conftest.py", "raise SystemExit")
    assert (project.run(*CUBES, "--", "-k", "fine").code, list(project.results())) == (0, ["fine"])
    assert (project.run(*CUBES, "--", "-x").code, project.record()["partial"]) == (1, True)
    before = project.files()
    code, text = project.run(*CUBES, "--", "--collect-only", "-q")
    assert (code, "my_cases.py::cube-wrong2-float32-Cubes-cpu" in text) == (0, True)
    assert project.files() == before


def test_drafted_known_issues_are_refused_until_they_have_reasons(project):
    project.fate("fine", "wrong")
    for _ in range(2):
        assert project.run(*CUBES, "--draft-known", "known.toml").code == 1
    drafted = Path("known.toml").read_text()
    assert [entry["case"] for entry in tomllib.loads(drafted)["issue"]] == ["wrong"]
    code, text = project.run(*CUBES, "--known", "known.toml")
    assert (code, "entry 1: it has no reason" in text) == (2, True)
    project.write("known.toml", drafted.replace('reason = ""', 'reason = "16 for 8"'))
    assert project.run(*CUBES, "--known", "known.toml", "--strict").code == 0
    assert project.statuses() == {"fine": "passed", "wrong": "known"}


def test_a_stale_entry_fails_only_a_strict_run(project):
    project.fate("fine")
    project.write("known.toml", '[[issue]]\nop="cube"\ncase="fine"\ndtype="*"\ncheck="*"\nreason="16 for 8"')
    code, text = project.run(*CUBES, "--known", "known.toml")
    assert (code, project.statuses()) == (0, {"fine": "passed"})
    assert "Stale known issues" in text
    assert project.run(*CUBES, "--known", "known.toml", "--strict").code == 1


def test_list_gives_every_op_of_the_catalogue_or_of_a_file(project):
    listed = {each["op"]: each for each in json.loads(project.harness("list", "--json").text)}
    assert set(listed) == set(catalogue_ops())
    softmax = {"op": "softmax", "family": "softmaxes", "differentiable": True}
    assert listed["softmax"].items() > (softmax | {"signature": "softmax(x, *, dim)"}).items()
    project.fate("fine", "wrong")
    assert "2  yes       cube(x, *, fate='')" in project.harness("list", "my_cases.py").text


BAD_INPUT = [
    ("--op sofmax", "did you mean 'softmax'"),
    ("--dtype flaot32", "did you mean 'float32'"),
    ("--backend troch", "did you mean 'torch'"),
    ("--check gradeint", "did you mean 'gradient'"),
    ("--level quik", "did you mean 'quick'"),
    ("--backend kernels.py:Cube", "did you mean 'Cubes'"),
    ("--backend absent.py:Mine", "there is no file absent.py"),
    ("--backend raises.py:Mine", "raises.py does not import: ZeroDivisionError"),
    ("--backend kernels.py:WrongSoftmax --op relu", "'relu' is not among the ops"),
    ("--device cuda:99", "device cuda:99 cannot be used"),
    ("--known raises.py", "raises.py is not valid TOML"),
    ("--draft-known raises.py", "raises.py is not valid TOML"),
    ("--out raises.py/out", "cannot write to raises.py/out"),
    ("--shard 0/2", "I from 1 to N"),
    ("--timeout -1", "a number of seconds"),
    ("--seed -1", "0 or more"),
    ("my_cases.py --dtype bool", "nothing to run: my_cases.py has no case for --dtype bool"),
    ("absent.py", "there is no file or folder absent.py"),
    ("raises.py", "raises.py does not import"),
    ("kernels.py", "nothing to run"),
    ("-- my_cases.py", "paths go before"),
    ("-- --harness-op relu", "takes --harness-op as --op"),
]


@pytest.mark.slow
def test_bad_input_gets_one_line_and_leaves_earlier_results_alone(project):
    project.fate("fine", "wrong")
    project.write("raises.py", "1 / 0")
    assert project.run(*CUBES).code == 1
    before = project.files()
    for arguments, complaint in BAD_INPUT:
        code, text = project.run(*arguments.split())
        assert (code, complaint in text, text.count("\n")) == (2, True, 1), (arguments, text)
    assert project.files() == before


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("bakend = 'torch'", "did you mean 'backend'"),
        ("seed = 'one'", "whole number"),
        ("op = [", "not valid"),
    ],
)
def test_a_bad_table_of_defaults_is_named(project, table, complaint):
    project.write("pyproject.toml", f"[tool.harness]\n{table}")
    code, text = project.run()
    assert (code, complaint in text, "pyproject.toml" in text) == (2, True, True)


@pytest.mark.slow
def test_workers_refuse_with_one_line_too(project):
    assert project.spawn("run", "--backend", "troch", "-n", "2").text.startswith("Error: unknown backend")
    assert not Path("reports").exists()
