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


def test_each_wrong_collective_fails(ranks):
    found = ranks[0]["spoilt collectives"]["wrong"]
    assert found == ranks[0]["collectives"]["judged"] and len(found) == 7


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("alone", "rank 1 did not audit it"),
        ("spoilt message", "no rank under audit sent what it received"),
        ("function", "it talks to other ranks"),
    ],
)
def test_what_one_rank_cannot_know_is_unproved(ranks, name, reason):
    assert ranks[0][name]["status"] == "inconclusive" and reason in ranks[0][name]["message"]
