"""Collectives are judged against what the ranks put in. One pair of processes takes all the steps."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store, loopback = tmp_path_factory.mktemp("ranks") / "store", "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.auditing.ranks_step", str(rank), store],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        return [json.loads(each.communicate(timeout=300)[0].splitlines()[-1]) for each in processes]
    finally:
        for each in processes:
            each.kill()


def test_sound_steps_pass_and_none_is_disturbed(ranks):
    for name in ("ddp", "compiled ddp", "fsdp", "tensor parallel", "collectives", "message"):
        assert ranks[0][name]["judged"], name
        for rank in ranks:
            assert rank[name]["status"] == "passed", (name, rank[name]["message"])
    assert not [name for rank in ranks for name, each in rank.items() if not each["undisturbed"]]


@pytest.mark.parametrize(
    ("name", "compared"),
    [
        ("ddp", 4),
        ("data parallel", 4),
        ("tensor parallel", 1),
        *((name, 0) for name in ("fsdp", "sliced shards", "equal shards", "meant to differ")),
    ],
)
def test_replicas_are_compared_and_shards_and_buffers_are_not(ranks, name, compared):
    for found in (rank[name] for rank in ranks):
        assert (found["status"], found["replicas"]) == ("passed", compared), found["message"]


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("one gradient unreduced", "1.1.bias"),
        ("no gradient reduced", "0.weight"),
        ("another start", "0.weight"),
        ("another rate", "0.weight"),
        ("ddp that has parted", "0.bias"),
    ],
)
def test_replicas_that_drift_apart_fail_on_every_rank(ranks, name, parameter):
    for found in (rank[name] for rank in ranks):
        assert found["status"] == "failed" and set(found["wrong"]) == {"replicas"}
        assert f"{parameter} differs between ranks 0 and 1" in found["message"].splitlines()[0]


def test_each_wrong_collective_fails(ranks):
    found = ranks[0]["spoilt collectives"]["wrong"]
    assert found == ranks[0]["collectives"]["judged"] and len(found) == 7


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("alone", "rank 1 did not audit it"),
        ("ddp alone", "rank 1 did not end an audit"),
        ("spoilt message", "no rank under audit sent what it received"),
        ("function", "it talks to other ranks"),
    ],
)
def test_what_one_rank_cannot_know_is_unproved(ranks, name, reason):
    assert ranks[0][name]["status"] == "inconclusive" and reason in ranks[0][name]["message"]
