import sys
from pathlib import Path

import pytest
import torch

from tests.suite.project import CUBES


@pytest.mark.slow
def test_a_segfault_costs_one_case_which_is_saved_and_not_retried(project):
    project.fate("fine", "segfault", "fine2")
    code, text = project.spawn("run", *CUBES)
    assert (code, project.statuses()) == (1, {"fine": "passed", "segfault": "crashed", "fine2": "passed"})
    assert "SIGSEGV" in text and "in cube_kernel" in text
    assert torch.load(project.results()["segfault"]["saved"], weights_only=True)["op"] == "cube"
    assert [call[0] for call in project.calls()].count("segfault") == 1


@pytest.mark.slow
def test_every_kind_of_death_is_named_however_many_there_are(project):
    evidence = {
        "abort": "stderr: assertion in cube.c",
        "killed": "out of memory",
        "hang": "in hold_the_gil",
        "exit": "exited with code 3",
        "poison": "illegal memory access",
        "segfault": "SIGSEGV",
    }
    project.fate(*list(evidence)[:-1], "fine", "segfault")
    code, text = project.spawn("run", *CUBES, "--timeout", "6")
    assert (code, project.statuses()) == (1, dict.fromkeys(evidence, "crashed") | {"fine": "passed"}), text
    results = project.results()
    for fate, words in evidence.items():
        assert words in results[fate]["message"] and Path(results[fate]["saved"]).is_file()
    assert "still running after 6 s" in results["hang"]["message"]
    assert project.harness(*results["abort"]["replay"].split()[1:]).code == 1


@pytest.mark.slow
def test_workers_that_crash_together_lose_nothing(project):
    fates = [f"{fate}{index}" for index in range(4) for fate in ("segfault", "fine")]
    project.fate(*fates)
    assert project.spawn("run", *CUBES, "-n", "2").code == 1
    assert project.statuses() == {fate: "passed" if "fine" in fate else "crashed" for fate in fates}


@pytest.mark.slow
def test_a_crash_while_shrinking_keeps_the_verdict_and_is_not_repeated(project):
    project.fate("fragile", "fragile2", "fragile3")
    assert project.spawn("run", *CUBES).code == 1
    assert [(each["status"], bool(each["saved"])) for each in project.results().values()] == [
        ("failed", True)
    ] * 3
    assert "not shrunk" in project.results()["fragile"]["message"]
    assert len({call[1] for call in project.calls()}) == 2


@pytest.mark.slow
def test_a_backend_that_crashes_on_import_ends_the_run(project):
    project.write("fatal.py", "import ctypes\nctypes.string_at(0)")
    code, text = project.spawn("run", "--backend", "fatal.py:Mine")
    assert (code, "could not load" in text, 'fatal.py", line 2' in text) == (2, True, True), text
    assert not Path("reports").exists()


def test_without_workers_later_cases_are_not_blamed_for_a_poisoned_device(project):
    project.fate("poison", "fine")
    code, text = project.run(*CUBES)
    assert (code, project.statuses(), project.record()["partial"]) == (1, {"poison": "crashed"}, True)
    assert "left cpu unusable" in text


def test_without_workers_an_assert_on_invalid_input_is_no_pass_for_what_follows(project):
    invalid = "harness.Invalid('text', fate='poison')"
    cases = f"cases(cube, invalid={invalid}, wrong=Case(normal(2), fate='wrong'))"
    project.write("my_cases.py", f"from kernels import *\nfirst_cases = fated('fine')\ncube_cases = {cases}")
    code, _ = project.run("my_cases.py", "--backend", "kernels.py:Cubes")
    assert (code, project.statuses()) == (1, {"fine": "passed", "wrong": "failed", "invalid": "crashed"})


@pytest.mark.slow
def test_a_backend_that_hangs_on_import_times_out(project):
    project.write("stuck.py", "import ctypes\nctypes.PyDLL(None).sleep(1000)")
    code, text = project.spawn("run", "--backend", "stuck.py:Mine", "--timeout", "1")
    assert (code, "could not load the backend and cases: it timed out" in text) == (2, True), text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the child is found through /proc")
def test_a_segfault_is_seen_though_a_forked_child_lives_on(project):
    project.fate("forked", "fine")
    code, text = project.spawn("run", *CUBES)
    assert (code, project.statuses()) == (1, {"forked": "crashed", "fine": "passed"}), text
