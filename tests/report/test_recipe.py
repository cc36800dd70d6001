"""The shell steps of examples/ci/gradients.yml, run as a runner would."""

import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import pytest

from harness.report import results_file

pytestmark = pytest.mark.slow

RECIPE = (Path(__file__).parents[2] / "examples/ci/gradients.yml").read_text()
KERNELS = """
import torch
from harness.backends.torch import TorchBackend

class Mine(TorchBackend):
    ops = {{"tanh": {tanh}}}
"""


def step(name, folder, **variables):
    """Run the first step of that name, and return its exit code and output."""
    script = re.search(rf"- name: {name}\n(?:.*\n)*? {{8}}run: \|?((?:.*\n)(?: {{10}}.*\n)*)", RECIPE)[1]
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", textwrap.dedent(script)],
        cwd=folder,
        env=inherited | {"PATH": path, "BACKEND": re.search("BACKEND: (.*)", RECIPE)[1], **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def run_shard(index, tanh, merger):
    """One job of the matrix, in a folder of its own, with its artifact handed to `merger`."""
    runner = merger.with_name("runner")
    runner.mkdir()
    for folder in (runner, merger):
        (folder / "my_kernels.py").write_text(KERNELS.format(tanh=tanh))
    code, output = step("Check", runner, SHARD=f"{index}/2")
    assert code in (0, 1), output
    shutil.copytree(runner / "reports", merger / f"shards/shard-cpu-{index}", dirs_exist_ok=True)
    shutil.rmtree(runner)


def test_shards_are_merged_and_a_regression_reaches_the_job_summary(tmp_path):
    merger = tmp_path / "merger"
    merger.mkdir()
    run_shard(1, "torch.tanh", merger)
    code, output = step("Merge and compare", merger)
    assert (code, "shard 2/2 is missing" in output) == (2, True), output

    run_shard(2, "torch.tanh", merger)
    assert step("Merge and compare", merger)[0] == step("Make this run the baseline", merger)[0] == 0

    run_shard(2, "lambda x: x.tanh() / 2", merger)
    assert step("Merge and compare", merger)[0] == 1
    step("Job summary", merger, GITHUB_STEP_SUMMARY=str(tmp_path / "summary"))
    assert "Newly failing" in (tmp_path / "summary").read_text()

    command = next(each.replay for each in results_file.read(merger / "reports").results if each.replay)
    replayed = subprocess.run(f"{sysconfig.get_path('scripts')}/{command}", shell=True, cwd=merger)
    assert replayed.returncode == 1
