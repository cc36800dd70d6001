"""Each isolated process is fresh, though all are forked from one template."""

import os
import sys

import psutil
import pytest
import torch

from harness.process import forking
from harness.process.isolation import Died, Process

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
    forking._templates[0].process.kill()
    forking._templates[0].process.wait()
    assert apart(lambda: 1) == 1


@slow
def test_where_a_fork_is_unsafe_python_starts_afresh(monkeypatch):
    monkeypatch.setattr(forking, "_MUST_EXEC", True)
    with Process() as process:
        assert process.call(lambda _: "resolve_name" in psutil.Process().cmdline()[4], timeout=60)
        with pytest.raises(Died, match="code 3"):
            process.call(lambda _: os._exit(3), timeout=60)
