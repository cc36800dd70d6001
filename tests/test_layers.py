"""Imports run down the layers that docs/contributing.md lists, and never in a circle."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = (
    "__main__ api cli commands plugin",
    "suite bench auditing comparing",
    "ranks task_files",
    "adapters",
    "failures report",
    "engine",
    "process",
    "checks",
    "variants",
    "judge",
    "oracles",
    "backends reference model helpers torch_private",
)
DEPTHS = {package: depth for depth, layer in enumerate(LAYERS) for package in layer.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "harness").rglob("*.py")
}
del MODULES["harness"]


def imported(node):
    """Imports inside functions count. Those for annotations alone do not."""
    if isinstance(node, ast.ImportFrom):
        for name in (f"{node.module}.{each.name}" for each in node.names):
            yield name if name in MODULES else node.module
    elif isinstance(node, ast.Import):
        yield from (each.name for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


IMPORTS = {
    name: {*imported(ast.parse(path.read_text()))} & MODULES.keys() - {name} for name, path in MODULES.items()
}


def depth(module):
    return DEPTHS[module.split(".")[1]]


def test_no_module_imports_from_a_layer_above_it():
    assert not [(name, other) for name in IMPORTS for other in IMPORTS[name] if depth(other) < depth(name)]


def test_there_is_no_cycle():
    assert len([*graphlib.TopologicalSorter(IMPORTS).static_order()]) == len(MODULES)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("benchmarks").glob("test_*.py")), ids=lambda p: p.stem
)
def test_the_benchmarks_still_import(path):
    """No test run collects them, so a rename would break them unseen."""
    assert importlib.import_module(f"tests.benchmarks.{path.stem}").__doc__
