import zlib

import pytest

from tests.suite.project import Project
from tests.verdicts import unexplained


def pytest_addoption(parser):
    parser.addoption("--sweep-shard", default="1/1", metavar="I/N", help="the part of the sweeps to run")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--sweep-shard").split("/"))
    if not 1 <= index <= count:
        raise pytest.UsageError(f"--sweep-shard {index}/{count}: the first number is from 1 to {count}")

    def is_left(item):
        return item.get_closest_marker("sweep") and zlib.crc32(item.nodeid.encode()) % count != index - 1

    config.hook.pytest_deselected(items=list(filter(is_left, items)))
    items[:] = [item for item in items if not is_left(item)]


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with Project(folder, capsys) as project:
        yield project


@pytest.fixture
def verdicts_only():
    with unexplained():
        yield
