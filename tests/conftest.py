import pytest

from tests.suite.project import Project


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    with Project(folder, capsys) as project:
        yield project
