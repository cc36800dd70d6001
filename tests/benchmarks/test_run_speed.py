"""The processor time of `make run`, beside that of the released commit. Each takes some minutes.

HARNESS_RELEASED names a checkout of that commit; by default it comes from this repository's history.
HARNESS_SHARD, as in 1/10, takes the same part of the items in both, in which starting up weighs more.
"""

import io
import os
import resource
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = "97a30b2"


@pytest.fixture
def released(tmp_path):
    if given := os.environ.get("HARNESS_RELEASED"):
        return Path(given)
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {RELEASED}: set HARNESS_RELEASED to a checkout of it")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


def processor_seconds(project, checkout, out):
    """Of the controller and its workers."""
    shard = ["--shard", os.environ["HARNESS_SHARD"]] if "HARNESS_SHARD" in os.environ else []
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process = project.start("run", "-n", "2", "--out", out, *shard, env={"PYTHONPATH": str(checkout)})
    text = process.communicate()[0]
    assert process.returncode == 0, text
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def test_the_catalogue_beside_the_released_commit(benchmark, project, released, note):
    then = processor_seconds(project, released.resolve(), "then")
    now = benchmark.pedantic(processor_seconds, [project, ROOT, "now"])
    before, after = (len(project.record(out)["results"]) for out in ("then", "now"))
    assert after >= before
    note(items=after, released_s=then, now_s=now, ratio=now / then)
