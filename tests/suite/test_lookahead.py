"""A backend with `prepare` is shown each call before it runs, in the process that will run it."""

import pytest

from harness.suite.lookahead import ITEMS_AHEAD

BACKEND = """
from harness.backends.torch import TorchBackend


class Prepared(TorchBackend):
    ops = dict.fromkeys(["exp", "sin", "tanh"], None)
    level, dtypes, shown = "quick", ["float64", "float32", "float16", "bfloat16"], []

    def __init__(self):
        self.ops = {name: lambda x, name=name: getattr(x, name)() for name in self.ops}

    def prepare(self, calls):
        self.shown = [call.arrays[0].tobytes() for _, call in calls]
        with open("batches", "a") as file:
            print(len(self.shown), file=file)

    def forward(self, fn, call):
        assert call.op == "echo" or call.arrays[0].tobytes() in self.shown
        return super().forward(fn, call)
"""


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_each_item_is_prepared_once(project, workers):
    project.write("prepared.py", BACKEND)
    arguments = "run", "--backend", "prepared.py:Prepared", "--device", "cpu", "-n", workers
    code, text = (project.spawn if workers else project.harness)(*arguments)
    batches = list(map(int, (project.folder / "batches").read_text().split()))
    assert (code, sum(batches)) == (0, len(project.record()["results"])), text
    assert 1 < max(batches) <= ITEMS_AHEAD


def test_an_error_in_prepare_is_reported_with_its_item(project):
    project.write("prepared.py", BACKEND.replace('with open("batches", "a")', 'with open("no/such/folder")'))
    code, text = project.run("--backend", "prepared.py:Prepared", "--device", "cpu", "--op", "exp")
    assert code == 1 and "FileNotFoundError" in text
    assert [each["status"] for each in project.record()["results"]].count("crashed") == 1
