import functools
from pathlib import Path

import pytest

from harness.backends.loading import load_backend
from harness.engine import case_task, run
from harness.failures.explain import explain
from tests.catalogue.inventory import CASES, valid_cases

FAULTY = f"{Path(__file__).with_name('kernels.py')}:Faulty"


@pytest.fixture
def fail(project):
    """The op's first failure on the faulty backend, explained and saved."""

    @functools.cache
    def fail(op, case=None, dtype="float64", folder=project.folder / "failures"):
        backend = load_backend(FAULTY)
        for name in [case] if case else valid_cases(op):
            task = case_task(CASES[op], name, dtype, backend)
            if (result := run(task)).status == "failed":
                explain(task, result, folder, ["--backend", FAULTY])
                return result
        raise AssertionError(f"no case of {op} fails")

    return fail
