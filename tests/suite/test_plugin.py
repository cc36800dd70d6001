import tomllib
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


@pytest.mark.slow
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


STRICT_FILE = """
from harness.model import strictness

def test_strict():
    assert strictness.everywhere
"""


def test_the_strict_option_holds_for_one_run(project):
    project.write("test_strict.py", STRICT_FILE)
    assert [project.pytest(*options).code for options in (["--harness-strict"], [])] == [0, 1]


@pytest.mark.slow
def test_the_strict_option_reaches_workers(project):
    project.write("test_strict.py", STRICT_FILE)
    assert project.spawn("-n", "1", "--harness-strict", module="pytest").code == 0


@pytest.mark.parametrize("options", [[], pytest.param(["-pxdist", "-n1"], marks=pytest.mark.slow)], ids=str)
def test_a_project_may_have_its_own_harness_module(project, options):
    project.write("harness.py", "import pytest\n\n@pytest.fixture\ndef rig():\n    return 1")
    project.write("conftest.py", "pytest_plugins = ['harness']")
    project.write("test_rig.py", "import harness\n\ndef test(rig):\n    assert harness.rig")
    [entry_point] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ].values()
    plugin = ["--disable-plugin-autoload", f"-p{entry_point}"]
    code, text = project.spawn(*plugin, *options, module="pytest", env={"PYTHONPATH": str(ROOT)})
    assert (code, "1 passed" in text) == (0, True), text
