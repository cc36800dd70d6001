import pytest

from tests.suite.project import Project
from tests.verdicts import unexplained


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
