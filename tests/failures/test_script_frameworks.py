"""Scripts for JAX, MLX, tinygrad and for overridden ATen kernels. Each runs in a process of its own."""

import ast
import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

from harness.backends.loading import load_backend
from harness.engine import case_task, run
from harness.failures.explain import explain
from harness.failures.source import kernel_source
from harness.model.settings import Settings
from tests.catalogue.inventory import CASES, valid_cases
from tests.extras import require

JAX = """
import jax
import jax.numpy as jnp
from harness.backends.jax import JaxBackend


def with_derivative(function, derivative):
    ruled = jax.custom_jvp(lambda x: function(x))
    ruled.defjvps(lambda t, _, x: t * derivative(x))
    return ruled


def raising(x):
    raise RuntimeError("out of registers")


class Mine(JaxBackend):
    ops = {
        "abs": lambda x: jnp.abs(x) + 1,
        "sin": with_derivative(jnp.sin, lambda x: 2 * jnp.cos(x)),
        "exp": with_derivative(jnp.exp, lambda x: jax.lax.stop_gradient(jnp.exp(x))),
        "softmax": lambda x, *, dim: jax.nn.softmax(x, dim) * 1.1,
        "log": raising,
    }
"""
MLX = """
import mlx.core as mx
from harness.backends.mlx import MlxBackend


def raising(x):
    raise RuntimeError("out of registers")


def frozen_slope(x):
    at = mx.stop_gradient(x)
    return mx.exp(at) * (1 + (x - at))


class Mine(MlxBackend):
    ops = {
        "abs": lambda x: mx.abs(x) + 1,
        "sin": lambda x: 2 * mx.sin(x) - mx.stop_gradient(mx.sin(x)),
        "exp": frozen_slope,
        "softmax": lambda x, *, dim: mx.softmax(x, dim) * 1.1,
        "log": raising,
    }
"""
TINYGRAD = """
from harness.backends.tinygrad import TinygradBackend


class Mine(TinygradBackend):
    ops = {"square": lambda x: x * x.detach()}
"""
SOURCES = {"jax": JAX, "mlx": MLX}
FAILURES = [
    ("abs", "bfloat16", "output"),
    ("sin", "float32", "gradient"),
    ("sin", "complex64", "gradient"),
    ("sin", "float32", "forward-mode"),
    ("exp", "float32", "second-order"),
]
# Runs each script that is named, and ends each one's output with a line of dashes.
RUNNER = """
import runpy, sys
for file in sys.argv[1:]:
    try:
        runpy.run_path(file)
    except RuntimeError as error:
        print("raised:", repr(str(error)))
    print("---")
"""


def saved_failure(project, op, dtype, *checks, case=None, budget=None):
    case = case or next(each for each in valid_cases(op) if dtype in CASES[op].dtypes(each))
    settings = Settings(checks, True, budget=budget)
    task = case_task(CASES[op], case, dtype, load_backend("mine.py:Mine"), settings=settings)
    result = run(task)
    assert result.status == "failed", result.message
    explain(task, result, project.folder / "failures", ["--backend", "mine.py:Mine"])
    return result.saved


def printed_by(project, paths, standalone=True):
    """For each saved failure: what its script prints, by label."""
    files = [f"repro{at}.py" for at in range(len(paths))]
    for file, path in zip(files, paths):
        code, script = project.harness("replay", path, "--backend", "mine.py:Mine", "--script")
        assert code == 0, script
        project.write(file, script)
    runner = "import sys; sys.modules['harness'] = None" * standalone + RUNNER
    text = subprocess.check_output([sys.executable, "-c", runner, *files], text=True)
    return [
        {label: ast.literal_eval(value.partition(" at ")[0].strip()) for label, value in map(_pair, lines)}
        for lines in (each.splitlines() for each in text.split("---\n")[:-1])
    ]


def _pair(line):
    return line.split(":", 1)


def assert_shows(path, printed):
    saved = torch.load(path, weights_only=True)
    actual = (saved["shrunk"] or saved)["actual"][0]
    np.testing.assert_allclose(printed["got"], actual.tolist(), rtol=1e-5)
    assert not np.allclose(printed["got"], printed["expected"], rtol=1e-3)


@pytest.mark.parametrize("framework", SOURCES)
@pytest.mark.slow
def test_each_kind_of_failure_is_shown_without_the_harness(project, framework):
    require(framework)
    project.write("mine.py", SOURCES[framework])
    paths = [saved_failure(project, *each) for each in [*FAILURES, ("log", "float32", "output")]]
    *values, error = printed_by(project, paths)
    for path, printed in zip(paths, values):
        assert_shows(path, printed)
    assert error == {"raised": "out of registers"}
    script = (project.folder / "repro1.py").read_text()
    assert "torch" not in script and "raising" not in script and len(script.splitlines()) < 40


@pytest.mark.slow
def test_a_wrong_gradient_in_tinygrad_is_shown_without_the_harness(project):
    require("tinygrad")
    project.write("mine.py", TINYGRAD)
    # Shrinking would compile a kernel for each size that it tries.
    path = saved_failure(project, "square", "float32", "gradient", budget=0)
    (printed,) = printed_by(project, [path])
    assert np.any(printed["got"])
    np.testing.assert_allclose(printed["got"], np.divide(printed["expected"], 2), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("framework", SOURCES)
def test_large_inputs_are_loaded_from_the_file(project, framework):
    require(framework)
    project.write("mine.py", SOURCES[framework])
    path = saved_failure(project, "softmax", "float32", "output", case="partial_block")
    torch.save(torch.load(path, weights_only=True) | {"shrunk": None}, path)
    (printed,) = printed_by(project, [path])
    assert printed["got"] == pytest.approx(1.1 * printed["expected"], rel=1e-4)
    assert len((project.folder / "repro0.py").read_text()) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("framework", SOURCES)
def test_every_stock_binding_can_be_copied(framework):
    require(framework)
    backend = load_backend(framework)
    writer = importlib.import_module(f"harness.failures.script_{framework}")
    imports = getattr(writer, f"{framework.title()}Writer").imports
    namespaces = {name: each for modules in imports.values() for name, each in modules.items()}
    for op in backend.ops:
        statements, kernel = kernel_source(backend, op, namespaces)
        names = {}
        exec("\n".join([*imports, *(each for each in statements if "__future__" not in each)]), names)
        assert "runpy" not in names and callable(eval(kernel, names)), op


KERNEL = """
import torch
import torch.nn.functional as F
from harness.backends.aten import AtenBackend
from harness.backends.torch import TorchBackend


def doubled(g, x):
    return 2 * g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
"""
REGISTERING = """
library = torch.library.Library("aten", "IMPL")
library.impl("silu_backward", doubled, "CPU")
"""
WAYS = {
    "listed": (KERNEL + "class Mine(AtenBackend):\n    overrides = {'silu_backward': doubled}", True),
    "registered": (KERNEL + REGISTERING + "class Mine(TorchBackend):\n    ops = {'silu': F.silu}", True),
    "imported": (
        "import library\nfrom harness.backends.aten import AtenBackend\nclass Mine(AtenBackend): pass",
        True,
    ),
    "made by the backend": (
        KERNEL + "class Mine(AtenBackend):\n"
        "    def __init__(self):\n"
        "        self.overrides = {'silu_backward': doubled}\n"
        "        super().__init__()",
        False,
    ),
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.slow] * (way != "imported")) for way in WAYS]
)
def test_overridden_kernels_are_registered_again(project, way):
    source, standalone = WAYS[way]
    project.write("library.py", KERNEL.replace("from harness", "# ") + REGISTERING)
    project.write("mine.py", source)
    try:
        path = saved_failure(project, "silu", "float32", "gradient")
        assert_shows(path, *printed_by(project, [path], standalone))
    finally:
        for name in ("mine", "library"):
            if isinstance(library := getattr(sys.modules.get(name), "library", None), torch.library.Library):
                library._destroy()


@pytest.mark.slow
def test_an_in_place_form_is_run_again(project):
    line = "overrides = {'addcmul_': lambda x, *_, **__: x.fill_(42)}"
    project.write("mine.py", f"{KERNEL}class Mine(AtenBackend):\n    {line}")
    path = saved_failure(project, "addcmul", "float32", "forms")
    assert_shows(path, *printed_by(project, [path], standalone=False))


@pytest.mark.slow
def test_a_failure_under_no_grad_is_run_so(project):
    line = "ops = {'exp': lambda x: x.exp() + (not torch.is_grad_enabled())}"
    project.write("mine.py", f"{KERNEL}class Mine(TorchBackend):\n    {line}")
    path = saved_failure(project, "exp", "float32", "modes")
    assert_shows(path, *printed_by(project, [path]))
