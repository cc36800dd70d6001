import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import UsageError
from harness.report.overview import Overview
from harness.report.writing import write_reports
from tests.report.records import record, result

REPORTS = {"results.json", "junit.xml", "summary.md", "report.html"}


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.suffix != ".lock"}


def test_a_disk_that_fills_midway_leaves_the_earlier_set_whole(tmp_path, monkeypatch):
    write_reports(Overview(record(result())), tmp_path)
    earlier, room = contents(tmp_path), [1, 2]

    def fsync(_):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match="No space left on device"):
        write_reports(Overview(record(result(status="failed"))), tmp_path)
    assert set(earlier) == REPORTS
    assert contents(tmp_path) == earlier


def test_runs_that_share_a_folder_leave_the_set_of_one_of_them(tmp_path):
    names = [f"kernel{index}" for index in range(4)]
    with ThreadPoolExecutor(len(names)) as pool:
        list(
            pool.map(
                lambda name: write_reports(Overview(record(result(name, status="failed"))), tmp_path), names
            )
        )
    authors = {tuple(name for name in names if name in text) for text in contents(tmp_path).values()}
    assert [len(author) for author in authors] == [1]
