"""The harness as users get it: from a wheel or a git URL, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from harness.reference import catalogue_ops

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it stands, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """Built by way of the source distribution, which tests that too."""
    run(sys.executable, "-m", "build", cwd=clone)
    return next((clone / "dist").glob("*.whl"))


def test_wheel_holds_every_source_file_under_one_import_name(clone, wheel):
    sources = run("git", "ls-files", "harness", "cases", cwd=clone).splitlines()
    expected = {name if name.startswith("harness/") else "harness/catalogue" + name[5:] for name in sources}
    expected.add("gradient_harness_plugin/__init__.py")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_harness_runs_in_an_empty_folder(source, request, clone, tmp_path):
    home, empty = tmp_path / "venv", tmp_path / "empty"
    empty.mkdir()
    venv.create(home, symlinks=True)
    python, harness = home / "bin/python", home / "bin/harness"
    target = request.getfixturevalue("wheel") if source == "wheel" else f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, cwd=empty)
    # This lends the dependencies but not the editable install, whose own .pth file is not read from here.
    packages = next(home.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import harness; print(harness.__file__)", cwd=empty).startswith(str(home))

    listed = json.loads(run(harness, "list", "--json", cwd=empty))
    assert {entry["op"] for entry in listed if entry["cases"]} == set(catalogue_ops())

    # det has a known issue, so this also needs the backend's own file to have been installed.
    run(harness, "run", "--op", "softmax", "--op", "det", cwd=empty)
    results = json.loads((empty / "reports/results.json").read_text())["results"]
    assert {result["op"] for result in results if result["status"] == "passed"} == {"softmax", "det"}
    assert all((empty / "reports" / name).is_file() for name in ("report.html", "summary.md", "junit.xml"))
