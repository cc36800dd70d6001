import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.extras import missing

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(project, folder, backend, *options):
    """The exit code, and the results of those items that the backend supports."""
    shutil.copytree(EXAMPLES / folder, project.folder, dirs_exist_ok=True)
    code, _ = project.run("--backend", f"backend.py:{backend}", *options)
    return code, [each for each in project.record()["results"] if each["status"] != "unsupported"]


def failures(results):
    return [each for each in results if each["status"] == "failed"]


@pytest.fixture
def c_compiler():
    if shutil.which("cc") is None:
        missing("there is no C compiler")


def test_the_c_library_passes_in_its_one_dtype(project, c_compiler):
    code, results = run_example(project, "c_library", "CLibrary")
    assert code == 0
    assert {(each["dtype"], each["status"]) for each in results} == {("float32", "passed")}


def test_the_wrong_c_library_fails_in_the_gradient_to_the_weight(project, c_compiler):
    code, results = run_example(project, "c_library", "WrongCLibrary", "--level", "quick")
    assert code == 1
    assert all("the gradient to weight is wrong" in each["message"] for each in failures(results))


def test_the_new_framework_passes_on_every_op_that_it_lists(project):
    code, results = run_example(project, "new_framework", "Tape")
    assert code == 0
    assert {each["status"] for each in results} == {"passed"}
    assert {each["op"] for each in results} == {"add", "exp", "mul", "softmax", "tanh"}


def test_the_wrong_framework_fails_only_off_the_last_axis(project):
    code, results = run_example(project, "new_framework", "WrongTape", "--op", "softmax")
    assert code == 1
    failed = {each["case"] for each in failures(results)}
    assert "middle_axis" in failed
    assert "partial_block" in {each["case"] for each in results} - failed


def test_the_new_backend_is_short_and_uses_only_public_names():
    source = (EXAMPLES / "new_framework" / "backend.py").read_text()
    assert len(source.splitlines()) < 100
    assert "from harness" not in source and "import harness." not in source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [([], 0, "gradient: passed"), (["--wrong"], 1, "the gradient to x is wrong")],
)
def test_the_triton_kernel(tmp_path, options, code, words):
    # Not imported here: whether Triton interprets is settled by its first import.
    if find_spec("triton") is None:
        missing("triton is not installed")
    command = [sys.executable, EXAMPLES / "triton_kernel" / "softmax.py", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout + done.stderr) == (code, True), done.stderr
