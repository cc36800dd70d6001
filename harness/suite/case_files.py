"""Files of cases: the catalogue's, and a user's own."""

import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

import harness.catalogue
from harness.backends.loading import case_files_in, import_file
from harness.model.case import CaseSet
from harness.model.errors import UsageError

CATALOGUE = Path(harness.catalogue.__path__[0]).resolve()


def is_family(path: Path) -> bool:
    return path.suffix == ".py" and not path.name.startswith("_")


def in_catalogue(path: Path) -> bool:
    return path.resolve().parent == CATALOGUE


def find(paths: Sequence[str]) -> dict[str, Path]:
    """The case files that `paths` stand for, or the catalogue's, by a name that is the same on any host."""
    files: dict[Path, Path] = {}
    for path in list(map(Path, paths)) or [CATALOGUE]:
        if path.resolve() == CATALOGUE:
            found = sorted(filter(is_family, CATALOGUE.iterdir()))
        elif not path.exists():
            raise UsageError(f"there is no file or folder {path}")
        elif not (found := case_files_in(path)):
            raise UsageError(f"{path} holds no file with cases")
        files |= {file.resolve(): file for file in found}
    return {
        f"catalogue/{file.name}" if in_catalogue(file) else file.as_posix(): Path(os.path.abspath(file))
        for file in files.values()
    }


def load(path: Path) -> ModuleType:
    if in_catalogue(path):
        return importlib.import_module(f"harness.catalogue.{path.stem}")
    return import_file(Path(os.path.relpath(path)))


def case_sets(module: ModuleType) -> list[CaseSet]:
    public = (value for name, value in vars(module).items() if not name.startswith("_"))
    return [value for value in public if isinstance(value, CaseSet)]


class CaseFile(pytest.Module):
    """A module of which only the cases are collected."""

    def _getobj(self) -> Any:
        return load(self.path)

    def collect(self) -> Iterator[pytest.Item]:
        from harness.suite.worker import Worker

        worker = Worker.of(self.config)
        with worker.aborting_on_error():
            for case_set in case_sets(self.obj):
                yield from worker.items_for(self, case_set)
