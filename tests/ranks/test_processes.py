"""Ranks that raise, die or hang, and the processes behind them."""

import importlib
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import harness
from tests.ranks.layers import kept, paired, summed
from tests.suite.project import wait_for

ROOT = Path(__file__).parents[2]
X = torch.linspace(-1, 1, 12).reshape(4, 3)
EXAMPLE_ONLY = {"checks": ["output", "gradient"], "skip": ["shapes", "values"]}


def pids(size=2):
    whole = harness.sharded(lambda _: torch.tensor([os.getpid()]), [Replicate()], [Shard(0)], world_size=size)
    return whole(X).tolist()


@pytest.fixture(autouse=True)
def template_kept():
    """The ranks of another world size keep torch imported."""
    pids(1)


def check(mishap, when=lambda x: True, timeout=30, **options):
    def total(x):
        if dist.get_rank() == 1 and when(x) and mishap():
            return x.sum(0)
        return paired(x.sum(0), summed, kept)

    whole = harness.sharded(total, [Shard(0)], [Replicate()], timeout=timeout)
    return harness.check(whole, X, reference=lambda x: x.sum(0), **options)


def refuse():
    raise ValueError("no such luck")


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def transposed(x):
    return x.stride(0) < x.stride(1)


def test_the_ranks_are_kept_and_listen_on_loopback_alone():
    ranks = pids()
    assert pids() == ranks
    processes = [*map(psutil.Process, ranks), *psutil.Process(ranks[0]).parents()[:2]]
    addresses = {each.laddr.ip for process in processes for each in process.net_connections()}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_an_idle_rank_that_was_killed_is_replaced():
    victim = psutil.Process(pids()[1])
    keeper = victim.parent()
    victim.kill()
    # Its second thread ends when it has reported the death.
    wait_for(lambda: keeper.num_threads() == 1)
    assert victim.pid not in pids()


@pytest.mark.parametrize(
    ("mishap", "timeout", "message"),
    [
        pytest.param(
            refuse, 30, "rank 1 of 2 raised ValueError: no such luck.*in refuse", marks=pytest.mark.slow
        ),
        pytest.param(crash, 30, r"rank 1 of 2 died \(signal 11.*in crash", marks=pytest.mark.slow),
        (lambda: True, 2, "rank 0 of 2 did not finish within 2 s: did rank 1 leave out a collective?"),
    ],
)
def test_a_mishap_fails_with_each_ranks_stack_and_leaves_no_rank(mishap, timeout, message):
    ranks = pids()
    with pytest.raises(harness.VerificationError, match=f"(?s){message}") as caught:
        check(mishap, timeout=timeout, **EXAMPLE_ONLY)
    assert "in summed" in str(caught.value)
    assert not any(map(psutil.pid_exists, ranks))
    assert check(lambda: False, **EXAMPLE_ONLY).status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "message"), [(lambda: os._exit(3), "exit code 3"), (lambda: True, "did not finish")]
)
def test_a_death_or_a_hang_on_a_variant_is_no_refusal_and_can_be_replayed(mishap, message, tmp_path):
    with pytest.raises(harness.VerificationError, match=f'(?s){message}.*variant "transposed"') as caught:
        check(mishap, transposed, 3, checks=["layout"], skip=["shapes", "values"], error_dir=tmp_path)
    sound = harness.sharded(lambda x: paired(x.sum(0), summed, kept), [Shard(0)], [Replicate()])
    assert harness.replay(caught.value.result.saved, sound, reference=lambda x: x.sum(0)).status == "passed"


def test_one_ranks_exception_on_a_variant_is_a_refusal_and_the_check_goes_on():
    result = check(refuse, transposed, checks=["output", "gradient", "layout", "state"])
    assert any("rank 1 of 2 raised ValueError" in why for why in result.checks["layout"].refused.values())
    assert result.checks["state"].status == "passed" and not result.checks["state"].refused


def test_ranks_that_all_raise_are_kept_and_a_lambda_shows_its_source():
    ranks = pids()
    with pytest.raises(RuntimeError, match=r"(?s)ranks 0 and 1 of 2 raised IndexError.*lambda x: x\[9\]"):
        harness.sharded(lambda x: x[9], [Shard(0)], [Shard(0)])(X)
    assert pids() == ranks


def test_a_module_that_was_reloaded_is_reloaded_on_the_ranks(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for source, factor in (("def fn(x): return 2 * x", 2), ("def fn(x): return 30 * x", 30)):
        (tmp_path / "edited_layer.py").write_text(source)
        module = importlib.reload(importlib.import_module("edited_layer"))
        assert torch.equal(harness.sharded(module.fn, [Shard(0)], [Shard(0)])(X), factor * X)


def test_a_function_from_a_file_that_is_not_on_the_path_is_sent_whole(tmp_path, monkeypatch):
    (tmp_path / "layer.py").write_text("def fn(x): return 2 * x")
    spec = importlib.util.spec_from_file_location("off_the_path.layer", tmp_path / "layer.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert torch.equal(harness.sharded(module.fn, [Shard(0)], [Shard(0)])(X), 2 * X)


def test_a_result_that_cannot_be_sent_back_is_the_ranks_error():
    with pytest.raises(RuntimeError, match="ranks 0 and 1 of 2 raised TypeError: cannot pickle"):
        harness.sharded(lambda x: (x, (row for row in x)), [Shard(0)], [Shard(0)])(X)


@pytest.mark.slow
def test_the_ranks_end_with_a_caller_that_is_killed_while_they_hang(tmp_path):
    script = """
import os, time, torch, harness
from torch.distributed.tensor import Replicate
hang = lambda x: (os.write(1, b"up\\n"), time.sleep(600))
harness.sharded(hang, [Replicate()], [], timeout=600)(torch.ones(1))
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT, env=environment
    ) as caller:
        assert b"up\n" in iter(caller.stdout.readline, b"")
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
        # The pipe closes with the last process that holds it.
        caller.communicate(timeout=60)
    # The template, and each rank with its keeper.
    assert len(family) == 5
    for process in family:
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)
    assert not list(tmp_path.glob("harness-*"))


@pytest.mark.slow
def test_under_torchrun_every_rank_gets_the_verdict():
    """The store and the environment are torchrun's, but on loopback: its own store listens everywhere."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    command = [sys.executable, "-m", "tests.ranks.under_torchrun"]
    ranks = [
        subprocess.Popen(
            command, cwd=ROOT, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        for rank in ranks:
            assert rank.communicate(timeout=240)[0].endswith(b"done\n") and rank.returncode == 0
    finally:
        for rank in ranks:
            rank.kill()
