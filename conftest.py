"""Makes `pytest cases` run the catalogue, whose files are not named like tests."""

from pathlib import Path

CATALOGUE = Path(__file__).parent / "cases"


def pytest_collect_file(file_path, parent):
    # A file that is named on the command line is collected by pytest itself.
    if file_path.parent == CATALOGUE and not parent.session.isinitpath(file_path):
        from harness.suite.case_files import CaseFile, is_family

        if is_family(file_path):
            return CaseFile.from_parent(parent, path=file_path)
    return None
