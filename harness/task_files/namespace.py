"""The names that a solution takes from its task. KernelBench runs both files in one namespace."""

import ast
import pickle
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle


def export(task: ModuleType, solution: Path) -> dict[str, bytes]:
    """Pickled, and only those that the solution mentions, so that the rest of the task stays here."""
    exported = {}
    with ExitStack() as stack:
        # By reference, the other process would run the task's file.
        cloudpickle.register_pickle_by_value(task)
        stack.callback(cloudpickle.unregister_pickle_by_value, task)
        for name in _undefined_in(solution) & vars(task).keys():
            # If the solution does need one that cannot be sent, it gets a NameError.
            with suppress(Exception):
                exported[name] = cloudpickle.dumps(vars(task)[name])
    return exported


def restore(exported: dict[str, bytes]) -> dict[str, Any]:
    names = {}
    for name, pickled in exported.items():
        with suppress(Exception):
            names[name] = pickle.loads(pickled)
    return names


def _undefined_in(path: Path) -> set[str]:
    """The names that the file reads, less its own functions and classes."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return set()
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return {name for name in read - defined - {"ModelNew"} if not name.startswith("__")}
