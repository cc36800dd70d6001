from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OWN_FILE = """
from kernels import Cubes, fated

cube_cases = fated(*{fates})

def test_other():
    assert cube_cases.cases
"""


def own_file(project, *fates):
    project.write("test_own.py", OWN_FILE.format(fates=fates))


def test_plain_pytest_collects_own_cases_on_the_backend_beside_them(project):
    own_file(project, "fine", "wrong", "refused")
    code, text = project.pytest()
    assert (code, "1 failed, 2 passed, 1 skipped" in text) == (1, True), text
    assert project.statuses() == {"fine": "passed", "wrong": "failed", "refused": "unsupported"}
    replay = project.results()["wrong"]["replay"]
    assert replay.endswith("--backend test_own.py:Cubes --cases test_own.py")
    assert project.harness(*replay.split()[1:]).code == 1


def test_a_run_that_selects_no_case_writes_nothing(project):
    own_file(project, "wrong")
    assert project.pytest("-k", "other").code == 0
    assert not Path("reports").exists()


def test_cases_that_verify_nothing_do_not_pass(project):
    own_file(project, "refused")
    assert project.pytest("-k", "cube").code == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_bad_option_is_a_usage_error(project):
    own_file(project, "fine")
    for option, complaint in [("dtype=flaot32", "'float32'"), ("op=cub", "'cube'"), ("seed=x", "whole")]:
        code, text = project.pytest(f"--harness-{option}")
        assert (code, text.count(complaint)) == (pytest.ExitCode.USAGE_ERROR, 1), text
    assert not Path("reports").exists()


def test_a_project_without_cases_loads_no_framework_and_keeps_its_options(project):
    project.write("conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--device')")
    project.write("test_light.py", "import sys\ndef test(): assert not {'torch', 'numpy'} & set(sys.modules)")
    assert project.spawn("--device", "x", "-n", "1", module="pytest").code == 0
    assert not Path("reports").exists()


def test_pytest_cases_runs_the_catalogue_in_a_checkout(project):
    options = ["--harness-op=relu", "--harness-dtype=float32", "--harness-level=quick"]
    code, text = project.spawn(ROOT / "cases", "-pno:cacheprovider", *options, module="pytest")
    assert (code, list(project.statuses().values())) == (0, ["passed"] * 3), text


@pytest.mark.slow
def test_under_xdist_one_report_holds_every_worker_and_survives_a_crash(project):
    own_file(project, "fine", "wrong", "segfault", "fine2")
    code, text = project.spawn("-n", "2", module="pytest")
    assert (code, "2 failed, 3 passed" in text) == (1, True), text
    assert list(project.statuses().values()) == ["passed", "passed", "crashed", "failed"]
    assert project.spawn("-n", "2", "--harness-op=cub", module="pytest").code == pytest.ExitCode.USAGE_ERROR
