import importlib.util
import sys

import numpy as np
import pytest

from harness import Backend, Run, UsageError
from harness.backends.loading import load_backend
from harness.backends.self_check import self_check
from harness.model.case import CaseSet


def test_a_backend_loads_by_file_module_and_entry_point(project, monkeypatch):
    project.write("plug-1.dist-info/METADATA", "Name: plug\nVersion: 1")
    project.write("plug-1.dist-info/entry_points.txt", "[gradient_harness.backends]\ncubes = kernels:Cubes")
    monkeypatch.syspath_prepend(project.folder)
    assert len({type(load_backend(spec)) for spec in ("kernels.py:Cubes", "kernels:Cubes", "cubes")}) == 1


def test_a_missing_extra_gets_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install paddlepaddle"):
        load_backend("paddle-static")
    with pytest.raises(UsageError, match=r"pip install tinygrad.*\[tinygrad\]"):
        load_backend("tinygrad")


@pytest.mark.parametrize(("module", "is_extra"), [("jax", True), ("no_such_kernels", False)])
def test_so_does_a_users_file_that_imports_it(project, monkeypatch, module, is_extra):
    project.write("mine.py", f"import {module}")
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="does not import") as raised:
        patch.setitem(sys.modules, module, None)
        load_backend("mine.py:Mine")
    assert (f'pip install ".[{module}]"' in str(raised.value)) == is_extra


@pytest.mark.parametrize(
    ("change", "device", "complaint"),
    [
        (lambda x: x.astype(np.float32), "cuda", "came back as float32"),
        (lambda x: x.astype(np.float32).astype(x.dtype), "cuda", "came back changed"),
        (lambda x: x, "cpu", "arrived on cpu"),
    ],
)
def test_the_self_check_blames_the_set_up(change, device, complaint):
    class Broken(Backend):
        def forward(self, fn, call):
            with np.errstate(over="ignore"):
                return Run(call.apply(change, call.arrays), None, devices=[device])

    with pytest.raises(UsageError, match=f"float64 array sent to cuda {complaint}"):
        self_check(Broken(), "cuda", ["float64"])


def test_selecting_one_op_builds_no_other_inputs(project, monkeypatch):
    built, build = set(), CaseSet.build
    monkeypatch.setattr(
        CaseSet,
        "build",
        lambda self, *args, **options: built.add(self.op.name) or build(self, *args, **options),
    )
    assert (project.run("--op", "relu", "--level", "quick").code, built) == (0, {"relu"})
