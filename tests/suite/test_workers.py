import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from harness.suite import resources
from tests.suite.project import CUBES, Project, finish, wait_for

TWO_DEVICES = ("my_cases.py", "--backend", "kernels.py:TwoDevices", "--check", "output")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return "{}:{}".format(*server.getsockname())


def serve(host):
    """Start a socket server in the host's folder, and return it with the option that reaches it."""
    address = free_address()
    shutil.copy("my_cases.py", host.folder)
    server = host.start(address, module="execnet.script.socketserver", env={"PYTHONUNBUFFERED": "1"})
    assert any("Accept loop" in line for line in server.stdout)
    return server, f"--tx=socket={address}"


@pytest.mark.slow
def test_hosts_share_no_disk_and_an_item_goes_where_its_device_is(project, tmp_path):
    project.fate("wrong", "segfault", *(f"fine{index}" for index in range(10)))
    with Project(tmp_path / "plain") as plain, Project(tmp_path / "gpu") as gpu:
        gpu.write("gpu", "")
        code, text = project.spawn("run", *TWO_DEVICES, "--", serve(plain)[1], serve(gpu)[1])
        assert plain.calls() and gpu.calls() and not Path("calls").exists()
    results = project.record()["results"]
    assert (code, len(results)) == (1, 24), text
    for each in results:
        assert each["status"] == {"wrong": "failed", "segfault": "crashed"}.get(each["case"], "passed")
        assert each["status"] == "passed" or Path(each["saved"]).is_file()
    assert "in cube_kernel" in project.results()["segfault"]["message"]
    assert not list(plain.folder.rglob("*.pt")) + list(gpu.folder.rglob("*.pt"))


@pytest.mark.slow
def test_a_lost_host_blames_no_kernel_and_the_run_resumes(project, tmp_path):
    project.fate("fine", "gate")
    with Project(tmp_path / "host") as host:
        server, option = serve(host)
        process = project.start("run", *CUBES, "--", option)
        wait_for((host.folder / "waiting").exists)
        os.killpg(server.pid, signal.SIGKILL)
        code, text = finish(process)
    assert (code, project.statuses(), "was lost" in text) == (2, {"fine": "passed"}, True), text
    project.write("open", "")
    assert project.spawn("run", *CUBES, "--resume").code == 0


def test_a_server_that_is_not_there_is_named(project):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*reserved.getsockname())
        code, text = project.run("--", f"--tx=socket={address}")
    assert (code, text.startswith(f"Error: cannot reach a socket server at {address}")) == (2, True), text


@pytest.mark.slow
def test_verdicts_do_not_depend_on_the_worker_count(project):
    for count in (0, 3):
        selection = ("--op", "softmax", "--op", "matmul", "--op", "dropout", "--dtype", "bfloat16")
        project.spawn("run", *selection, "-n", count, "--out", count)
    alone, shared = (
        [(each["id"], each["checks"]) for each in project.record(out)["results"]] for out in "03"
    )
    assert alone == shared and len(alone) > 30


@pytest.mark.slow
def test_each_worker_gets_its_share_of_threads_and_one_gpu(project):
    project.fate(*(f"fine{index}" for index in range(8)))
    project.spawn("run", *CUBES, "-n", "2", env={"OMP_NUM_THREADS": "999", "CUDA_VISIBLE_DEVICES": "4,5"})
    share = str(max(1, resources.usable_cores() // 2))
    assert {call[2:] for call in project.calls()} == {(share, "4"), (share, "5")}


@pytest.mark.slow
def test_a_lone_surrogate_in_an_error_stops_no_run_and_can_be_a_known_issue(project):
    project.fate("garbled", "garbled_refusal", "garbled_skip", "fine")
    code, text = project.spawn("run", *CUBES, "-n", "1", "--draft-known", "known.toml")
    results = project.results()
    assert results.pop("fine")["status"] == "passed" and code == 1, text
    assert [each["status"] for each in results.values()] == ["failed", "unsupported", "skipped"]
    assert all("caf\\udce9" in each["message"] for each in results.values())
    draft = (project.folder / "known.toml").read_text()
    project.write("known.toml", draft.replace('reason = ""', 'reason = "it raises"'))
    project.run(*CUBES, "--known", "known.toml")
    assert project.statuses()["garbled"] == "known"


@pytest.mark.slow
def test_the_controller_imports_no_framework_and_a_worker_heeds_marks(project):
    project.fate("fine")
    skipped = "import pytest, kernels\npytestmark = pytest.mark.skip\ncube_cases = kernels.fated('wrong')"
    project.write("marked.py", skipped)
    project.write(
        "watched.py",
        "import atexit, sys, harness.cli\n"
        "atexit.register(lambda: print('imported:', [*sys.modules.keys() & {'torch', 'ml_dtypes'}]))\n"
        "harness.cli.main()",
    )
    code, text = project.spawn("run", "marked.py", *CUBES, module="watched")
    assert (code, project.statuses()) == (0, {"fine": "passed", "wrong": "skipped"}), text
    assert text.splitlines()[-1] == "imported: []"
