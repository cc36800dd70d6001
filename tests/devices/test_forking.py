"""Each isolated process is fresh, though all are forked from one template."""

import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest
import torch

from harness.auditing import clean_process
from harness.process import forking, isolation
from harness.process.isolation import Died, Process
from tests.auditing.planting import overridden

slow = pytest.mark.slow


def apart(work):
    with Process() as process:
        return process.call(lambda _: work(), timeout=120)


def template():
    return psutil.Process(apart(lambda: psutil.Process().parent().ppid()))


def test_nothing_is_left_over_from_the_caller_or_from_an_earlier_process(monkeypatch):
    monkeypatch.setattr(torch, "of_the_caller", 1, raising=False)
    first = template()
    apart(lambda: setattr(torch, "of_the_first", 1))
    assert not apart(lambda: hasattr(torch, "of_the_caller") or hasattr(torch, "of_the_first"))
    assert template() == first


def test_it_has_the_callers_present_folder_and_path(tmp_path, monkeypatch):
    template()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert apart(lambda: (os.getcwd(), sys.path[0])) == (os.getcwd(), str(tmp_path))


def test_threads_work_after_the_fork_and_the_process_ends_with_its_block():
    def threaded():
        torch.set_num_threads(2)
        return os.getpid(), (torch.ones(256, 256) @ torch.ones(256, 256)).exp2().isinf().sum().item()

    pid, count = apart(threaded)
    assert count == 256 * 256 and not psutil.pid_exists(pid)


@slow
def test_another_environment_or_a_lost_template_gets_a_new_one(monkeypatch):
    first = template()
    monkeypatch.setenv("HARNESS_TEST_WORD", "new")
    assert apart(lambda: os.environ["HARNESS_TEST_WORD"]) == "new" and not first.is_running()
    isolation._TEMPLATE._server.kill()
    isolation._TEMPLATE._server.wait()
    assert apart(lambda: 1) == 1


@slow
def test_where_a_fork_is_unsafe_python_starts_afresh(monkeypatch):
    monkeypatch.setattr(forking, "_MUST_EXEC", True)
    with Process() as process:
        assert process.call(
            lambda _: "harness.process.isolation:serve" in psutil.Process().cmdline(), timeout=60
        )
        with pytest.raises(Died, match="code 3"):
            process.call(lambda _: os._exit(3), timeout=60)


def test_tensors_that_share_memory_still_do_over_there():
    def overwritten():
        whole.detach().zero_()
        return row.tolist(), bits.tolist(), narrow.tolist(), whole.requires_grad

    whole = torch.ones(2, 2, requires_grad=True)
    row, bits, narrow = whole.detach()[1], whole.view(torch.int32)[0], whole.view(torch.uint16)[0, :2]
    assert apart(overwritten) == ([0, 0], [0, 0], [0, 0], True)


def test_a_process_that_has_died_says_so_each_time():
    with Process() as process:
        for _ in range(2):
            with pytest.raises(Died, match="code 3"):
                process.call(lambda _: os._exit(3) if os.fork() else time.sleep(600), timeout=60)


@slow
def test_a_forked_caller_gets_a_template_of_its_own():
    first = template()
    caller = multiprocessing.get_context("fork").Process(target=lambda: os._exit(template() == first))
    caller.start()
    caller.join()
    assert caller.exitcode == 0 and template() == first


def test_the_clean_process_has_none_of_the_callers_kernels_or_modules():
    x = torch.ones(3)
    with overridden("neg", torch.clone):
        assert clean_process.call(torch.ops.aten.neg.default, (x,), {}).tolist() == [-1] * 3
    assert clean_process.call(torch.ops.aten.mul_.Scalar, (x, 2), {}) is x and x.tolist() == [2] * 3
    modules = clean_process._process().call(lambda _: list(sys.modules), timeout=60)
    assert not [
        name for name in modules if name.startswith(("tests", "harness.backends.loading", "harness.judge"))
    ]


WITHOUT_POSIX = """
import os, signal, socket, sys, tempfile
# These make their own arrangements for a system, by its name.
import pytest, torch, torch.distributed.tensor, torch._dynamo
import faulthandler, psutil
lacking = {
    os: '''fork register_at_fork killpg setsid getuid getpgid sched_getaffinity sysconf uname fchmod pread
        O_NONBLOCK O_CLOEXEC O_DIRECTORY WNOHANG getloadavg''',
    signal: "SIGKILL SIGUSR1 SIGUSR2 SIGCHLD SIGHUP SIGALRM SIGPIPE alarm setitimer pthread_sigmask",
    socket: "MSG_DONTWAIT AF_UNIX send_fds recv_fds",
    faulthandler: "register",
    psutil.Process: "rlimit num_fds",
}
for owner, names in lacking.items():
    for name in filter(vars(owner).__contains__, names.split()):
        delattr(owner, name)
sys.modules.update(dict.fromkeys("resource fcntl pwd grp termios pty".split()))
import harness, harness.cli, harness.plugin

for name in harness.__all__:
    getattr(harness, name)

x = torch.randn(1, 4, 4, requires_grad=True)
assert harness.check(lambda x: x.tanh(), x, reference=torch.tanh).status == "passed"
with tempfile.TemporaryDirectory() as folder, pytest.raises(harness.VerificationError) as caught:
    harness.check(torch.sin, x, reference=torch.tanh, error_dir=folder)
assert caught.value.result.saved
with pytest.raises(harness.UsageError, match="isolate needs a system that can fork"):
    harness.check(torch.tanh, x, isolate=True)
with pytest.raises(harness.UsageError, match="sharded needs a system that can fork"):
    harness.check(harness.sharded(torch.tanh, None, torch.distributed.tensor.Replicate()), x)
with pytest.raises(harness.UsageError, match="clean process needs a system that can fork"):
    with harness.audit():
        torch.nn.functional.adaptive_max_pool2d(x, 2).square().sum().backward()
"""


@slow
def test_without_posix_a_plain_check_works_and_the_rest_says_what_it_needs():
    finished = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
